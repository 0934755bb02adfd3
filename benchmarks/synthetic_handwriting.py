"""Simulated photos and drawings of handwriting, generated from MNIST digits.

A mask holds the fraction of each pixel, from 0 to 1, that is covered by ink.
"""

import cv2
import numpy as np

INK_COLORS = [
    (20, 20, 25),
    (30, 45, 140),
    (40, 70, 190),
    (190, 35, 45),
    (30, 120, 60),
    (115, 115, 120),
]
PAPER_COLORS = [(250, 250, 250), (245, 238, 215), (250, 240, 160), (215, 228, 245), (245, 215, 220)]
RULED_LINE_COLORS = [(150, 180, 220), (170, 170, 175), (120, 150, 200), (190, 205, 215)]

SKELETON_SIZE = 112
SKELETON_GLYPH_HEIGHT = 80  # An MNIST glyph spans 20 of the image's 28 pixels.
THINNING_PASS_COUNT = 24
# The `np.roll` shifts that select a pixel's eight neighbors, clockwise from north.
NEIGHBOR_SHIFTS = [(1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1)]
SUBPIXEL_BITS = 4


def simulate_photo(digits, rng, shape=(1944, 2592), is_ruled=True, use_marker=False):
    """Return an RGB image that imitates a phone photo of `digits`, written in a row.

    It has thin strokes unless `use_marker` is set, as well as specks, a shadow and sensor noise.
    """
    ink_mask = _render_digit_row(digits, rng, shape, use_marker)
    pen_pressure = 0.65 + 0.35 * _generate_smooth_noise(rng, shape, grid_size=24)
    ink_mask *= pen_pressure
    _add_specks(ink_mask, rng)

    image = np.full((*shape, 3), _choose_color(rng, PAPER_COLORS), np.float32)
    layers = [(ink_mask, INK_COLORS)]
    if is_ruled:
        layers.append((_render_ruled_lines(rng, shape), RULED_LINE_COLORS))
    for mask, palette in layers:
        absorption = 1 - np.float32(_choose_color(rng, palette)) / 255
        image *= 1 - mask[..., None] * absorption
    return _apply_camera_effects(image, rng)


