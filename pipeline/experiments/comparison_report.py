"""Format the output of `pipeline compare`: how two runs differ, and whether it is significant."""

from collections.abc import Iterator
from typing import cast

from mlflow.entities import Run

from pipeline.experiments.comparison import (
    SPLIT_DISPLAY_NAMES,
    Comparison,
    HeldOutSplit,
    PairedPrediction,
    compare_models,
)
from pipeline.experiments.model_results import ModelResults
from pipeline.rendering.text_table import format_table
from pipeline.tracking.run_search import (
    MODEL_ARTIFACT,
    PREDICTIONS_ARTIFACT,
    download_exported_files,
)
from pipeline.tracking.store import Store
from pipeline.utils.errors import PipelineError

# The run tags that are compared along with the parameters, and their display names. The `numbers`
# tag holds the exported model's precision: fp32 or int8.
COMPARED_TAGS = {"data_fingerprint": "data", "code_fingerprint": "code", "numbers": "numbers"}
MAX_TAG_LENGTH = 12


def format_run_comparison(
    store: Store, run_a: Run, run_b: Run, split: str, max_listed_images: int
) -> Iterator[str]:
    """Yield the lines of a report that compares `run_b` with the baseline `run_a`."""
    results_a = _download_results(store, run_a)
    results_b = _download_results(store, run_b)
    yield f"A: {run_a.info.run_name}\nB: {run_b.info.run_name}\n"
    yield _format_parameter_differences(run_a, run_b)
    yield from _format_prediction_comparison(
        results_a, results_b, cast(HeldOutSplit, split), max_listed_images
    )


def _download_results(store: Store, run: Run) -> ModelResults:
    with download_exported_files(store, run, MODEL_ARTIFACT, PREDICTIONS_ARTIFACT) as files:
        model_file, predictions_file = files
        return ModelResults.parse_artifacts(
            model_file.read_bytes(), predictions_file.read_bytes(), run.info.run_name
        )


def _format_parameter_differences(run_a: Run, run_b: Run) -> str:
    values_a = _collect_compared_values(run_a)
    values_b = _collect_compared_values(run_b)
    rows = [
        (key, values_a.get(key, "-"), values_b.get(key, "-"))
        for key in values_a | values_b
        if values_a.get(key) != values_b.get(key)
    ]
    if not rows:
        return "The runs have the same parameters.\n"
    return format_table([("Parameter", "A", "B"), *rows])


def _collect_compared_values(run: Run) -> dict[str, str]:
    values = dict(sorted(run.data.params.items()))
    for tag, display_name in COMPARED_TAGS.items():
        if tag in run.data.tags:
            values[display_name] = run.data.tags[tag][:MAX_TAG_LENGTH]
    return values


def _format_prediction_comparison(
    results_a: ModelResults, results_b: ModelResults, split: HeldOutSplit, max_listed_images: int
) -> Iterator[str]:
    comparison = compare_models(results_a, results_b, split)
    if not comparison.image_count and split == "val":
        test_comparison = compare_models(results_a, results_b, "test")
        if test_comparison.image_count:
            comparison = test_comparison
            yield (
                "The runs have no validation images in common, so this comparison uses test "
                "images. Do not use it to select a model."
            )
    yield from comparison.format_data_changes("A", "B")
    if not comparison.image_count:
        raise PipelineError(
            "The runs cannot be compared: they have no held-out images in common in a class that "
            "both have."
        )

    image_description = f"{comparison.image_count:,} {SPLIT_DISPLAY_NAMES[comparison.split]} images"
    yield f"Accuracy on {image_description}, from A to B: {comparison.format_summary()}."
    yield _format_significance(comparison)
    yield from _format_changed_images("Fixed", comparison.fixed, max_listed_images)
    yield from _format_changed_images("Broken", comparison.broken, max_listed_images)


def _format_significance(comparison: Comparison) -> str:
    if not comparison.is_significant:
        return "The difference is not statistically significant (McNemar's test)."
    better_run = "B" if comparison.accuracy_delta > 0 else "A"
    scope = " on the classes that both have" if comparison.class_changes.names else ""
    return f"{better_run} is significantly better{scope} (McNemar's test)."


def _format_changed_images(
    title: str, pairs: list[PairedPrediction], max_rows: int
) -> Iterator[str]:
    if not pairs or not max_rows:
        return
    table = format_table([(title, "label", "A", "B"), *pairs[:max_rows]])
    yield f"\n{table.rstrip()}"
    if len(pairs) > max_rows:
        yield f"and {len(pairs) - max_rows:,} more"
