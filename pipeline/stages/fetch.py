"""The fetch stage: downloads and verifies a published dataset, or scans an image directory."""

import logging
from pathlib import Path

from pipeline.config.params import Params
from pipeline.config.project_root import get_project_root
from pipeline.data.manifest import DirectoryManifest, PublishedManifest, save_manifest
from pipeline.project.data_backup import try_back_up_data
from pipeline.project.paths import FETCHED_DIRECTORY
from pipeline.project.symlinks import check_no_directory_symlinks
from pipeline.utils.files import write_directory_atomically

logger = logging.getLogger(__name__)


def run_stage(params: Params) -> None:
    try_back_up_data()
    check_no_directory_symlinks(params.data.source, get_project_root())
    source_path = Path(params.data.source)
    with write_directory_atomically(FETCHED_DIRECTORY) as output_directory:
        if source_path.is_dir():
            save_manifest(output_directory, source_path.name, _scan_image_directory(source_path))
        else:
            save_manifest(output_directory, source_path.stem, _fetch_published_dataset(source_path))


def _scan_image_directory(directory: Path) -> DirectoryManifest:
    from pipeline.data.directory.listing import find_empty_directories, list_directory
    from pipeline.data.directory.scan import scan_directory

    listing = list_directory(directory)
    logger.info(f"Found {len(listing.paths):,} images in {directory}.")
    # This is a warning here and not an error in the preprocess stage, because DVC does not detect
    # the removal of an empty directory.
    for empty_directory in find_empty_directories(listing):
        logger.warning(f"{empty_directory} contains no images, so it is not used as a class.")
    return DirectoryManifest(listing, scan_directory(listing))


def _fetch_published_dataset(descriptor_file: Path) -> PublishedManifest:
    from pipeline.config.descriptor import load_descriptor
    from pipeline.data.download import fetch_files

    descriptor = load_descriptor(descriptor_file)
    paths = fetch_files(descriptor_file.stem, descriptor)
    logger.info(f"Fetched and verified {descriptor.description or descriptor_file.stem}.")
    return PublishedManifest(descriptor, paths)
