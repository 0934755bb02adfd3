"""Atomic writes of files and directories, and file hashing."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def hash_file(path: str | Path) -> str:
    """Return the hexadecimal SHA-256 digest of a file's content."""
    with open(path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@contextmanager
def temporary_sibling_path(target: Path) -> Iterator[Path]:
    """Yield an unused path in the directory of `target`, and delete whatever is there on exit.

    Both paths are on the same file system, so renaming one to the other is atomic.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    temp_path = target.with_name(f".{target.name}.{os.urandom(4).hex()}.partial")
    try:
        yield temp_path
    finally:
        if temp_path.is_dir() and not temp_path.is_symlink():
            shutil.rmtree(temp_path)
        temp_path.unlink(missing_ok=True)


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `target` unless the block raises an exception."""
    with temporary_sibling_path(target) as temp_path:
        yield temp_path
        temp_path.replace(target)


@contextmanager
def write_directory_atomically(target: Path) -> Iterator[Path]:
    """Yield an empty directory, which replaces `target` unless the block raises an exception."""
    with (
        temporary_sibling_path(target) as temp_directory,
        temporary_sibling_path(target) as previous_directory,
    ):
        temp_directory.mkdir()
        yield temp_directory
        # A rename cannot replace a non-empty directory. Deleting `target` first would leave it
        # incomplete after a kill, and lose it if the rename failed.
        try:
            if target.exists():
                target.rename(previous_directory)
            temp_directory.rename(target)
        finally:
            if previous_directory.exists() and not target.exists():
                previous_directory.rename(target)
