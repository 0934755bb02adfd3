"""Record data/ with DVC, and copy recorded versions out of DVC's cache without deleting a file."""

import json
import logging
import re
import subprocess
import sys
from pathlib import Path, PurePosixPath

from pipeline.config.params import DATA_DIRECTORY
from pipeline.config.validation import read_yaml
from pipeline.project.file_copy import copy_files, plan_copy
from pipeline.project.paths import DATA_DVC_FILE
from pipeline.utils.errors import PipelineError

logger = logging.getLogger(__name__)

VERSION_PATTERN = r"[0-9a-f]{32}\.dir"


def read_data_version() -> str | None:
    """Return DVC's hash of data/ as data.dvc records it, or None if it records none."""
    if not DATA_DVC_FILE.exists():
        return None
    try:
        return str(read_yaml(DATA_DVC_FILE)["outs"][0]["md5"])
    except (LookupError, TypeError):
        return None


def record_data() -> str | None:
    """Store data/ in DVC's cache, update data.dvc, and return the new version."""
    # Relinking would rewrite every file, and so separate it from its hard link in the backup.
    command = [sys.executable, "-m", "dvc", "add", "--no-relink", str(DATA_DIRECTORY)]
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        raise PipelineError(
            f"The files are in {DATA_DIRECTORY}/, but DVC did not record them. Fix this error and "
            f"repeat the command: {result.stderr.strip().removeprefix('ERROR: ')}"
        )
    return read_data_version()


def restore_files(version: str, destination: Path, subdirectory: PurePosixPath) -> None:
    """Copy the files of `version` below `subdirectory` that `destination` lacks."""
    cached_files = {
        path: file
        for path, file in _list_cached_files(version).items()
        if PurePosixPath(path).is_relative_to(subdirectory)
    }
    if not cached_files:
        raise PipelineError(f"Version {version} has no files in {DATA_DIRECTORY / subdirectory}.")
    # `destination` is data/ itself in a plain restore, and data/ may be a symbolic link.
    plan = plan_copy(cached_files, destination.resolve())
    copy_files(plan, replace_changed=False)
    logger.info(f"Restored {len(plan.new):,} files to {destination / subdirectory}.")
    if plan.changed:
        logger.warning(
            f"Kept {len(plan.changed):,} files that differ from version {version}, such as "
            f"{destination / plan.changed[0]}."
        )


def _list_cached_files(version: str) -> dict[str, Path]:
    """Return the file in DVC's cache for each relative path of `version`."""
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    if not re.fullmatch(VERSION_PATTERN, version):
        raise PipelineError(
            f"A data version is the md5 value in {DATA_DVC_FILE}, which ends in .dir, "
            f"got {version!r}."
        )
    try:
        with Repo() as repository:
            get_cache_path = repository.cache.local.oid_to_path
    except DvcException as error:
        raise PipelineError(f"DVC cannot open the project: {error}") from error
    index_file = Path(get_cache_path(version))
    if index_file.exists():
        entries = json.loads(index_file.read_bytes())
        files = {entry["relpath"]: Path(get_cache_path(entry["md5"])) for entry in entries}
        if all(file.exists() for file in files.values()):
            return files
    raise PipelineError(
        f"DVC's cache lacks files of data version {version}. Download them with `dvc fetch` (add "
        "--all-commits for an older version), or run `pipeline backup` to look for copies."
    )