def simulate_drawing(digit, rng):
    """Return a noise-free RGB drawing with a random size, stroke width, colors and margins."""
    glyph_height = int(rng.choice([24, 40, 100, 300]))
    stroke_width = glyph_height * rng.uniform(0.04, 0.18)
    mask = _render_glyph(digit, glyph_height, stroke_width)
    if rng.random() < 0.6:
        margins = (rng.uniform(0, 0.8, (2, 2)) * glyph_height).astype(int)
    else:  # Pad to the smallest enclosing square.
        padding = max(mask.shape) - np.array(mask.shape)
        margins = np.stack([padding // 2, padding - padding // 2], axis=1)
    mask = np.pad(mask, margins)

    ink_color = _choose_color(rng, INK_COLORS)
    paper_color = _choose_color(rng, PAPER_COLORS)
    if rng.random() < 0.4:  # Draw light strokes on a dark background.
        foreground = np.array(paper_color)
        background = np.array(ink_color) * rng.choice([0, 0.6])
    else:
        foreground = np.array(ink_color)
        background = np.array(paper_color)
    return (background + mask[..., None] * (foreground - background)).astype(np.uint8)


def _choose_color(rng, palette):
    return palette[rng.integers(len(palette))]


def _skeletonize_digit(digit):
    """Return the one-pixel-wide skeleton of an upscaled 28x28 digit, by Zhang-Suen thinning."""
    upscaled = cv2.resize(digit, (SKELETON_SIZE, SKELETON_SIZE), interpolation=cv2.INTER_CUBIC)
    blurred = cv2.GaussianBlur(upscaled, (0, 0), 1.5)
    skeleton = blurred > 0.42 * blurred.max()
    for pass_index in range(THINNING_PASS_COUNT):
        neighbors = np.stack([np.roll(skeleton, shift, (0, 1)) for shift in NEIGHBOR_SHIFTS])
        # Odd passes rotate the directions by 180 degrees, to thin from the opposite side.
        north, east, south, west = np.roll(neighbors[::2], 2 * (pass_index % 2), 0)
        transition_count = (~neighbors & np.roll(neighbors, -1, 0)).sum(0)
        neighbor_count = neighbors.sum(0)
        is_boundary = (transition_count == 1) & (neighbor_count >= 2) & (neighbor_count <= 6)
        is_removable = is_boundary & ~(north & east & south) & ~(east & south & west)
        skeleton &= ~is_removable
    return skeleton


def _render_glyph(digit, glyph_height, stroke_width):
    """Return the cropped mask of `digit`, redrawn at a height of about `glyph_height` pixels."""
    background = (~_skeletonize_digit(digit)).astype(np.uint8)
    distance = cv2.distanceTransform(background, cv2.DIST_L2, 5)
    scale = glyph_height / SKELETON_GLYPH_HEIGHT
    distance = cv2.resize(distance, None, fx=scale, fy=scale) * scale
    stroke_radius = max(stroke_width / 2, 0.55 * scale)
    mask = (stroke_radius + 0.5 - distance).clip(0, 1)
    left, top, width, height = cv2.boundingRect((mask > 0).astype(np.uint8))
    return mask[top : top + height, left : left + width]


def _render_digit_row(digits, rng, shape, use_marker):
    """Return the mask of a page with `digits` in a row, at a random size and position."""
    page_height, page_width = shape
    glyph_height = min(shape) * rng.uniform(0.15, 0.7) / max(1, len(digits) / 1.5)
    if use_marker:
        stroke_width = glyph_height * rng.uniform(0.07, 0.12)
    else:
        stroke_width = min(shape) * rng.uniform(0.003, 0.008)
    glyphs = [_render_glyph(digit, glyph_height, max(stroke_width, 1.5)) for digit in digits]

    spacing = int(glyph_height * rng.uniform(0.15, 0.5))
    free_width = page_width - sum(glyph.shape[1] + spacing for glyph in glyphs)
    left = int(max(0, free_width) * rng.uniform(0.1, 0.9))
    top = int((page_height - 1.1 * glyph_height) * rng.uniform(0.1, 0.9))
    mask = np.zeros(shape, np.float32)
    for glyph in glyphs:
        height, width = glyph.shape
        region = mask[top : top + height, left : left + width]
        region[:] = glyph[: region.shape[0], : region.shape[1]]  # Clip at the page border.
        left += width + spacing
    return mask


def _add_specks(mask, rng):
    speck_count = rng.integers(0, 12)
    for _ in range(speck_count):
        center = (rng.uniform(0, 1, 2) * mask.shape[::-1]).astype(int).tolist()
        radius = round(min(mask.shape) * rng.uniform(0, 0.004))
        opacity = rng.uniform(0.3, 1)
        cv2.circle(mask, center, radius, opacity, cv2.FILLED)


def _generate_smooth_noise(rng, shape, grid_size):
    """Return values from 0 to 1, interpolated from a square grid of random values."""
    coarse_noise = rng.uniform(0, 1, (grid_size, grid_size)).astype(np.float32)
    return cv2.resize(coarse_noise, shape[::-1], interpolation=cv2.INTER_CUBIC).clip(0, 1)


def _render_ruled_lines(rng, shape):
    """Return the mask of the lines on ruled or grid paper, with tilt, perspective and curvature."""
    spacing = min(shape) * rng.uniform(0.06, 0.3)
    is_grid_paper = rng.random() < 0.35
    extent = max(shape)
    slope = rng.uniform(-0.12, 0.12)
    perspective = rng.uniform(-0.04, 0.04)  # The change in slope from one border to the other.
    thickness = max(1, round(spacing * rng.uniform(0.01, 0.03)))
    positions = np.linspace(-0.2, 1.2, 20) * extent
    curvature = rng.uniform(-0.004, 0.004) * extent * np.sin(np.pi * positions / extent)
    first_offset = -extent / 4 - rng.uniform(0, spacing)

    mask = np.zeros(shape, np.uint8)
    for offset in np.arange(first_offset, 1.25 * extent, spacing):
        displacement = positions * (slope + perspective * (offset / extent - 0.5)) + curvature
        lines = [np.stack([positions, offset + displacement], axis=1)]
        if is_grid_paper:
            lines.append(np.stack([offset - displacement, positions], axis=1))
        fixed_point_lines = [(line * 2**SUBPIXEL_BITS).astype(np.int32) for line in lines]
        cv2.polylines(mask, fixed_point_lines, False, 255, thickness, cv2.LINE_AA, SUBPIXEL_BITS)
    return mask / np.float32(255)


def _render_shadow(rng, shape):
    """Return brightness factors for a rectangular shadow, as of a phone or a hand.

    The rectangle extends from a point inside the image to beyond its border.
    """
    extent = max(shape)
    angle_degrees = rng.uniform(0, 360)
    angle_radians = np.radians(angle_degrees)
    inner_end = np.array(shape[::-1]) * rng.uniform(0.2, 0.8, 2)
    center = inner_end + extent * np.array([np.cos(angle_radians), np.sin(angle_radians)])
    rectangle_size = (2 * extent, extent * rng.choice([0.15, 0.4, 3]))
    corners = cv2.boxPoints((center, rectangle_size, angle_degrees))
    shadow = cv2.fillPoly(np.zeros(shape, np.uint8), [corners.astype(np.int32)], 255)
    blur_size = max(1, round(extent * rng.choice([0.001, 0.004, 0.015])))
    opacity = rng.uniform(0.3, 0.6)
    return 1 - cv2.blur(shadow, (blur_size, blur_size)) * np.float32(opacity / 255)


def _apply_camera_effects(image, rng):
    """Return `image` as uint8, with uneven illumination, a shadow, blur and sensor noise."""
    shape = image.shape[:2]
    illumination = 0.75 + 0.25 * _generate_smooth_noise(rng, shape, grid_size=2)
    exposure = rng.uniform(0.6, 1)
    image = image * (illumination * exposure * _render_shadow(rng, shape))[..., None]
    blur_sigma = max(0.5, min(shape) * rng.uniform(0.0003, 0.001))
    image = cv2.GaussianBlur(image, (0, 0), blur_sigma)
    image += rng.standard_normal((*shape, 1), np.float32) * rng.uniform(1, 6)
    return image.clip(0, 255).astype(np.uint8)
