"""Format the output of `pipeline info`: a model's metadata and the commands that reproduce it."""

import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from pipeline.formats.model_metadata import ModelMetadata
from pipeline.rendering.text_table import format_table

MAX_LISTED_CLASSES = 300
SOURCE_RUN_DISPLAY_NAMES = {
    "name": "Run",
    "training_id": "Training ID",
    "dvc_experiment": "DVC experiment",
    "git_commit": "Commit",
    "data_splits": "Images",
    "data_fingerprint": "Data fingerprint",
    "code_fingerprint": "Code fingerprint",
    "weights_fingerprint": "Weights fingerprint",
}


def describe_model(metadata: ModelMetadata) -> Iterator[str]:
    yield _format_metadata_table(metadata)
    if experiment_name := metadata.source_run.get("dvc_experiment"):
        yield "To put its code and parameters on a Git branch:"
        yield f"  dvc exp branch {shlex.quote(experiment_name)}"
    if metadata.settings:
        yield from _format_retraining_commands(metadata)


def get_version_directory(data_version: str) -> Path:
    """Return the directory to which `pipeline restore` copies a recorded version of data/."""
    return Path("data", f"version-{data_version[:8]}")


def _format_metadata_table(metadata: ModelMetadata) -> str:
    listed_classes = metadata.classes[:MAX_LISTED_CLASSES]
    if len(metadata.classes) > MAX_LISTED_CLASSES:
        listed_classes.append("...")
    input_shape = " x ".join(map(str, metadata.input.shape))
    rows = [
        (f"Classes ({len(metadata.classes):,})", ", ".join(listed_classes)),
        ("Input", f"{input_shape}, {metadata.input.fit} fit, {metadata.numbers}"),
    ]
    for key, value in metadata.metrics.items():
        rows.append((key, f"{value:g}"))
    for key, display_name in SOURCE_RUN_DISPLAY_NAMES.items():
        if key in metadata.source_run:
            rows.append((display_name, metadata.source_run[key]))
    return format_table(rows)


def _format_retraining_commands(metadata: ModelMetadata) -> Iterator[str]:
    source_run = metadata.source_run
    settings = dict(metadata.settings)
    source = Path(str(settings["data.source"]))
    yield "To train it again:"
    if (data_version := source_run.get("data_dvc")) and source.is_relative_to("data"):
        # The images go to a new directory, because a checkout would delete the newer ones.
        yield f"  {shlex.join(['pipeline', 'restore', data_version, source.as_posix()])}"
        restored_source = get_version_directory(data_version) / source.relative_to("data")
        settings["data.source"] = restored_source.as_posix()
    if commit := source_run.get("git_commit"):
        yield f"  git checkout {shlex.quote(commit)}"
    overrides = [f"{key}={_format_dvc_value(value)}" for key, value in settings.items()]
    options = " ".join(f"-S {shlex.quote(override)}" for override in overrides)
    yield f"  dvc exp run {options}"
    if str(metadata.settings["data.source"]).startswith(".../"):
        yield "Set data.source to the full path: the model file stores only its last component."
    if source_run.get("git_uncommitted_code") == "yes":
        yield "The model was trained with uncommitted code changes, which are not in that commit."


def _format_dvc_value(value: object) -> str:
    """Return `value` in the syntax of `dvc exp run -S`, quoting a string only if necessary."""
    if not isinstance(value, str):
        return json.dumps(value)
    is_keyword = value in ("null", "true", "false")
    if re.fullmatch(r"[a-z][a-z0-9/._-]*", value) and not is_keyword:
        return value
    return f"'{value}'"
