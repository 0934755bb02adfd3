"""Implement `pipeline import`: copy a directory into data/, record it, and select it."""

import json
import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from ruamel.yaml import YAML
from ruamel.yaml.nodes import Node

from pipeline.config.params import DATA_DIRECTORY, PARAMS_FILE
from pipeline.config.validation import read_yaml
from pipeline.data.starter_digits import STARTER_DVC_HASH
from pipeline.images.discovery import IMAGE_SUFFIXES, FileWalker, is_hidden
from pipeline.project.data_backup import back_up_data, log_archive
from pipeline.project.data_versions import read_data_version, record_data, restore_files
from pipeline.project.file_copy import SourceFiles, copy_files, plan_copy
from pipeline.project.paths import DATA_DVC_FILE
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import write_atomically

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImportResult:
    """The outcome of an import. The field names are the keys of `pipeline import --json`."""

    source: str
    destination: str
    dry_run: bool
    new_count: int
    changed_count: int
    unchanged_count: int
    data_version: str | None = None  # DVC's hash of data/ after the import
    backup_directory: str | None = None  # holds the previous content of the changed files


def import_directory(source: Path, name: str | None = None, dry_run: bool = False) -> ImportResult:
    """Add the files of `source` to data/`name`. Nothing is deleted, and `source` is only read."""
    destination = _get_destination(source, name)
    params_text = _render_params(destination)
    source_files = _list_source_files(source, destination)
    if not dry_run:
        _restore_missing_data_directory()
    plan = plan_copy(source_files, destination)
    result = ImportResult(
        source=str(source),
        destination=destination.as_posix(),
        dry_run=dry_run,
        new_count=len(plan.new),
        changed_count=len(plan.changed),
        unchanged_count=len(plan.unchanged),
    )
    if dry_run:
        return result

    if plan.changed:
        back_up_data()
    copy_files(plan, replace_changed=True)
    archive = back_up_data()
    log_archive(archive)
    data_version = record_data()
    with write_atomically(PARAMS_FILE.resolve()) as temp_path:
        temp_path.write_bytes(params_text.encode())
    backup_directory = os.path.relpath(archive) if archive else None
    return replace(result, data_version=data_version, backup_directory=backup_directory)


def _get_destination(source: Path, name: str | None) -> Path:
    if name is None:
        name = os.path.basename(os.path.abspath(source))
    # DVC would expand ${...} in data.source, and take NAME.dvc for one of its own files.
    has_reserved_text = re.search(r"[/\\]|\$\{|\.dvc$", name)
    if not name.strip() or not name.isprintable() or is_hidden(name) or has_reserved_text:
        raise PipelineError(
            f"{name!r} cannot be the name of a directory in {DATA_DIRECTORY}/. Choose a name with "
            "--name that has no slash and no leading dot."
        )
    destination = DATA_DIRECTORY / name
    if source.resolve() in (DATA_DIRECTORY.resolve() / name).parents:
        raise PipelineError(
            f"{source} contains the destination {destination}. Specify the directory that holds "
            "only the images."
        )
    return destination


def _list_source_files(source: Path, destination: Path) -> SourceFiles:
    """Return every file that is not hidden, following symbolic links as the stages do."""
    files = {}
    unreadable_paths = []
    for path, is_required in FileWalker().walk_paths([source]):
        if os.path.isfile(path) and os.access(path, os.R_OK):
            files[Path(path).relative_to(source).as_posix()] = Path(path)
        elif is_required or os.path.isfile(path) or not os.path.exists(path):
            unreadable_paths.append(path)
    if unreadable_paths:  # Skipping one could drop an entire class.
        raise PipelineError(
            f"{len(unreadable_paths):,} paths cannot be read, such as {unreadable_paths[0]}. Fix "
            "their permissions, or remove them if they are broken links. Nothing was imported."
        )
    # Some downloaded images have no extension.
    has_images = any(file.suffix.lower() in ("", *IMAGE_SUFFIXES) for file in files.values())
    if not has_images and not destination.is_dir():
        raise PipelineError(f"{source} contains no images. If they are in an archive, extract it.")
    return files


def _restore_missing_data_directory() -> None:
    """Restore data/ in a new clone, because recording would drop its files from data.dvc."""
    version = read_data_version()
    if DATA_DIRECTORY.exists() or version is None or version == STARTER_DVC_HASH:
        return
    try:
        restore_files(version, DATA_DIRECTORY, PurePosixPath())
    except PipelineError as error:
        logger.warning(
            f"{DATA_DVC_FILE} will no longer list the files of the missing {DATA_DIRECTORY}/. "
            f"{error} Then run `pipeline restore {version}`."
        )


def _render_params(source_directory: Path) -> str:
    """Return the text of params.yaml, in which only the value of data.source is replaced."""
    try:
        read_yaml(PARAMS_FILE)["data"]["source"]
    except (KeyError, TypeError) as error:
        raise PipelineError(f"{PARAMS_FILE}: data.source: this key is missing") from error
    text = PARAMS_FILE.read_bytes().decode()
    _, data_node = _find_mapping_entry(YAML(typ="safe", pure=True).compose(text), "data")
    key_node, node = _find_mapping_entry(data_node, "source")
    value = source_directory.as_posix()
    if not re.fullmatch(r"[\w./-]+", value):
        value = json.dumps(value, ensure_ascii=False)
    # An empty value has no text of its own, so only the colon after the key is replaced.
    end_index = node.end_mark.index if node.value else text.index(":", key_node.end_mark.index) + 1
    return f"{text[: key_node.end_mark.index]}: {value}{text[end_index:]}"


def _find_mapping_entry(mapping: Node, key: str) -> tuple[Node, Node]:
    for key_node, value_node in mapping.value:
        if key_node.value == key:
            return key_node, value_node
    raise PipelineError(f"{PARAMS_FILE} must specify data.source without a YAML merge key.")
