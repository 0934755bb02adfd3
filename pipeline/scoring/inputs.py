"""Conversion of a caller's inputs (paths, bytes, images and arrays) to chunks of image sources."""

import os
import sys
from collections.abc import Iterable, Iterator
from itertools import count, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline.images.decode import ImageSource
from pipeline.images.discovery import FileWalker
from pipeline.utils.errors import PipelineError

MIN_CHUNK_SIZE = 2
CHUNK_GROWTH_DIVISOR = 8  # The chunk size is the number of previous inputs divided by this.
MAX_CHUNK_BYTES = 1 << 24  # A chunk ends early once its in-memory images exceed this size.
PILLOW_BYTES_PER_PIXEL = 4
MAX_CHANNEL_COUNT = 4


class ScoringInput(NamedTuple):
    path: str  # The value of the `path` column.
    source: ImageSource
    is_required: bool  # If False, the input gets no row when it is not an image.


def expand_inputs(inputs: Iterable[Any], walker: FileWalker) -> Iterator[ScoringInput]:
    """Yield one item per file or in-memory image. The latter get the paths <0>, <1> and so on."""
    image_indices = count()
    for are_paths, items in groupby(_flatten_inputs(inputs), _is_path):
        if are_paths:
            for path, is_required in walker.walk_paths(items):
                yield ScoringInput(path, path, is_required)
        else:
            for image in items:
                yield ScoringInput(f"<{next(image_indices)}>", image, is_required=True)


def require_existing_paths(inputs: Iterable[Any]) -> None:
    """Raise PipelineError if a path in `inputs` does not exist, as it is probably mistyped.

    Nested iterables are not checked: a missing path in one of those gets an error row.
    """
    for path in filter(_is_path, inputs):
        if not os.path.lexists(path):
            raise PipelineError(f"{path}: no such file or directory")


def read_path_list(list_file: str) -> Iterator[str]:
    """Yield the path on each non-empty line of `list_file`, or of standard input if it is "-".

    Whitespace and double quotes around a line are removed, unless the exact line is a path
    that exists.
    """
    source = sys.stdin.fileno() if list_file == "-" else Path(list_file)
    with open(source, encoding="utf-8-sig", errors="surrogateescape") as lines:
        for line in lines:
            if "\0" in line:
                raise PipelineError(
                    f"The path list {list_file} contains a null byte. "
                    "It must be UTF-8 text with one path per line."
                )
            path = line.removesuffix("\n")
            stripped_path = path.strip().removeprefix('"').removesuffix('"')
            if stripped_path:
                yield path if stripped_path == path or os.path.lexists(path) else stripped_path


def split_into_growing_chunks(
    inputs: Iterator[ScoringInput], max_chunk_size: int
) -> Iterator[list[ScoringInput]]:
    """Yield chunks that start small, so that even a short job uses all the workers."""
    chunk: list[ScoringInput] = []
    chunk_bytes = 0
    chunk_size = MIN_CHUNK_SIZE
    yielded_count = 0
    for item in inputs:
        chunk.append(item)
        if not isinstance(item.source, str):
            chunk_bytes += _estimate_memory_bytes(item.source)
        if len(chunk) == chunk_size or chunk_bytes > MAX_CHUNK_BYTES:
            yield chunk
            yielded_count += len(chunk)
            chunk = []
            chunk_bytes = 0
            grown_size = max(MIN_CHUNK_SIZE, yielded_count // CHUNK_GROWTH_DIVISOR)
            chunk_size = min(max_chunk_size, grown_size)
    if chunk:
        yield chunk


def _estimate_memory_bytes(source: ImageSource) -> int:
    if isinstance(source, Image.Image):
        return PILLOW_BYTES_PER_PIXEL * source.width * source.height
    return source.nbytes if isinstance(source, np.ndarray) else len(source)


def _is_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


def _flatten_inputs(inputs: Iterable[Any]) -> Iterator[Any]:
    """Yield the paths, bytes, Pillow images and single-image arrays in nested `inputs`."""
    for item in inputs:
        if isinstance(item, bytearray | memoryview):
            yield bytes(item)
        elif _is_path(item) or isinstance(item, bytes | Image.Image):
            yield item
        elif hasattr(item, "read"):
            yield item.read()
        elif (pixels := _convert_to_pixel_array(item)) is not None:
            yield from _split_batch(pixels)
        elif isinstance(item, Iterable):
            yield from _flatten_inputs(item)
        else:
            raise PipelineError(
                f"Cannot score an input of type {type(item).__name__}. "
                "Pass paths, bytes, Pillow images or arrays."
            )


def _convert_to_pixel_array(item: object) -> NDArray[Any] | None:
    """Return `item` as an array, or None if it is not array-like or holds objects or strings."""
    if not hasattr(item, "__array__"):
        return None
    array = np.asarray(item)
    return None if array.dtype.kind in "OU" else array


def _split_batch(array: NDArray[Any]) -> Iterable[NDArray[Any]]:
    """Return the images in `array`, which is either one channels-last image or a batch."""
    is_grayscale_batch = array.ndim == 3 and array.shape[2] > MAX_CHANNEL_COUNT
    if is_grayscale_batch and len(array) in (3, 4):
        raise PipelineError(
            f"An array of shape {array.shape} is ambiguous: it could be one channels-first image "
            f"or {len(array)} grayscale images. Put the channels last, or pass a list of images."
        )
    return array if is_grayscale_batch or array.ndim == 4 else [array]
