"""Hypothesis strategies that the image tests share."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

image_shapes = st.tuples(st.integers(1, 40), st.integers(1, 40), st.sampled_from([1, 3]))
pixel_arrays = arrays(np.uint8, image_shapes)
