"""Visualizes a network's first-layer filters, and its feature maps for one image."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from torch import nn

from pipeline.images.spec import Pixels
from pipeline.models.network import Network
from pipeline.models.summary import LayerSummary

TILE_SIZE_PIXELS = 56
TILE_SPACING_PIXELS = 4
CAPTION_WIDTH_PIXELS = 250
CAPTION_FONT_SIZE = 14
TILES_PER_ROW = 12
MAX_FILTER_COUNT = 8 * TILES_PER_ROW
BACKGROUND_COLOR = "#dbe6f7"  # not gray, so that it differs from every grayscale tile
EPSILON = 1e-12


class TileRow(NamedTuple):
    caption: str
    tiles: NDArray[Any]  # [count, height, width, channels], with values from 0 to 1


def save_network_visualizations(
    output_directory: Path, network: Network, image: Pixels, layers: list[LayerSummary]
) -> None:
    """Write feature_maps.png, and filters.png if the first layer's weights form images."""
    filters = _extract_first_layer_filters(network)[:MAX_FILTER_COUNT]
    if len(filters):
        _draw_filters(filters).save(output_directory / "filters.png")
    _draw_feature_maps(image, layers).save(output_directory / "feature_maps.png")


def _extract_first_layer_filters(network: Network) -> NDArray[Any]:
    """Return the first weights as [count, height, width, channels], or an empty array.

    A dense layer that is applied directly to the pixels has one filter per unit.
    """
    height, width, channels = network.shape
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            weights = module.weight.detach().numpy()
            if weights.ndim == 2 and weights.shape[1] == height * width * channels:
                weights = weights.reshape(-1, channels, height, width)
            if weights.ndim == 4:
                display_channels = 3 if weights.shape[1] == 3 else 1
                return weights.transpose(0, 2, 3, 1)[..., :display_channels]
            break
    return np.empty(0)


def _draw_filters(filters: NDArray[Any]) -> Image.Image:
    # Each filter is scaled separately, and a weight of zero is mid-gray in all of them.
    max_magnitudes = abs(filters).max((1, 2, 3), keepdims=True).clip(min=EPSILON)
    tiles = 0.5 + 0.5 * filters / max_magnitudes
    rows = [
        TileRow("", tiles[start : start + TILES_PER_ROW])
        for start in range(0, len(tiles), TILES_PER_ROW)
    ]
    return _draw_tile_grid(rows, caption_width=0)


def _draw_feature_maps(image: Pixels, layers: list[LayerSummary]) -> Image.Image:
    rows = [TileRow("input", image[None] / 255)]
    for layer in layers:
        rows.append(TileRow(layer.name, _convert_to_tiles(layer.output.float().numpy())))
    return _draw_tile_grid(rows, CAPTION_WIDTH_PIXELS)


def _convert_to_tiles(layer_output: NDArray[Any]) -> NDArray[Any]:
    """Return the first channels, min-max scaled together. A dense unit becomes a 1 x 1 tile."""
    if layer_output.ndim != 3:
        layer_output = layer_output.reshape(-1, 1, 1)
    tiles = layer_output[:TILES_PER_ROW, ..., None]
    return np.asarray((tiles - tiles.min()) / max(np.ptp(tiles), EPSILON))


def _draw_tile_grid(rows: list[TileRow], caption_width: int) -> Image.Image:
    stride = TILE_SIZE_PIXELS + TILE_SPACING_PIXELS
    canvas_size = (caption_width + TILES_PER_ROW * stride, len(rows) * stride)
    canvas = Image.new("RGB", canvas_size, BACKGROUND_COLOR)
    draw = ImageDraw.Draw(canvas)
    font = ImageFont.load_default(CAPTION_FONT_SIZE)
    for row_index, row in enumerate(rows):
        top = row_index * stride
        draw.text((0, top + TILE_SIZE_PIXELS // 2), row.caption, "black", font, anchor="lm")
        for column_index, tile in enumerate(row.tiles):
            canvas.paste(_draw_tile(tile), (caption_width + column_index * stride, top))
    return canvas


def _draw_tile(tile: NDArray[Any]) -> Image.Image:
    pixels = np.broadcast_to(tile * 255, (*tile.shape[:2], 3)).astype(np.uint8)
    size = (TILE_SIZE_PIXELS, TILE_SIZE_PIXELS)
    return Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST)
