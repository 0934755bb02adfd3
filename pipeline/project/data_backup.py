"""Keep a backup of data/, from which DVC's checkout commands delete files without asking.

.pipeline/backup/current mirrors data/ with hard links, which use no extra disk space. A file that
was deleted from data/, or replaced, moves from that mirror to .pipeline/backup/removed/TIMESTAMP.
The backup is independent of DVC's cache and lock, so a stage can update it.
"""

import filecmp
import logging
import os
import shlex
import shutil
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from pipeline.config.params import DATA_DIRECTORY
from pipeline.config.project_root import get_project_root, get_state_directory
from pipeline.utils.files import temporary_sibling_path, write_atomically

logger = logging.getLogger(__name__)

MIRROR_NAME = "current"
ARCHIVES_NAME = "removed"


class _FileSignature(NamedTuple):
    inode: int
    size: int
    modification_time: int


def back_up_data() -> Path | None:
    """Update the backup. Return the new archive directory, if files have left data/."""
    data_directory = get_project_root() / DATA_DIRECTORY
    backup_directory = get_state_directory("backup")
    mirror = backup_directory / MIRROR_NAME
    archive = backup_directory / ARCHIVES_NAME / datetime.now().strftime("%Y-%m-%d_%H-%M-%S.%f")
    with FileLock(backup_directory / "lock"):
        # Without this file, every DVC command would search the backup for .dvc files.
        if not (ignore_file := backup_directory / ".dvcignore").exists():
            ignore_file.write_text("*\n")
        removed_paths, outdated_paths = _compare_directories(data_directory, mirror)
        for path in removed_paths:
            os.renames(mirror / path, archive / path)
        for path in outdated_paths:
            data_file = data_directory / path
            mirror_file = mirror / path
            if mirror_file.is_file() and not has_same_content(mirror_file, data_file):
                os.renames(mirror_file, archive / path)
            _link_or_copy(data_file, mirror_file)
        _prune_archives(data_directory, outdated_paths)
    return archive if archive.exists() else None


def try_back_up_data(quiet: bool = False) -> None:
    """Update the backup and log what has left data/. A failure is only a warning."""
    try:
        archive = back_up_data()
        if not quiet:
            log_archive(archive)
    except OSError as error:
        logger.warning(f"The backup of {DATA_DIRECTORY}/ was not updated: {error}")


def log_archive(archive: Path | None) -> None:
    if archive:
        logger.info(describe_archive(archive))


def list_archives() -> list[Path]:
    """Return the directories that hold files which have left data/, oldest first."""
    return sorted((get_state_directory("backup") / ARCHIVES_NAME).glob("*/"))


def describe_archive(archive: Path) -> str:
    """Return the file count of `archive`, and the commands that copy its files back."""
    archive = Path(os.path.relpath(archive))
    lines = [
        f"{archive} holds {len(_list_files(archive)):,} files that were deleted or replaced in "
        f"{DATA_DIRECTORY}/. Delete it to discard them, or copy them back:"
    ]
    for entry in sorted(archive.iterdir()):
        template = "  pipeline import {}" if entry.is_dir() else f"  cp -i {{}} {DATA_DIRECTORY}/"
        lines.append(template.format(shlex.quote(str(entry))))
    return "\n".join(lines)


def has_same_content(first_file: Path, second_file: Path) -> bool:
    filecmp.clear_cache()  # Its key is the size and modification time, which two files can share.
    return filecmp.cmp(first_file, second_file, shallow=False)


def _compare_directories(data_directory: Path, mirror: Path) -> tuple[set[str], set[str]]:
    """Return the paths that only `mirror` has, and the paths that it lacks or may have outdated."""
    data_files = _list_files(data_directory)
    mirror_files = _list_files(mirror)
    outdated_paths = {path for path in data_files if data_files[path] != mirror_files.get(path)}
    if outdated_paths and not _can_link(data_directory / min(outdated_paths), mirror):
        # The mirror holds copies, whose inodes always differ.
        outdated_paths -= {
            path
            for path in outdated_paths & mirror_files.keys()
            if mirror_files[path]._replace(inode=data_files[path].inode) == data_files[path]
        }
    return mirror_files.keys() - data_files.keys(), outdated_paths


def _list_files(root: Path) -> dict[str, _FileSignature]:
    """Return the regular files by relative path. Deleting a symbolic link loses no image."""
    files = {}
    prefixes = [""] if root.is_dir() else []
    while prefixes:
        prefix = prefixes.pop()
        with os.scandir(root / prefix) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    prefixes.append(f"{prefix}{entry.name}/")
                elif entry.is_file(follow_symlinks=False):
                    status = entry.stat()
                    signature = _FileSignature(entry.inode(), status.st_size, status.st_mtime_ns)
                    files[prefix + entry.name] = signature
    return files


def _can_link(file: Path, mirror: Path) -> bool:
    with suppress(OSError), temporary_sibling_path(mirror) as temp_path:
        os.link(file, temp_path)
        return True
    return False


def _link_or_copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.unlink(missing_ok=True)
    try:
        os.link(source, destination)
    except OSError:  # The file system has no hard links, or data/ is on another one.
        with write_atomically(destination) as temp_path:
            shutil.copy2(source, temp_path)


def _prune_archives(data_directory: Path, added_paths: set[str]) -> None:
    """Delete the archived files that are in data/ again, so that no version is stored twice."""
    if not added_paths:
        return
    for archive in list_archives():
        for path in added_paths & _list_files(archive).keys():
            if has_same_content(archive / path, data_directory / path):
                (archive / path).unlink()
                with suppress(OSError):  # Only empty directories are removed.
                    os.removedirs((archive / path).parent)
