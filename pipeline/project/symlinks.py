"""Reject links to directories in a data source: the stages follow them, but DVC does not."""

import os
import shlex
from pathlib import Path

from pipeline.images.discovery import is_hidden
from pipeline.utils.errors import PipelineError


def check_no_directory_symlinks(source: str, project_root: Path) -> None:
    """Raise PipelineError if the directory `source`, a value of data.source, contains such a link.

    `project_root` must be the workspace, because a temporary experiment's copy lacks the links.
    """
    source_directory = project_root / source
    link = _find_directory_symlink(source_directory)
    if link is None:
        return
    name = source_directory.name if Path(source).is_absolute() else f"{source_directory.name}-copy"
    raise PipelineError(
        f"{source / link.relative_to(source_directory)} is a symbolic link to a directory, whose "
        "images DVC does not track. To train on a copy with real files, run: "
        f"{shlex.join(['pipeline', 'import', source, '--name', name])}"
    )


def _find_directory_symlink(root: Path) -> Path | None:
    directories = [root] if root.is_dir() else []
    while directories:
        directory = directories.pop()
        if not os.access(directory, os.R_OK | os.X_OK):  # `list_directory` reports this.
            continue
        with os.scandir(directory) as entries:
            for entry in entries:
                if is_hidden(entry.name):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    directories.append(Path(entry))
                elif entry.is_symlink() and os.path.isdir(entry) and not _is_cycle(entry, root):
                    return Path(entry)
    return None


def _is_cycle(link: os.DirEntry[str], root: Path) -> bool:
    """Return whether `link` points to one of its ancestors in `root`, which adds no images."""
    target = Path(link).resolve()
    is_ancestor = Path(link).parent.resolve().is_relative_to(target)
    return is_ancestor and target.is_relative_to(root.resolve())
