"""The schema of params.yaml, whose comments describe each key."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import Field, PositiveInt, field_validator

from pipeline.config.validation import (
    StrictModel,
    accept_integer_or,
    match_choice,
    read_yaml,
    suggest_choice,
    validate_config,
)
from pipeline.images.spec import FitMode

PARAMS_FILE = Path("params.yaml")
RECIPES_DIRECTORY = Path("recipes")
DESCRIPTORS_DIRECTORY = Path("datasets")
DATA_DIRECTORY = Path("data")
NETWORKS_DIRECTORY = Path("networks")

Seed = Annotated[int, Field(ge=0, lt=2**32)]


class DataParams(StrictModel):
    source: str
    split_seed: Seed = 0
    val_fraction: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    fit: FitMode | Literal["auto"] = "auto"
    # The remaining keys apply only to a directory source.
    labels: str = "auto"
    min_labeled_fraction: Annotated[float, Field(ge=0, le=1)] = 0.5
    group: str | None = None
    test_fraction: Annotated[float, Field(gt=0, le=0.5)] = 0.15
    train_per_class: PositiveInt | None = None

    @field_validator("source")
    @classmethod
    def _validate_source(cls, source: str) -> str:
        path = Path(source)
        if not os.path.exists(path):  # unlike Path.exists, it accepts a name that is too long
            candidates = (*DESCRIPTORS_DIRECTORY.glob("*.yaml"), *DATA_DIRECTORY.glob("*/"))
            hint = suggest_choice(source, (candidate.as_posix() for candidate in candidates))
            raise ValueError(f"{source} does not exist; {hint}")
        is_external = path.is_absolute() and not path.resolve().is_relative_to(Path.cwd().resolve())
        # `dvc exp run` would commit any other directory in the project to Git.
        if path.is_dir() and not (_is_inside(path, DATA_DIRECTORY) or is_external):
            raise ValueError(
                f"{source} should be a directory inside {DATA_DIRECTORY}/, or the absolute path of "
                "a directory outside the project"
            )
        return source

    @field_validator("fit", mode="before")
    @classmethod
    def _validate_fit(cls, fit: object) -> object:
        return match_choice(fit, ["auto", *get_args(FitMode)])

    @field_validator("labels", "group")
    @classmethod
    def _validate_pattern(cls, pattern: str | None) -> str | None:
        try:
            if pattern and not pattern.lower().endswith((".csv", ".tsv")):
                re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{pattern} is not a valid regular expression: {error}") from error
        return pattern


class TrainParams(StrictModel):
    recipe: str = "auto"
    epochs: PositiveInt | None = None
    lr: Annotated[float, Field(gt=0, le=1e30)] | None = None  # a larger value overflows float32
    batch_size: Annotated[int | Literal["all"], accept_integer_or("all", 2)] | None = None
    head: Literal["classes", "number"] | None = None
    device: str = "auto"
    devices: Annotated[int, Field(ge=1, le=64)] = 1
    machines: Annotated[int, Field(ge=1, le=1024)] = 1
    precision: str = "auto"
    compile: bool | None = None
    backbone: str | None = None
    start_from: str | None = None

    @field_validator("start_from")
    @classmethod
    def _validate_start_from(cls, path: str | None) -> str | None:
        if path and not _is_inside(Path(path), NETWORKS_DIRECTORY):
            raise ValueError(
                f"copy {path} into {NETWORKS_DIRECTORY}/, so that DVC detects changes to it"
            )
        if path and not os.path.isfile(path):
            raise ValueError(f"the file {path} does not exist")
        return path

    @field_validator("recipe", mode="before")
    @classmethod
    def _validate_recipe(cls, recipe: object) -> object:
        recipe_names = [path.stem for path in RECIPES_DIRECTORY.glob("*.yaml")]
        return match_choice(recipe, ["auto", *recipe_names])

    @field_validator("head", mode="before")
    @classmethod
    def _validate_head(cls, head: object) -> object:
        return None if head is None else match_choice(head, ["classes", "number"])

    @field_validator("device", mode="before")
    @classmethod
    def _validate_device(cls, device: object) -> object:
        return match_choice(device, ["auto", "cpu", "cuda", "mps"])

    @field_validator("precision", mode="before")
    @classmethod
    def _validate_precision(cls, precision: object) -> object:
        return match_choice(precision, ["auto", "32-true", "bf16-mixed", "16-mixed"])


class Params(StrictModel):
    seed: Seed
    data: DataParams
    train: TrainParams


def load_params(path: Path = PARAMS_FILE) -> Params:
    return validate_config(Params, read_yaml(path), path)


def _is_inside(path: Path, directory: Path) -> bool:
    """Return whether `path` is below `directory`, without resolving symbolic links."""
    return directory.absolute() in Path(os.path.abspath(path)).parents
