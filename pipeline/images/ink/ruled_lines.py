"""Detection of the printed lines on ruled and grid paper, with a Hough transform."""

import math

import cv2
import numpy as np

from pipeline.images.ink.operations import (
    Array,
    Channel,
    Mask,
    apply_threshold,
    create_square_kernel,
    find_nth_largest,
    measure_strokes,
)

MIN_HOUGH_IMAGE_SIDE = 8
MAX_HOUGH_IMAGE_SIZE = 200
HOUGH_ANGLE_STEP_RADIANS = np.pi / 240
MAX_CANDIDATE_LINES = 3000
MIN_LINE_INTENSITY = 6

# Fractions of the peak ink intensity.
MIN_LINE_INTENSITY_FRACTION = 0.12
MAX_LINE_INTENSITY_FRACTION = 0.5  # Applies only if the darkest ink may be pen strokes.
DARKEST_INK_FRACTION = 0.55

SAMPLES_PER_LINE = 40
MAX_GAP_FRACTION = 0.15  # The fraction of a line's samples that may be gaps.
GAP_INTENSITY_RATIO = 0.4  # A sample is a gap up to this multiple of the line's intensity.
LINE_INTENSITY_QUANTILE = 0.6

# Limits within which dark lines may be pen strokes, relative to the image size.
MAX_STROKE_LENGTH_RATIO = 5
MIN_TIGHT_CROP_HEIGHT_FRACTION = 0.7
SMALL_IMAGE_SIZE = 64


