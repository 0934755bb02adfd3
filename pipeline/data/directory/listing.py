"""The paths of the images and label tables in a source directory."""

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pipeline.images.discovery import IMAGE_SUFFIXES, FileWalker, is_hidden
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import hash_file

TABLE_SUFFIXES = (".csv", ".tsv")
MAX_IMAGE_COUNT = 5_000_000


@dataclass(frozen=True)
class DirectoryListing:
    """The files of a source directory: the `listing` object of source.json."""

    folder: str  # the path of the source directory
    paths: list[str]  # the image paths, relative to that directory, with forward slashes
    tables: dict[str, str]  # the SHA-256 of each CSV or TSV file, so that an edit reruns preprocess

    def get_full_path(self, relative_path: str) -> str:
        return f"{self.folder}/{relative_path}"


@dataclass(frozen=True)
class DirectoryScan:
    """The `survey` object of source.json. Each list has one entry per listed path."""

    digests: list[str]  # the SHA-256 of the file; empty if it is unreadable
    problems: list[str]  # the decoding error message; empty if the file is readable
    originals: list[int]  # the index of the largest of the image's duplicates, or its own index


def list_directory(directory: Path) -> DirectoryListing:
    """List the images and label tables in `directory` recursively, without decoding any image."""
    image_paths = []
    tables = {}
    prefix = os.path.join(directory, "")
    for path, is_required in FileWalker().walk_paths([directory]):
        relative_path = path.removeprefix(prefix).replace(os.sep, "/")
        if relative_path.lower().endswith(IMAGE_SUFFIXES):
            image_paths.append(relative_path)
        elif is_required:  # Skipping an unreadable directory could drop an entire class.
            raise PipelineError(f"The directory {path} cannot be listed. Check its permissions.")
        elif os.path.exists(path) and not os.path.isfile(path):  # An inaccessible file is listed.
            continue
        elif relative_path.lower().endswith(TABLE_SUFFIXES):
            tables[relative_path] = hash_file(path)
        elif "." not in os.path.basename(path):  # Some downloaded images have no extension.
            image_paths.append(relative_path)
        if len(image_paths) > MAX_IMAGE_COUNT:
            raise PipelineError(f"{directory} exceeds the limit of {MAX_IMAGE_COUNT:,} images.")
    if not image_paths:
        raise PipelineError(
            f"{directory} contains no images. If they are in an archive, extract it."
        )
    return DirectoryListing(directory.as_posix(), image_paths, tables)


def find_empty_directories(listing: DirectoryListing) -> list[Path]:
    """Return the possible empty classes: directories without images whose siblings have images."""
    directory_names = {path.rpartition("/")[0] for path in listing.paths}
    image_directories = {PurePosixPath(name) for name in directory_names}
    ancestors = {parent for directory in image_directories for parent in directory.parents}
    nonempty_directories = image_directories | ancestors
    return sorted(
        entry
        for parent in ancestors
        for entry in Path(listing.folder, parent).iterdir()
        if entry.is_dir()
        and not is_hidden(entry.name)
        and parent / entry.name not in nonempty_directories
    )
