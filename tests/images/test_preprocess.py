import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline.images.preprocess import preprocess_images
from pipeline.images.spec import InputSpec
from tests.images.strategies import pixel_arrays


@given(
    pixels=pixel_arrays,
    channel_count=st.sampled_from([1, 3]),
    fit_mode=st.sampled_from(["ink", "stretch"]),
    size=st.integers(8, 40),
)
def test_output_matches_spec_for_any_image(pixels, channel_count, fit_mode, size):
    spec = InputSpec(size, size, channel_count, fit_mode)
    images = preprocess_images([pixels], spec).images
    assert images.shape == (1, *spec.shape)
    assert images.dtype == np.uint8
