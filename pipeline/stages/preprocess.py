"""The preprocess stage: splits the fetched images, preprocesses them and packs them into arrays."""

import logging
import math
import shutil
from pathlib import Path

from pipeline.config.params import RECIPES_DIRECTORY, Params
from pipeline.config.recipe_input import load_recipe_input
from pipeline.data.directory.source import DirectorySource
from pipeline.data.holdout import SplitConfig
from pipeline.data.manifest import DirectoryManifest, PublishedManifest, load_manifest
from pipeline.data.published_source import PublishedSource
from pipeline.data.source import DataSource
from pipeline.formats.data_check import DataCheck, ImageIssue
from pipeline.formats.packed_dataset import SplitStream, write_packed_dataset
from pipeline.images.spec import InputSpec
from pipeline.project.paths import (
    ARTIFACTS_DIRECTORY,
    FETCHED_DIRECTORY,
    PACKED_DIRECTORY,
    RECIPE_DIRECTORY,
)
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import write_directory_atomically

logger = logging.getLogger(__name__)

FIT_MODE_DESCRIPTIONS = {
    "ink": "the glyph in each image is located, cropped and centered",
    "stretch": "each image is resized without cropping",
}
MAX_LOGGED_CLASSES = 12
MAX_LOGGED_ISSUES = 5  # per issue type; the report lists the others
MAX_LOGGED_PATHS_PER_GROUP = 3


def run_stage(params: Params) -> None:
    dataset_name, manifest = load_manifest(FETCHED_DIRECTORY)
    source = _open_source(params, manifest)
    recipe_file = RECIPES_DIRECTORY / f"{select_recipe(params, source)}.yaml"
    spec = _resolve_input_spec(params, source, recipe_file)
    streams = _create_split_streams(params, source, spec)
    _check_free_disk_space(streams, spec)

    with write_directory_atomically(PACKED_DIRECTORY) as output_directory:
        write_packed_dataset(output_directory, dataset_name, source.classes, spec, streams)
        source.data_check.save(output_directory)
    _copy_recipe(recipe_file)
    _log_data_issues(source.data_check)
    _log_split_sizes(streams, recipe_file.stem)


def select_recipe(params: Params, source: DataSource) -> str:
    """Return the name in `train.recipe`, or the default recipe of `source` if that is `auto`."""
    if params.train.recipe != "auto":
        return params.train.recipe
    fit_mode = None if params.data.fit == "auto" else params.data.fit
    return source.select_default_recipe(fit_mode)


def _open_source(params: Params, manifest: DirectoryManifest | PublishedManifest) -> DataSource:
    if isinstance(manifest, PublishedManifest):
        return PublishedSource(manifest)
    source = DirectorySource(
        manifest.listing,
        manifest.scan,
        label_source=params.data.labels,
        group_pattern=params.data.group,
        min_labeled_fraction=params.data.min_labeled_fraction,
    )
    class_names = _join_truncated(source.classes, MAX_LOGGED_CLASSES, ", ")
    logger.info(f"Found {len(source.classes):,} classes: {class_names}.")
    return source


def _resolve_input_spec(params: Params, source: DataSource, recipe_file: Path) -> InputSpec:
    """Return the recipe's input, with the fit mode of params.yaml, the recipe or the source."""
    recipe_input = load_recipe_input(recipe_file)
    if params.data.fit == "auto":
        fit_mode = recipe_input.fit or source.default_fit_mode
    else:
        fit_mode = params.data.fit
    logger.info(
        f"Using the {fit_mode} fit mode: {FIT_MODE_DESCRIPTIONS[fit_mode]}. "
        "Set data.fit in params.yaml to override it."
    )
    return InputSpec(
        height=recipe_input.size,
        width=recipe_input.size,
        channels=recipe_input.channels,
        fit=fit_mode,
        ink=recipe_input.ink if fit_mode == "ink" else [],
    )


def _create_split_streams(
    params: Params, source: DataSource, spec: InputSpec
) -> dict[str, SplitStream]:
    split_config = SplitConfig(
        test_fraction=params.data.test_fraction,
        val_fraction=params.data.val_fraction,
        train_per_class=params.data.train_per_class,
        seed=params.data.split_seed,
    )
    streams = source.create_streams(spec, split_config)
    if params.data.val_fraction and not len(streams["val"].labels):
        raise PipelineError(
            f"params.yaml: data.val_fraction: {params.data.val_fraction:g} leaves no image for "
            "validation. Increase it, or set it to 0 to train without a validation split."
        )
    return streams


def _check_free_disk_space(streams: dict[str, SplitStream], spec: InputSpec) -> None:
    image_count = sum(len(stream.labels) for stream in streams.values())
    required_bytes = image_count * math.prod(spec.shape)
    free_bytes = shutil.disk_usage(ARTIFACTS_DIRECTORY).free
    if required_bytes > free_bytes:
        raise PipelineError(
            f"At {spec.height} x {spec.width} pixels, the packed images need "
            f"{required_bytes / 1e9:.1f} GB, but only {free_bytes / 1e9:.1f} GB of disk space is "
            "available. Free some disk space, or use a recipe with a smaller input.size."
        )


def _copy_recipe(recipe_file: Path) -> None:
    # The train stage depends on this copy, so that editing another recipe does not rerun it.
    with write_directory_atomically(RECIPE_DIRECTORY) as output_directory:
        shutil.copyfile(recipe_file, output_directory / recipe_file.name)


def _log_data_issues(data_check: DataCheck) -> None:
    lines_by_title = {
        "Unreadable files (skipped)": _format_issues(data_check.unreadable),
        "Excluded images": _format_issues(data_check.left_out),
        "Images without one clear glyph": _format_issues(data_check.doubtful),
        "Duplicates with conflicting labels": _format_groups(data_check.label_conflicts),
        "Duplicates across predefined splits": _format_groups(data_check.cross_split_duplicates),
    }
    for title, lines in lines_by_title.items():
        if lines:
            logger.info(f"{title}:\n  " + _join_truncated(lines, MAX_LOGGED_ISSUES, "\n  "))


def _log_split_sizes(streams: dict[str, SplitStream], recipe_name: str) -> None:
    image_counts = {name: len(stream.labels) for name, stream in streams.items()}
    logger.info(
        f"Preprocessed {image_counts['train']:,} training, {image_counts['val']:,} validation and "
        f"{image_counts['test']:,} test images for the {recipe_name} recipe."
    )


def _format_issues(issues: list[ImageIssue]) -> list[str]:
    return [f"{issue.path} ({issue.detail})" for issue in issues]


def _format_groups(duplicate_groups: list[list[ImageIssue]]) -> list[str]:
    return [
        _join_truncated([issue.path for issue in group], MAX_LOGGED_PATHS_PER_GROUP, " = ")
        for group in duplicate_groups
    ]


def _join_truncated(items: list[str], max_count: int, separator: str) -> str:
    """Join the first `max_count` items, followed by the number of items that are omitted."""
    displayed_items = items[:max_count]
    if len(items) > max_count:
        displayed_items.append(f"and {len(items) - max_count:,} more")
    return separator.join(displayed_items)
