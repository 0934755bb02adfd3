"""Add the strokes that many writers use for 1, 7 and 9, and that are rare in MNIST.

Points are complex numbers, x + iy, with y pointing down. Each added shape is a six-point polyline.
"""

from typing import NamedTuple

import torch
from torch import Tensor

INK_THRESHOLD = 128
MAX_UPSTROKE_DEGREES = 58  # from vertical; a flatter upstroke turns a 1 into a 7


class _RandomValues(NamedTuple):
    """Uniform values from 0 to 1, each of shape [images]."""

    selection: Tensor
    upstroke_length: Tensor
    upstroke_angle: Tensor
    bar_angle: Tensor
    bar_length: Tensor
    bar_position: Tensor
    base_selection: Tensor
    tail_angle: Tensor
    tail_radius: Tensor
    stroke_width: Tensor


class _Stem:
    """The center line of each glyph in an [images, height, width] tensor."""

    def __init__(self, ink: Tensor) -> None:
        _, image_height, image_width = ink.shape
        has_ink = (ink.amax(2) >= INK_THRESHOLD).float()
        self._top = has_ink.argmax(1)
        bottom = image_height - 1 - has_ink.flip(1).argmax(1)
        self.height = (bottom - self._top).float()
        x = torch.arange(image_width, device=ink.device).float()
        self._row_centroids = (ink @ x) / ink.sum(2).clamp(min=1)

    def get_point(self, height_fraction: Tensor | float) -> Tensor:
        """Return the point at this fraction of the glyph's height, from its top."""
        row = (self._top + self.height * height_fraction).round()
        return torch.complex(self._row_centroids.gather(1, row.long()[:, None])[:, 0], row)


def add_european_strokes(
    images: Tensor, digits: Tensor, fraction: float, generator: torch.Generator
) -> Tensor:
    """Give a `fraction` of the 1s an upstroke and a base, the 7s a bar, and the 9s a curved tail.

    `images` is [batch, channels, height, width], with centered light glyphs on black.
    """
    shape = (len(_RandomValues._fields), len(images))
    draws = torch.rand(shape, generator=generator, device=images.device)
    is_selected = _RandomValues(*draws).selection < fraction
    is_one = (digits == 1) & is_selected
    is_seven = (digits == 7) & is_selected
    is_modified = is_one | is_seven | ((digits == 9) & is_selected)
    # On a GPU, nonzero() would synchronize with the host, so strokes are drawn on every image.
    if images.is_cpu:
        rows = is_modified.nonzero()[:, 0]
    else:
        rows = torch.arange(len(images), device=images.device)
    if not len(rows):
        return images
    random = _RandomValues(*draws[:, rows])
    ink = _draw_strokes(images[rows].mean(1), is_one[rows], is_seven[rows], random)
    modified = torch.where(is_modified[rows, None, None, None], ink[:, None], images[rows])
    return images.index_copy(0, rows, modified)


def _draw_strokes(ink: Tensor, is_one: Tensor, is_seven: Tensor, random: _RandomValues) -> Tensor:
    """Return `ink` with the strokes added. A glyph that is not a 1 or a 7 is treated as a 9."""
    _, height, width = ink.shape
    x = torch.arange(width, device=ink.device).float()
    y = torch.arange(height, device=ink.device).float()
    stem = _Stem(ink)
    half_bar = stem.height * _to_unit_vector(_scale_to_range(random.bar_angle, -14, 8))
    half_bar = half_bar * _scale_to_range(random.bar_length, 0.16, 0.34)
    tail_start = stem.get_point(0.66)
    one_path = _build_upstroke_and_base(stem, half_bar, random)
    seven_path = _build_crossbar(stem, half_bar, random)
    nine_path = _build_tail(stem, tail_start, width, random)
    path = torch.where(is_one, one_path, torch.where(is_seven, seven_path, nine_path))
    path = path[..., None, None]

    # The tail replaces the lower end of a 9's stem.
    row_mask = (is_one | is_seven)[:, None] | (y <= tail_start.imag[:, None])
    ink = ink * row_mask[..., None]
    pixels = torch.complex(x.expand(height, width), y[:, None].expand(height, width))
    distances = _compute_segment_distance(pixels - path[:-1], path.diff(dim=0))
    distances[2].masked_fill_(is_one[:, None, None], height)  # segment 2 is a 1's existing stem
    half_width = _scale_to_range(random.stroke_width, 0.03, 0.05)[:, None, None] * height
    strokes = (half_width + 0.5 - distances.amin(0)).clamp(0, 1) * 255
    return _center_by_mass(torch.maximum(ink, strokes))


def _build_upstroke_and_base(stem: _Stem, half_bar: Tensor, random: _RandomValues) -> Tensor:
    top = stem.get_point(0.05)
    bottom = stem.get_point(0.95)
    slant_degrees = (bottom - top).angle().rad2deg() - 90
    degrees = _scale_to_range(random.upstroke_angle, 22, 55)
    degrees = torch.minimum(degrees, MAX_UPSTROKE_DEGREES - slant_degrees).clamp(min=0)
    length_fraction = _scale_to_range(random.upstroke_length, 0.3, 0.85)
    upstroke = (bottom - top) * length_fraction * _to_unit_vector(degrees)
    half_base = torch.where(random.base_selection < 0.2, half_bar, 0)
    return torch.stack([top + upstroke, top, top, bottom, bottom - half_base, bottom + half_base])


def _build_crossbar(stem: _Stem, half_bar: Tensor, random: _RandomValues) -> Tensor:
    center = stem.get_point(_scale_to_range(random.bar_position, 0.48, 0.64))
    return torch.stack([center - half_bar, *[center + half_bar] * 5])


def _build_tail(stem: _Stem, start: Tensor, image_width: int, random: _RandomValues) -> Tensor:
    """Return an arc that curves down and to the left from `start`."""
    progress = torch.linspace(0, 1, 6, device=start.device)[:, None]
    arc = _to_unit_vector(_scale_to_range(random.tail_angle, 110, 175) * progress) - 1
    radius = stem.height * _scale_to_range(random.tail_radius, 0.22, 0.4)
    radius = torch.minimum(radius, (start.real - image_width / 7) / 2)
    return start + torch.complex(radius * arc.real, 0.28 * stem.height * arc.imag)


def _scale_to_range(values: Tensor, low: float, high: float) -> Tensor:
    return low + (high - low) * values


def _to_unit_vector(degrees: Tensor) -> Tensor:
    return torch.polar(torch.ones_like(degrees), degrees.deg2rad())


def _compute_segment_distance(points: Tensor, segment: Tensor) -> Tensor:
    """Return the distance from each point to the line segment from the origin to `segment`."""
    projection = (points * segment.conj()).real / segment.abs().square().clamp(min=1e-6)
    return (points - projection.clamp(0, 1) * segment).abs()


def _center_by_mass(ink: Tensor) -> Tensor:
    """Shift each center of mass back to the image center, where ink preprocessing puts it."""
    for axis in (1, 2):
        other_axis = 3 - axis
        size = ink.shape[axis]
        indices = torch.arange(size, device=ink.device)
        profile = ink.sum(other_axis)
        center = profile @ indices.float() / profile.sum(1).clamp(min=1)
        offset = (center - size / 2).round().long()
        source_indices = (indices + offset[:, None]).clamp(0, size - 1).unsqueeze(other_axis)
        ink = ink.gather(axis, source_indices.expand_as(ink))
    return ink
