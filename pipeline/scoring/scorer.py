"""`Scorer`, the Python API for scoring images with an exported model."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from pipeline.formats.model_metadata import MIN_CONFIDENCE
from pipeline.images.discovery import AnyPath
from pipeline.scoring.inputs import require_existing_paths
from pipeline.scoring.job import ScoringJob
from pipeline.scoring.journal import Journal, open_journal
from pipeline.scoring.journal_key import compute_journal_key
from pipeline.scoring.model_loader import load_model
from pipeline.scoring.onnx_model import OnnxModel
from pipeline.scoring.output_file import (
    open_partial_file,
    open_standard_output,
    prepare_output_path,
    reserve_partial_path,
    save_failed_output,
    select_output_format,
)
from pipeline.scoring.predictor import Predictor
from pipeline.scoring.results import Score
from pipeline.scoring.summary import Summary
from pipeline.scoring.writers import WRITERS, ColumnLayout
from pipeline.utils.errors import PipelineError
from pipeline.utils.overwrite import replace_output

DEFAULT_PRECISION = 0.99
# With fewer inputs than this, a job runs in the calling process. `write` does so only for a single
# input, where a decoder crash cannot lose any other row.
MIN_INPUTS_FOR_SCORE_WORKERS = 32
MIN_INPUTS_FOR_WRITE_WORKERS = 2


class JobFailed(PipelineError):
    """Every row was written, but too many rows have the status "error"."""

    def __init__(self, message: str, summary: Summary) -> None:
        super().__init__(message)
        self.summary = summary


class Scorer:
    """An image classifier that scores files, directories and in-memory images.

    Example:
        for score in Scorer("artifacts/model.onnx").score("photos"):
            print(score.path, score.label, score.confidence)
    """

    def __init__(
        self,
        model: AnyPath | OnnxModel = "artifacts/model.onnx",
        *,
        precision: float | None = None,
        top: int = 1,
        probabilities: bool = False,
        device: str = "cpu",
        cluster: str | None = None,
    ) -> None:
        """Load the model and select the confidence threshold for the status "ok".

        Args:
            model: An ONNX file, an MLflow URI (models:/ or runs:/), or an open `OnnxModel`.
            precision: The target fraction of "ok" rows that are correct, as estimated on the
                model's validation data. The default is 0.99.
            top: The number of most probable classes to report for each image.
            probabilities: Whether to report the probability of every class.
            device: "cpu" or "cuda". An `OnnxModel` on another device is reopened on this one.
            cluster: The address of a Dask scheduler whose workers score the images.
        """
        if cluster and device != "cpu":
            raise PipelineError(f"device must be cpu when scoring on a cluster, got {device}.")
        # One thread, because there is one worker process per core.
        if not isinstance(model, OnnxModel):
            model = load_model(model, thread_count=1, device=device)
        elif model.device != device:
            model = OnnxModel(model.content, model.name, thread_count=1, device=device)
        self.model = model
        self._cluster_address = cluster

        validation = self.model.metadata.validation
        if precision is not None and not 0 < precision <= 1:
            raise PipelineError(
                f"precision must be greater than 0 and at most 1, got {precision:g}."
            )
        if precision and not validation:
            raise PipelineError(
                f"precision cannot be set, because {self.model.name} has no validation data."
            )
        self.precision = precision or DEFAULT_PRECISION
        if validation:
            self.confidence_threshold = validation.get_confidence_threshold(self.precision)
        else:
            self.confidence_threshold = MIN_CONFIDENCE

        top_k = min(max(top, 1), len(self.classes))
        self._columns = ColumnLayout(self.classes, top_k, probabilities)
        self._predictor = Predictor(self.model, self.confidence_threshold, top_k, probabilities)

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of `Score.probabilities`."""
        return list(self.model.metadata.classes)

    def score(self, *inputs: Any) -> Iterator[Score]:
        """Yield a `Score` for each image, in input order.

        An input is a file path, a directory path, the bytes of an image file, a Pillow image, an
        array (RGB, channels last), a batch of arrays, or an iterable of any of these.
        """
        require_existing_paths(inputs)
        job = ScoringJob(self._predictor, self._cluster_address, MIN_INPUTS_FOR_SCORE_WORKERS)
        return job.score_inputs(inputs, Summary(self.model.metadata))

    def write(
        self,
        *inputs: Any,
        output: AnyPath | None = None,
        format: str | None = None,
        sheet: AnyPath | None = None,
        update: bool = False,
        max_errors: int | None = None,
        accuracy: bool = False,
        force: bool = False,
    ) -> Summary:
        """Write a row for each image, and return the job's summary.

        Args:
            inputs: The images to score, as for `score`.
            output: The file to write atomically; the default is standard output. With a file,
                repeating an interrupted call resumes the job.
            format: "csv", "jsonl" or "parquet". The default depends on the suffix of `output`.
            sheet: The path of an HTML preview page to write. It shows the least confident images
                next to the network's input.
            update: Whether to keep the journal after the job, so that the next call scores only
                new and changed files.
            max_errors: The maximum number of unreadable files. The default is no limit.
            accuracy: Whether to measure accuracy, using directory names as the true labels.
            force: Whether to overwrite files that are not the scorer's own unmodified output.

        Raises:
            JobFailed: No image was readable, or more than `max_errors` files were unreadable.
            OverwriteError: `output` or `sheet` has other content, and `force` is not set.
        """
        require_existing_paths(inputs)
        write_rows = WRITERS[select_output_format(format, output)]
        if update and output is None:
            raise PipelineError("update requires an output file, next to which it keeps a journal.")
        output_path = None if output is None else prepare_output_path(output, force)
        preview = None
        if sheet is not None:
            # Imported here, because Jinja2 is slow to import.
            from pipeline.scoring.preview import PreviewPage

            sheet_path = prepare_output_path(sheet, force)
            if sheet_path == output_path:
                raise PipelineError(f"The rows and the preview page cannot both go to {output}.")
            preview = PreviewPage(self.model, sheet_path, force)
        summary = Summary(self.model.metadata, accuracy)
        writes_to_terminal = not output and sys.stdout.isatty()
        job = ScoringJob(
            self._predictor,
            self._cluster_address,
            MIN_INPUTS_FOR_WRITE_WORKERS,
            progress_enabled=not writes_to_terminal,
            on_chunk_scored=preview.add_scores if preview else None,
        )

        def run_job(stream: BinaryIO, journal: Journal | None) -> str:
            """Write all rows to `stream`, and return the failure message, or "" on success."""
            with closing(job.score_inputs(inputs, summary, journal)) as scores:
                write_rows(_require_any_score(scores), self._columns, stream)
            return _get_failure_message(summary, max_errors)

        if output_path:
            failure_message = self._write_output_file(run_job, output_path, update, force)
        else:
            with open_standard_output() as stream:
                failure_message = run_job(stream, None)
        if preview:
            preview.write_file()
        if failure_message:
            raise JobFailed(failure_message, summary)
        return summary

    def _write_output_file(
        self,
        run_job: Callable[[BinaryIO, Journal], str],
        output_path: Path,
        keep_journal: bool,
        force: bool,
    ) -> str:
        """Run the job with a journal, and return its failure message, or "" on success.

        A failed job does not replace an existing `output_path`, and always keeps its journal.
        """
        with (
            open_journal(output_path, compute_journal_key(self._predictor)) as journal,
            reserve_partial_path(output_path) as partial_path,
        ):
            with open_partial_file(partial_path) as stream:
                failure_message = run_job(stream, journal)
            if failure_message:
                failure_message += f" {save_failed_output(partial_path, output_path, force)}"
            else:
                replace_output(partial_path, output_path, force)
            is_reusable = keep_journal or bool(failure_message)
            journal.keep_on_close = is_reusable and not journal.is_empty()
        return failure_message


def _require_any_score(scores: Iterator[Score]) -> Iterable[Score]:
    """Return all of `scores`, or raise before any output is written if there are none."""
    first_score = next(scores, None)
    if first_score is None:
        raise PipelineError("Found no image files to score.")
    return chain([first_score], scores)


def _get_failure_message(summary: Summary, max_errors: int | None) -> str:
    error_count = summary.status_counts["error"]
    if error_count == summary.status_counts.total():
        return "No image could be read. The detail column gives the reason for each file."
    if max_errors is not None and error_count > max_errors:
        return (
            f"The number of unreadable files, {error_count:,}, exceeds the limit of {max_errors:,}."
        )
    return ""
