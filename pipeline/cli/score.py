"""The `pipeline score` command."""

import logging
import os
import sys
import time
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pipeline.project.paths import MODEL_FILE
from pipeline.utils.cpu import disable_library_threads
from pipeline.utils.errors import PipelineError, redact_credentials
from pipeline.utils.process import optimize_imports

if TYPE_CHECKING:
    from pipeline.scoring.onnx_model import OnnxModel
    from pipeline.scoring.summary import Summary

logger = logging.getLogger(__name__)

PREVIEW_FILE = Path("pipeline-show.html")
MAX_INPUT_DESCRIPTION_LENGTH = 250  # Characters, in the MLflow parameter `input`.
PRELOADED_MODULES = ("pipeline.scoring.scorer", "pi_heif", "loky")


@click.command(name="score")
@click.argument("paths", nargs=-1, metavar="PATH...")
@click.option(
    "--model",
    "model_location",
    default=str(MODEL_FILE),
    show_default=True,
    metavar="MODEL",
    help="Score with this ONNX file or MLflow URI, such as models:/NAME@champion or runs:/RUN.",
)
@click.option(
    "--output",
    "-o",
    metavar="FILE",
    help="Write the rows to this .csv, .jsonl or .parquet file. The default is standard output.",
)
@click.option(
    "--list",
    "list_file",
    metavar="FILE",
    help="Also score the paths in this text file, one per line. Use - for standard input. By "
    "default, only the PATH arguments are scored.",
)
@click.option(
    "--format",
    "output_format",
    metavar="FORMAT",
    help="Write the rows as csv, jsonl or parquet. The default is the format that matches the "
    "output file's suffix, or else csv.",
)
@click.option(
    "--top",
    type=click.IntRange(1),
    default=1,
    show_default=True,
    metavar="K",
    help="Report the K most probable classes of each image. This adds the columns label_2, "
    "confidence_2 and so on.",
)
@click.option(
    "--probabilities",
    is_flag=True,
    help="Add a column p_CLASS with the probability of each class.",
)
@click.option(
    "--precision",
    type=float,
    metavar="FRACTION",
    help="The target fraction of correct labels among the rows with the status ok. A higher "
    "value raises the confidence threshold, so more rows get the status unsure. The default is "
    "0.99.",
)
@click.option(
    "--accuracy",
    is_flag=True,
    help="Report the accuracy on images that are in a directory named after a class, using that "
    "name as the true label.",
)
@click.option(
    "--update",
    is_flag=True,
    help="Score incrementally: cache the results, so that repeating the command scores "
    "only new and changed files. Requires --output.",
)
@click.option(
    "--max-errors",
    type=click.IntRange(0),
    metavar="N",
    help="After scoring, exit with status 1 if more than N files were unreadable. By default, "
    "unreadable files fail the job only if no image was readable.",
)
@click.option(
    "--device",
    type=click.Choice(["cpu", "cuda"], case_sensitive=False),
    default="cpu",
    show_default=True,
    help="Run the model on the CPU or on an NVIDIA GPU. cuda requires the onnxruntime-gpu package.",
)
@click.option(
    "--cluster",
    metavar="ADDRESS",
    help="Score on the workers of the Dask scheduler at this address, such as tcp://HOST:8786. "
    "The workers must see the images at the same paths. The default is to score on this machine.",
)
@click.option(
    "--log",
    "log_to_mlflow",
    is_flag=True,
    help="Record the job's summary metrics as an MLflow run, by default in the experiment "
    "pipeline-scoring.",
)
@click.option(
    "--show",
    "show_preview",
    is_flag=True,
    help=f"Also write {PREVIEW_FILE}, which shows the least confident images with their "
    "preprocessed inputs and top predictions. From a terminal, the command also opens the "
    "page in a browser.",
)
@click.option(
    "--force",
    is_flag=True,
    help="Overwrite an output file even if this command did not write it, or if it has been "
    "modified since.",
)
def score_images(
    paths: tuple[str, ...],
    model_location: str,
    output: str | None,
    list_file: str | None,
    output_format: str | None,
    top: int,
    probabilities: bool,
    precision: float | None,
    accuracy: bool,
    update: bool,
    max_errors: int | None,
    device: str,
    cluster: str | None,
    log_to_mlflow: bool,
    show_preview: bool,
    force: bool,
) -> None:
    """Classify images and write one row per image.

    Each PATH is an image file or a directory, which is searched recursively. A row has the columns
    path, label, confidence, status (ok, unsure, unknown or error) and detail.

    To resume an interrupted job that writes to --output, run the same command again.
    """
    start_time = time.perf_counter()
    if output == "-":
        output = None
    _validate_paths(paths, list_file, output)
    disable_library_threads()
    if log_to_mlflow:  # Connect first, so that an unreachable store fails before a long job.
        from pipeline.tracking.store import open_store

        store = open_store(suffix="-scoring")
    with optimize_imports():
        from pipeline.scoring.model_loader import read_model_bytes
    # Outside `optimize_imports`, which defers signals, so that Ctrl-C can interrupt a download.
    model_bytes = read_model_bytes(model_location)
    with optimize_imports():
        model = _open_model_during_imports(model_bytes, model_location, device)
        from pipeline.cli.score_summary import log_summary
        from pipeline.scoring.inputs import read_path_list
        from pipeline.scoring.scorer import JobFailed, Scorer

    scorer = Scorer(
        model,
        precision=precision,
        top=top,
        probabilities=probabilities,
        device=device,
        cluster=cluster,
    )
    inputs: list[str | Iterable[str]] = list(paths)
    if list_file:
        inputs.append(read_path_list(list_file))
    failure_message = ""
    try:
        summary = scorer.write(
            *inputs,
            output=output,
            format=output_format,
            sheet=PREVIEW_FILE if show_preview else None,
            update=update,
            max_errors=max_errors,
            accuracy=accuracy,
            force=force,
        )
    except JobFailed as error:  # A failed job is still summarized and logged.
        summary = error.summary
        failure_message = str(error)
    elapsed_seconds = time.perf_counter() - start_time

    log_summary(summary, scorer, elapsed_seconds)
    if show_preview:
        _open_preview()
    if output and not failure_message:
        logger.info(f"Wrote the rows to {output}.")
    if log_to_mlflow:
        from pipeline.tracking.scoring_run import log_scoring_job

        params = {
            "model": redact_credentials(model_location),
            "input": _describe_inputs(paths, list_file),
            "precision": scorer.precision,
        }
        tags = _create_run_tags(summary)
        log_scoring_job(store, params, summary.figures, tags, elapsed_seconds, failure_message)
    if failure_message:
        raise PipelineError(failure_message)


