"""One pass over the listed images that hashes them and finds unreadable files and duplicates.

The result depends on no recipe or seed, so all runs on a directory can use the same splits.
"""

from itertools import chain
from typing import NamedTuple

from pipeline.data.directory.duplicates import (
    MIN_HIGH_RESOLUTION,
    DuplicateIndex,
    Thumbnail,
    create_thumbnail,
)
from pipeline.data.directory.listing import DirectoryListing, DirectoryScan
from pipeline.images.decode import UnreadableImageError, decode_image
from pipeline.utils.files import hash_file
from pipeline.utils.progress import show_progress
from pipeline.utils.workers import CRASH_MESSAGE, WorkerPool, split_into_chunks

FILES_PER_CHUNK = 32


class FileScan(NamedTuple):
    digest: str = ""
    error_message: str = ""
    thumbnail: Thumbnail | None = None


def scan_directory(listing: DirectoryListing) -> DirectoryScan:
    digests = []
    error_messages = []
    chunks = split_into_chunks(map(listing.get_full_path, listing.paths), FILES_PER_CHUNK)
    with (
        WorkerPool(_scan_files, lambda _: FileScan(error_message=CRASH_MESSAGE)) as pool,
        DuplicateIndex() as duplicate_index,
    ):
        with show_progress("Checking", len(listing.paths)) as update_progress:
            for result in chain.from_iterable(pool.map(chunks)):
                if result.thumbnail:
                    duplicate_index.add_thumbnail(result.digest, result.thumbnail)
                digests.append(result.digest)
                error_messages.append(result.error_message)
                update_progress(len(digests), "")
        original_by_digest = duplicate_index.find_originals()

    first_index_by_digest: dict[str, int] = {}
    for index, digest in enumerate(digests):
        first_index_by_digest.setdefault(digest, index)
    original_indices = [
        first_index_by_digest[original_by_digest.get(digest, digest)] if digest else index
        for index, digest in enumerate(digests)
    ]
    return DirectoryScan(digests=digests, problems=error_messages, originals=original_indices)


def _scan_files(paths: list[str]) -> list[FileScan]:
    results = []
    for path in paths:
        try:
            image = decode_image(path, MIN_HIGH_RESOLUTION, 0, contrasting_background=True)
            results.append(FileScan(hash_file(path), thumbnail=create_thumbnail(image)))
        except UnreadableImageError as error:
            results.append(FileScan(error_message=str(error)))
    return results
