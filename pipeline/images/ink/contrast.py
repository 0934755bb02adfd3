"""Background normalization: each pixel's ink contrast, independent of pen, paper and lighting."""

from typing import NamedTuple

import cv2

from pipeline.images.ink.operations import (
    Array,
    Channel,
    compute_darkness,
    convert_to_gray,
    create_square_kernel,
    find_nth_largest,
)
from pipeline.images.ink.stroke_analysis import StrokeAnalysis, analyze_strokes

# Below this contrast in grayscale, a color channel is used if it is better by the given factor.
LOW_CONTRAST_THRESHOLD = 90
MIN_COLOR_CHANNEL_GAIN = 1.5

MIN_KERNEL_SIZE = 9
NOISE_RANK_FRACTION = 0.7  # This fraction of the pixels is at least as dark as the noise level.
NOISE_MARGIN = 1.8  # Ink is at least this many times darker than the noise level.


class InkContrast(NamedTuple):
    ink: Channel  # 0 on the background, and 255 where the ink absorbs all light.
    confident_ink: Channel  # `ink` without what may be the edge or the corner of a shadow.


def compute_ink_contrast(image: Array) -> InkContrast:
    """Estimate the background of a grayscale or RGB image, and measure darkness relative to it."""
    strokes = _analyze_best_channel(image)
    channel = strokes.channel
    image_size = max(channel.shape)
    if strokes.is_bold:
        kernel_size = image_size // 2
    else:
        kernel_size = max(strokes.max_width, image_size // 30, MIN_KERNEL_SIZE)
        kernel_size = min(kernel_size, image_size // 2)

    # Closing removes dark features narrower than the kernel. It preserves the paper and shadows,
    # including their edges.
    background = cv2.morphologyEx(channel, cv2.MORPH_CLOSE, create_square_kernel(kernel_size))
    # The closing follows the brightest pixels of the paper texture, so all other pixels appear
    # slightly dark. Brightening the channel cancels this offset.
    residual = cv2.subtract(background, channel)
    noise_level = find_nth_largest(residual, rank=NOISE_RANK_FRACTION * channel.size)
    brightened = cv2.convertScaleAbs(channel, beta=NOISE_MARGIN * noise_level)

    ink = compute_darkness(brightened, background)
    if strokes.is_bold:
        return InkContrast(ink, confident_ink=ink)
    darkest_background = _estimate_darkest_nearby_background(channel, kernel_size)
    return InkContrast(ink, confident_ink=compute_darkness(brightened, darkest_background))


def _analyze_best_channel(image: Array) -> StrokeAnalysis:
    """Analyze the grayscale image, or a color channel in which faint strokes are much clearer."""
    gray_strokes = analyze_strokes(convert_to_gray(image))
    if gray_strokes.contrast < LOW_CONTRAST_THRESHOLD and image.ndim == 3:
        candidates = (analyze_strokes(channel) for channel in cv2.split(image))
        color_strokes = max(candidates, key=lambda strokes: strokes.contrast)
        if color_strokes.contrast > MIN_COLOR_CHANNEL_GAIN * gray_strokes.contrast:
            return color_strokes
    return gray_strokes


def _estimate_darkest_nearby_background(channel: Channel, kernel_size: int) -> Channel:
    """Remove the strokes by dilation, then erode twice as far, which enlarges each shadow."""
    height, width = channel.shape
    padding = kernel_size
    padded = cv2.copyMakeBorder(channel, padding, padding, padding, padding, cv2.BORDER_REPLICATE)
    dilated = cv2.dilate(padded, create_square_kernel(kernel_size))
    eroded = cv2.erode(dilated, create_square_kernel(2 * kernel_size))
    return eroded[padding : padding + height, padding : padding + width]