def _validate_paths(paths: tuple[str, ...], list_file: str | None, output: str | None) -> None:
    if not paths and not list_file:
        raise PipelineError("Specify at least one image file or directory, or use --list FILE.")
    if list_file and output and os.path.realpath(list_file) == os.path.realpath(output):
        raise PipelineError(
            f"--output {output} would overwrite the --list file. Choose another output file."
        )


def _open_model_during_imports(model_bytes: bytes, name: str, device: str) -> "OnnxModel":
    """Open the model in a background thread while this thread imports PRELOADED_MODULES.

    For a pretrained network, the two take about equally long.
    """
    from concurrent.futures import ThreadPoolExecutor

    from pipeline.scoring.onnx_model import OnnxModel

    with ThreadPoolExecutor(max_workers=1) as executor:
        future = executor.submit(OnnxModel, model_bytes, name, thread_count=1, device=device)
        for module_name in PRELOADED_MODULES:
            if not future.done():
                import_module(module_name)
    return future.result()


def _open_preview() -> None:
    logger.info(f"Wrote the preview page to {PREVIEW_FILE}.")
    if sys.stderr.isatty():
        click.launch(PREVIEW_FILE.resolve().as_uri())


def _describe_inputs(paths: tuple[str, ...], list_file: str | None) -> str:
    """Return the input paths as one truncated string of valid UTF-8."""
    description = " ".join([*paths, list_file or ""]).strip()
    return description[:MAX_INPUT_DESCRIPTION_LENGTH].encode(errors="replace").decode()


def _create_run_tags(summary: "Summary") -> dict[str, str]:
    return {
        "model_training_id": summary.model_metadata.source_run.get("training_id", ""),
        "drift": "; ".join(summary.detect_drift()) or "none",
    }
