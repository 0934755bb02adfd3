"""The `ink` preprocessing mode: extract a handwritten glyph and normalize it like an MNIST digit.

`preprocess` is the entry point. It calls `segmentation`, which obtains the glyph's mask through
`page_borders`, `contrast`, `ruled_lines` and `components`, and then `normalization`, which scales
and centers the glyph. `detection` decides whether a dataset should use this mode.

An image's "size" is its longer side in pixels. Pixel intensities range from 0 to 255.
"""
