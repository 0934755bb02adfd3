"""Recursive listing of candidate image files, without duplicates and in a deterministic order."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from functools import lru_cache

from pipeline.utils.errors import PipelineError

# This includes formats that cannot be decoded, so that such a file gets an error row instead of
# being skipped.
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".bmp", ".dib", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif", ".hif", ".jxl", ".jp2"),
)
# Directories that zip tools, Windows and file servers create.
SYSTEM_DIRECTORY_NAMES = ("__MACOSX", "$RECYCLE.BIN", "@eaDir")
MAX_DIRECTORY_DEPTH = 100  # The time to resolve a path grows with the square of its depth.

AnyPath = str | os.PathLike[str]
# (path, is_required). A required path must get a result even if it cannot be decoded: it was passed
# explicitly, has an image suffix, or is a directory that cannot be listed. Any other path may still
# be an image. This is a plain tuple because one is created for every file.
DiscoveredPath = tuple[str, bool]


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_DIRECTORY_NAMES


class FileWalker:
    """A lazy directory walker that skips hidden entries and yields each file once.

    It stores the entry names of the directories being walked, the path of each visited directory,
    and a 16-byte hash of each explicitly passed file.
    """

    def __init__(self) -> None:
        self.hidden_count = 0
        self._visited_directories: set[str] = set()
        self._explicit_file_hashes: set[bytes] = set()
        self._resolve_directory = lru_cache(maxsize=1024)(os.path.realpath)

    def walk_paths(self, paths: Iterable[AnyPath]) -> Iterator[DiscoveredPath]:
        """Yield each file in `paths` and, recursively, the files of each directory in `paths`."""
        for path in (os.fspath(path) for path in paths):
            if os.path.isdir(path):
                yield from self._walk_tree(path)
                continue
            directory, name = os.path.split(path)
            # `realpath` rejects a null byte.
            real_directory = directory if "\0" in directory else self._resolve_directory(directory)
            was_walked = (
                real_directory in self._visited_directories
                and not is_hidden(name)
                and os.path.lexists(path)
            )
            path_hash = _hash_path(real_directory, name)
            if path_hash not in self._explicit_file_hashes and not was_walked:
                self._explicit_file_hashes.add(path_hash)
                yield path, True

    def _walk_tree(self, root: str) -> Iterator[DiscoveredPath]:
        # An explicit stack, because recursive generators would pass each file through every level.
        stack = [self._list_directory(root)]
        while stack:
            for entry in stack[-1]:
                if isinstance(entry, str):
                    if len(stack) > MAX_DIRECTORY_DEPTH:
                        raise _create_depth_error(root, entry)
                    stack.append(self._list_directory(entry))
                    break
                yield entry
            else:
                stack.pop()

    def _list_directory(self, directory: str) -> Iterator[DiscoveredPath | str]:
        """Yield a `DiscoveredPath` per file and a string per subdirectory, sorted by name."""
        real_directory = os.path.realpath(directory)
        if real_directory in self._visited_directories:  # A symlink cycle, or overlapping inputs.
            return
        self._visited_directories.add(real_directory)
        names = []
        subdirectory_names = set()
        try:
            with os.scandir(directory) as entries:
                for entry in entries:
                    if is_hidden(entry.name):
                        self.hidden_count += 1
                        continue
                    names.append(entry.name)
                    is_directory = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                    if is_directory:
                        subdirectory_names.add(entry.name)
        except OSError:
            yield directory, True
            return
        names.sort()
        prefix = os.path.join(directory, "")
        explicit_hashes = self._explicit_file_hashes
        for name in names:
            if name in subdirectory_names:
                yield prefix + name
            elif not explicit_hashes or _hash_path(real_directory, name) not in explicit_hashes:
                yield prefix + name, name.lower().endswith(IMAGE_SUFFIXES)


def _create_depth_error(root: str, directory: str) -> PipelineError:
    top_level_name = os.path.relpath(directory, root).split(os.sep)[0]
    return PipelineError(
        f"{os.path.join(root, top_level_name)} exceeds the limit of {MAX_DIRECTORY_DEPTH} levels "
        "of nested directories. Flatten it, or move it elsewhere."
    )


def _hash_path(directory: str, name: str) -> bytes:
    return hashlib.blake2b(os.fsencode(f"{directory}/{name}"), digest_size=16).digest()
