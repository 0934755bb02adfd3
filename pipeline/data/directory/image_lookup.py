"""Matching of the image names in a label table to the paths of a directory listing."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

from pipeline.data.directory.listing import DirectoryListing

AMBIGUOUS_INDEX = -1  # the result for a name that matches several images


class _PathIndex(NamedTuple):
    by_relative_path: dict[str, int]  # by the path relative to the source directory
    by_path_tail: dict[str, int]  # by every tail of the full path


class ImageLookup:
    """Finds an image by a name that may have more or fewer directories than its listed path."""

    def __init__(self, listing: DirectoryListing, has_extension: bool) -> None:
        self._listing = listing
        self._has_extension = has_extension  # whether the names include the file extension

    def find_index(self, name: str) -> int | None:
        """Return the index in the listing, AMBIGUOUS_INDEX, or None if no image matches."""
        name = _normalize_path(name).removeprefix("./")
        by_relative_path = self._path_index.by_relative_path
        by_path_tail = self._path_index.by_path_tail
        for spelling in (name, name.casefold()):
            if spelling in by_relative_path:
                return by_relative_path[spelling]
            if spelling in by_path_tail:
                return by_path_tail[spelling]
            for tail in _list_path_tails(spelling):
                if tail in by_relative_path:
                    return by_relative_path[tail]
        return None

    @cached_property
    def _path_index(self) -> _PathIndex:
        paths = [_normalize_path(path) for path in self._listing.paths]
        # Later entries overwrite earlier ones, so the exact spelling takes precedence.
        transforms: list[Callable[[str], str]] = [str.casefold, str]
        if not self._has_extension:
            paths = [path.rpartition(".")[0] for path in paths]
            transforms.insert(0, _strip_leading_zeros)
        by_relative_path: dict[str, int] = {}
        by_path_tail: dict[str, int] = {}
        for transform in transforms:
            directory = transform(_normalize_path(self._listing.folder))
            entries = [(transform(path), index) for index, path in enumerate(paths)]
            by_relative_path |= _build_index(entries)
            by_path_tail |= _build_index(
                (tail, index)
                for path, index in entries
                for tail in _list_path_tails(f"{directory}/{path}")
            )
        return _PathIndex(by_relative_path, by_path_tail)


def _normalize_path(path: str) -> str:
    return unicodedata.normalize("NFC", path).replace("\\", "/")


def _strip_leading_zeros(path: str) -> str:
    """Convert a/007 to a/7, because a spreadsheet drops the leading zeros of a number."""
    return re.sub(r"(?<![^/])0+(?=\d+$)", "", path)


def _list_path_tails(path: str) -> list[str]:
    """Return a/b/c, b/c and c for the path a/b/c."""
    return [path, *(path[slash.end() :] for slash in re.finditer("/", path))]


def _build_index(entries: Iterable[tuple[str, int]]) -> dict[str, int]:
    """Map each key to its index, or to AMBIGUOUS_INDEX if it has several."""
    index_by_key: dict[str, int] = {}
    for key, index in entries:
        is_unique = index_by_key.get(key, index) == index
        index_by_key[key] = index if is_unique else AMBIGUOUS_INDEX
    return index_by_key
