"""The commands that add images to data/ and recover them: import, backup and restore."""

import json
from dataclasses import asdict
from pathlib import Path, PurePosixPath

import click

from pipeline.cli.project import open_project, require_project
from pipeline.utils.errors import PipelineError


@click.command(name="import")
@click.argument("path", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--name",
    metavar="NAME",
    help="Copy the images to data/NAME. The default is the last component of PATH.",
)
@click.option("--dry-run", is_flag=True, help="Report what would be copied, and change nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as a JSON object.")
def import_images(path: Path, name: str | None, dry_run: bool, as_json: bool) -> None:
    """Copy a directory of images into the project.

    The files in PATH are copied to data/NAME and recorded with DVC, and data.source in params.yaml
    is set to the copy. PATH is only read. Symbolic links become real files, and hidden files are
    skipped.

    Repeat the command to add new and changed files. Files that are no longer in PATH are not
    deleted from data/. Overwritten files are backed up; see `pipeline backup`.
    """
    require_project()
    from pipeline.project.data_import import import_directory

    result = import_directory(path, name, dry_run)
    if as_json:
        print(json.dumps(asdict(result), indent=2))
        return
    print(
        f"{'Would copy' if dry_run else 'Copied'} {result.new_count:,} new and "
        f"{result.changed_count:,} changed files to {result.destination}; "
        f"{result.unchanged_count:,} are unchanged."
    )
    if not dry_run:
        print(f"Recorded data version {result.data_version}, and set data.source.")
        print("To train a model, run:\n  dvc repro")


@click.command(name="backup")
def back_up_images() -> None:
    """Back up data/, and list the files that can be recovered.

    The backup is in .pipeline/backup and consists of hard links, so only deleted and replaced files
    use extra disk space. Every `pipeline` command that requires a project also updates it.
    """
    require_project()
    from pipeline.project.data_backup import back_up_data, describe_archive, list_archives

    back_up_data()
    descriptions = [describe_archive(archive) for archive in list_archives()]
    print("\n".join(descriptions) or "The backup is up to date, and no file has left data/.")


@click.command(name="restore")
@click.argument("version", required=False)
@click.argument("directory", default="data", type=click.Path(path_type=PurePosixPath))
def restore_images(version: str | None, directory: PurePosixPath) -> None:
    """Copy recorded images from DVC's cache, deleting nothing.

    Without VERSION, the tracked files that are missing from data/ are copied there.

    VERSION is a hash that `pipeline import` or `pipeline info` printed. The files of that version
    are copied to data/version-XXXXXXXX, where XXXXXXXX is the start of the hash.

    DIRECTORY selects a subdirectory of that version to copy, such as data/pets.
    """
    open_project()
    from pipeline.config.params import DATA_DIRECTORY
    from pipeline.experiments.model_info import get_version_directory
    from pipeline.project.data_versions import read_data_version, restore_files

    if not directory.is_relative_to(DATA_DIRECTORY):
        raise PipelineError(f"DIRECTORY must be in {DATA_DIRECTORY}/, got {directory}.")
    destination = get_version_directory(version) if version else DATA_DIRECTORY
    version = version or read_data_version()
    if not version:
        raise PipelineError("data.dvc records no images. Add some with `pipeline import PATH`.")
    restore_files(version, destination, directory.relative_to(DATA_DIRECTORY))
