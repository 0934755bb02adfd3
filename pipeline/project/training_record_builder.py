"""Build the TrainingRecord of a new training run: its name, parameters and provenance."""

import sys
import time
import uuid
from pathlib import Path
from typing import Any

import torch

from pipeline.config.params import DATA_DIRECTORY, NETWORKS_DIRECTORY, Params
from pipeline.config.recipe import Recipe
from pipeline.config.validation import read_yaml
from pipeline.formats.packed_dataset import PackedDataset
from pipeline.formats.training_record import TrainingRecord
from pipeline.tracking.provenance import (
    compute_code_fingerprint,
    get_dvc_experiment_name,
    get_git_state,
)
from pipeline.training.device import DeviceConfig
from pipeline.utils.files import hash_file

# The `data` parameters that apply only when data.source is a directory.
DIRECTORY_SOURCE_KEYS = (
    "labels",
    "min_labeled_fraction",
    "group",
    "test_fraction",
    "train_per_class",
)


def get_recipe_overrides(params: Params) -> dict[str, Any]:
    """Return the recipe settings that params.yaml overrides."""
    return params.train.model_dump(
        include={"epochs", "lr", "batch_size", "head"}, exclude_none=True
    )


def create_training_record(
    params: Params,
    dataset: PackedDataset,
    recipe_name: str,
    recipe: Recipe,
    device: DeviceConfig,
    start_from: Path | None,
) -> TrainingRecord:
    training_id = uuid.uuid4().hex
    default_name = _format_run_name(params, dataset.name, recipe_name, training_id)
    provenance = _collect_provenance(params, dataset, start_from)
    return TrainingRecord(
        id=training_id,
        name=get_dvc_experiment_name() or default_name,
        started=time.time(),
        params=_collect_resolved_params(params, dataset, recipe_name, recipe, device),
        provenance=provenance,
        recipe=recipe.model_dump(),
        settings=_flatten_params(params),
    )


def _format_run_name(params: Params, dataset_name: str, recipe_name: str, training_id: str) -> str:
    overrides = [f"{key}={value}" for key, value in get_recipe_overrides(params).items()]
    return " ".join([dataset_name, recipe_name, *overrides, f"seed={params.seed}", training_id[:6]])


def _collect_resolved_params(
    params: Params,
    dataset: PackedDataset,
    recipe_name: str,
    recipe: Recipe,
    device: DeviceConfig,
) -> dict[str, str]:
    """Return the values that training uses, as strings, omitting those that are None.

    The key order is part of the hash that names the checkpoint directory.
    """
    values: dict[str, object] = {
        "seed": params.seed,
        "data.name": dataset.name,
        "data.split_seed": params.data.split_seed,
        "data.val_fraction": params.data.val_fraction,
        "data.fit": dataset.input.fit,
    }
    if Path(params.data.source).is_dir():
        for key in DIRECTORY_SOURCE_KEYS:
            values[f"data.{key}"] = getattr(params.data, key)
    values |= {
        "train.recipe": recipe_name,
        "train.epochs": recipe.training.epochs,
        "train.lr": recipe.training.lr,
        "train.batch_size": recipe.training.batch_size,
        "train.head": recipe.head,
        "train.device": device.accelerator,
        "train.devices": device.device_count,
        "train.machines": device.machine_count,
        "train.precision": device.precision,
        "train.backbone": recipe.backbone.name if recipe.backbone else None,
        "train.start_from": params.train.start_from,
    }
    return {key: str(value) for key, value in values.items() if value is not None}


def _collect_provenance(
    params: Params, dataset: PackedDataset, start_from: Path | None
) -> dict[str, str]:
    """Return the tags that identify the data, code and initial weights, omitting empty ones."""
    split_sizes = [f"{len(split)} {name}" for name, split in dataset.splits.items()]
    code_files = [*_list_imported_files(), *NETWORKS_DIRECTORY.rglob("*.py")]
    values = {
        "data_fingerprint": dataset.fingerprint,
        "data_splits": ", ".join(split_sizes),
        **get_git_state(),
        "code_fingerprint": compute_code_fingerprint(code_files),
        "start_fingerprint": hash_file(start_from) if start_from else None,
        "data_dvc": _read_data_dvc_hash(Path(params.data.source)),
        "dvc_experiment": get_dvc_experiment_name(),
        "torch_version": torch.__version__,
    }
    return {key: str(value) for key, value in values.items() if value}


def _flatten_params(params: Params) -> dict[str, Any]:
    """Return the values of params.yaml under the dotted keys that `dvc exp run -S` takes."""
    values: dict[str, Any] = {"seed": params.seed}
    for section in ("data", "train"):
        # `dvc exp run -S` rejects a key that params.yaml lacks.
        for key, value in getattr(params, section).model_dump(exclude_unset=True).items():
            values[f"{section}.{key}"] = value
    source = Path(params.data.source)
    if source.is_absolute():
        # These values go into the exported model, which must not reveal local paths.
        values["data.source"] = f".../{source.name}"
    return values


def _read_data_dvc_hash(source: Path) -> str | None:
    """Return the MD5 hash in data.dvc, if `source` is a relative path to a directory."""
    dvc_file = DATA_DIRECTORY.with_suffix(".dvc")
    if source.is_absolute() or not source.is_dir() or not dvc_file.exists():
        return None
    return str(read_yaml(dvc_file)["outs"][0].get("md5", ""))


def _list_imported_files() -> list[Path]:
    """Return the source files of the loaded `pipeline` modules, wherever they are installed."""
    modules = (module for name, module in sys.modules.items() if name.startswith("pipeline."))
    return [Path(module.__file__) for module in modules if module.__file__]