def detect_ruled_lines(ink: Channel) -> Channel:
    """Return the intensity of the ruled line at each pixel, or 0 where there is none."""
    height, width = ink.shape
    image_size = max(height, width)
    # Max pooling preserves thin lines, and tolerates slight curvature.
    stride = math.ceil(image_size / MAX_HOUGH_IMAGE_SIZE)
    pooled_ink = cv2.dilate(ink, np.ones((stride, stride), np.uint8))[::stride, ::stride]

    peak = find_nth_largest(ink, rank=image_size / 4)
    min_intensity = max(MIN_LINE_INTENSITY, MIN_LINE_INTENSITY_FRACTION * peak)
    max_intensity = 255.0
    if _is_stroke_like(apply_threshold(ink, DARKEST_INK_FRACTION * peak)):
        max_intensity = MAX_LINE_INTENSITY_FRACTION * peak
    bands, angles = _detect_line_bands(pooled_ink, min_intensity, max_intensity)
    if not len(angles):
        return np.zeros_like(ink)

    # A band is wider than its line. Ink in a band belongs to the line only if it is parallel to it.
    bands = cv2.resize(bands, (width, height), interpolation=cv2.INTER_NEAREST)
    parallel_ink = [_extract_parallel_ink(ink, angle) for angle in _find_dominant_angles(angles)]
    return np.where(np.maximum.reduce(parallel_ink) > bands // 3, bands, 0)


def _is_stroke_like(mask: Mask) -> bool:
    """Return whether the lines in `mask` are too few and too wide for print, as in a tight crop."""
    image_size = max(mask.shape)
    _, _, stats, _ = cv2.connectedComponentsWithStats(mask)
    max_component_height = stats[1:, cv2.CC_STAT_HEIGHT].max(initial=0)
    is_tight_crop = max_component_height > MIN_TIGHT_CROP_HEIGHT_FRACTION * len(mask)
    if is_tight_crop or image_size < SMALL_IMAGE_SIZE:
        min_stroke_width = image_size / 70
    else:
        min_stroke_width = image_size / 30
    max_stroke_length = MAX_STROKE_LENGTH_RATIO * image_size
    strokes = measure_strokes(mask)
    return bool(strokes.length < max_stroke_length and strokes.width > min_stroke_width)


def _detect_line_bands(
    ink: Channel, min_intensity: float, max_intensity: float
) -> tuple[Channel, Array]:
    """Find the straight lines that cross the entire image.

    Return an image with each line drawn as a band in its intensity, and the lines' normal angles.
    """
    bands = np.zeros_like(ink)
    candidates = cv2.HoughLines(
        apply_threshold(ink, min_intensity),
        rho=1,
        theta=HOUGH_ANGLE_STEP_RADIANS,
        threshold=min(ink.shape) // 2,
    )
    if candidates is None or not len(candidates) or min(ink.shape) < MIN_HOUGH_IMAGE_SIDE:
        return bands, np.empty(0)
    distances, angles = candidates.reshape(-1, 2)[:MAX_CANDIDATE_LINES].T

    points = _compute_sample_points(distances, angles, ink.shape)
    samples = cv2.remap(
        cv2.dilate(ink, create_square_kernel(3)),
        points[..., 0],
        points[..., 1],
        interpolation=cv2.INTER_NEAREST,
        borderMode=cv2.BORDER_REPLICATE,
    )
    samples.sort(axis=1)
    low_intensities = samples[:, int(MAX_GAP_FRACTION * SAMPLES_PER_LINE)]
    intensities = samples[:, int(LINE_INTENSITY_QUANTILE * SAMPLES_PER_LINE)]
    is_continuous = low_intensities > np.maximum(min_intensity, GAP_INTENSITY_RATIO * intensities)
    is_ruled_line = is_continuous & (intensities < max_intensity)

    endpoints = points[:, [0, -1]].round().astype(int).tolist()
    # Stronger lines are drawn last, so that they take precedence where lines overlap.
    for index in sorted(np.flatnonzero(is_ruled_line), key=lambda index: intensities[index]):
        start, end = endpoints[index]
        cv2.line(bands, start, end, int(intensities[index]))
    return cv2.dilate(bands, create_square_kernel(3)), angles[is_ruled_line]


def _compute_sample_points(distances: Array, angles: Array, image_shape: tuple[int, ...]) -> Array:
    """Return [line count, SAMPLES_PER_LINE, 2]: evenly spaced (x, y) points within the image.

    Each line is in Hough form: its distance from the origin, and the angle of its normal.
    """
    height, width = image_shape
    # A line is `anchor + t * direction`. The epsilon avoids a division by zero.
    anchors = distances[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    directions = np.stack([-np.sin(angles), np.cos(angles)], axis=1) + 1e-6
    corners = np.array([(0, 0), (width, height)])[:, None] * 0.995  # Slightly inside the image.
    t_at_borders = (corners - anchors) / directions  # [corner, line, axis]
    t_entry = t_at_borders.min(axis=0).max(axis=1)
    t_exit = t_at_borders.max(axis=0).min(axis=1)
    t_samples = np.linspace(t_entry, t_exit, SAMPLES_PER_LINE).T[..., None]
    return np.asarray(anchors[:, None] + t_samples * directions[:, None]).astype(np.float32)


def _find_dominant_angles(angles: Array) -> list[float]:
    """Return the median angles of the lines parallel and perpendicular to the first, if any."""
    reference_angle = angles[0]
    offsets = (angles - reference_angle + np.pi / 4) % np.pi - np.pi / 4
    groups = (offsets[offsets < np.pi / 4], offsets[offsets >= np.pi / 4])
    return [reference_angle + float(np.median(group)) for group in groups if len(group)]


def _extract_parallel_ink(ink: Channel, normal_angle: float) -> Channel:
    """Return the ink that continues, in either direction, along lines with `normal_angle`."""
    height, width = ink.shape
    run_length = max(height, width) // 10 + 1
    dilated = cv2.dilate(ink, create_square_kernel(max(3, run_length // 12)))
    padded = np.pad(dilated, run_length)
    x_direction = -np.sin(normal_angle)
    y_direction = np.cos(normal_angle)

    def shift_ink(run_fraction: float) -> Channel:
        left = round(run_length * (1 + run_fraction * x_direction))
        top = round(run_length * (1 + run_fraction * y_direction))
        return padded[top : top + height, left : left + width]

    backward_ink = np.minimum(shift_ink(-0.5), shift_ink(-1))
    forward_ink = np.minimum(shift_ink(0.5), shift_ink(1))
    return np.asarray(np.maximum(backward_ink, forward_ink))
