"""Implement `pipeline promote`: make a model the champion, unless it loses accuracy or classes."""

import re
from pathlib import Path

from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion

from pipeline.experiments.comparison import Comparison, compare_models
from pipeline.experiments.model_results import ModelResults
from pipeline.tracking.locks import get_project_lock
from pipeline.tracking.registry import (
    CHAMPION,
    REGISTRY_LOCK,
    download_version_file,
    find_champion,
    register_model,
    set_champion,
)
from pipeline.tracking.run_search import (
    MODEL_ARTIFACT,
    PREDICTIONS_ARTIFACT,
    download_exported_files,
)
from pipeline.tracking.store import Store
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import hash_file

MIN_SHARED_IMAGES = 20
PYFUNC_FILE = Path(__file__).with_name("pyfunc_model.py")


def get_default_model_name(run: Run) -> str:
    """Return the run's dataset name, with characters that a model name disallows replaced."""
    return re.sub(r"[^\w.-]+", "-", run.data.params.get("data.name", "model"))


def promote_run(store: Store, run: Run, model_name: str, margin: float, force: bool) -> str:
    """Make the run's model the champion of `model_name`, and return a message for the user.

    `margin` is the largest acceptable loss of validation accuracy. A rejected model raises a
    PipelineError, unless `force` is true.
    """
    run_name = run.info.run_name
    with (
        get_project_lock(REGISTRY_LOCK),
        download_exported_files(store, run, MODEL_ARTIFACT, PREDICTIONS_ARTIFACT) as files,
    ):
        model_file, predictions_file = files
        candidate = ModelResults.parse_artifacts(
            model_file.read_bytes(), predictions_file.read_bytes(), run_name
        )
        champion = find_champion(store, model_name)
        if not candidate.predictions["val"]:
            raise PipelineError(f"Not promoted: the run {run_name} has no validation split.")
        if not champion:
            reason = "It is the first champion."
        elif champion.tags.get("sha256") == hash_file(model_file):
            return f"{run_name} is already the champion of {model_name}."
        else:
            reason = _check_against_champion(store, champion, candidate, margin, force)
        version = register_model(store, model_name, run, model_file, predictions_file, PYFUNC_FILE)
        set_champion(store, version, reason)
    uri = f"models:/{model_name}@{CHAMPION}"
    return f"Promoted {run_name} as version {version.version}: {uri}\n{reason}"


def find_rejection_reason(comparison: Comparison, margin: float) -> str | None:
    """Return why the candidate must not replace the champion, or None if it may."""
    if comparison.class_changes.removed or comparison.class_changes.redefined:
        return "some of the champion's classes were removed, renamed or relabeled."
    if comparison.image_count < MIN_SHARED_IMAGES:
        return (
            f"the model has {comparison.image_count} validation images in common with the "
            f"champion, and the comparison needs at least {MIN_SHARED_IMAGES}."
        )
    if comparison.accuracy_delta < -margin:
        drop_percentage_points = -100 * comparison.accuracy_delta
        return (
            f"the validation accuracy is {drop_percentage_points:.2f} percentage points below the "
            f"champion's, and --margin allows {100 * margin:g}."
        )
    if comparison.accuracy_delta < 0 and comparison.is_significant:
        return "the drop in validation accuracy is within --margin, but statistically significant."
    return None


def _check_against_champion(
    store: Store, champion: ModelVersion, candidate: ModelResults, margin: float, force: bool
) -> str:
    """Return the reason to store in the version's `promoted` tag, or raise if it is rejected."""
    champion_name = f"version {champion.version}"
    champion_results = ModelResults.parse_artifacts(
        download_version_file(store, champion, MODEL_ARTIFACT),
        download_version_file(store, champion, PREDICTIONS_ARTIFACT),
        f"The champion, {champion_name},",
    )
    comparison = compare_models(champion_results, candidate, "val")
    description = _describe_comparison(comparison, champion_name)
    rejection_reason = find_rejection_reason(comparison, margin)
    if not rejection_reason:
        return description
    if force:
        return f"Promoted with --force, although {rejection_reason}\n{description}"
    raise PipelineError(
        f"Not promoted: {rejection_reason}\n{description}\n"
        "Use --force to promote it anyway, or --name to register it as a separate model."
    )


def _describe_comparison(comparison: Comparison, champion_name: str) -> str:
    lines = list(comparison.format_data_changes(champion_name, "this model"))
    if comparison.image_count:
        lines.append(
            f"On {comparison.image_count:,} validation images that neither model trained on, "
            f"accuracy changes from {champion_name} to this model as follows: "
            f"{comparison.format_summary()}."
        )
    return "\n".join(lines)
