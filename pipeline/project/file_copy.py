"""Plan and perform an additive copy of a directory tree. It knows nothing of DVC or the CLI."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from dvc_objects.fs.system import reflink

from pipeline.project.data_backup import has_same_content
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import write_atomically
from pipeline.utils.progress import show_progress

# The file to read for each relative path of the destination, with forward slashes.
SourceFiles = Mapping[str, Path]


@dataclass(frozen=True)
class CopyPlan:
    """The keys of `source_files`, grouped by their state in `destination`."""

    source_files: SourceFiles
    destination: Path
    new: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)


def plan_copy(source_files: SourceFiles, destination: Path) -> CopyPlan:
    """Compare the files with `destination` by content, without writing anything."""
    directories = {PurePosixPath(path).parent for path in source_files}
    for directory in directories.union(*(directory.parents for directory in directories)):
        _check_destination_directory(destination / directory)
    plan = CopyPlan(source_files, destination)
    for path, source_file in source_files.items():
        destination_file = destination / path
        if destination_file.is_dir():
            raise PipelineError(
                f"{source_file} cannot be copied, because {destination_file} is a directory. "
                "Rename one of them."
            )
        if not destination_file.exists():
            plan.new.append(path)
        elif has_same_content(source_file, destination_file):
            plan.unchanged.append(path)
        else:
            plan.changed.append(path)
    return plan


def copy_files(plan: CopyPlan, replace_changed: bool) -> None:
    """Copy each file atomically, so that a repeat can complete an interrupted copy."""
    paths = plan.new + plan.changed if replace_changed else plan.new
    with show_progress("Copying files", len(paths)) as update_progress:
        for index, path in enumerate(paths):
            destination_file = plan.destination / path
            if index < len(plan.new) and destination_file.exists():
                raise PipelineError(
                    f"{plan.source_files[path]} would overwrite another file as "
                    f"{destination_file}, perhaps because the file system ignores case. Rename it."
                )
            with write_atomically(destination_file) as temp_path:
                _reflink_or_copy(plan.source_files[path], temp_path)
            update_progress(index + 1, "")


def _check_destination_directory(directory: Path) -> None:
    if directory.is_symlink():
        raise PipelineError(
            f"{directory} is a symbolic link, so copying into it would modify the directory that "
            "it points to. Remove the link, or choose another name with --name."
        )
    if directory.exists() and not directory.is_dir():
        raise PipelineError(f"{directory} is a file, but the copy needs a directory there.")


def _reflink_or_copy(source: Path, destination: Path) -> None:
    # A hard link would not do: editing the original would then change the copy too.
    try:
        reflink(os.fspath(source), os.fspath(destination))  # type: ignore[no-untyped-call]
    except OSError:
        shutil.copyfile(source, destination)
