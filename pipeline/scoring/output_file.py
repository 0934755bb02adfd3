"""The destination of the scores: an atomically replaced file, or standard output."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, cast

from pipeline.images.discovery import IMAGE_SUFFIXES, AnyPath
from pipeline.scoring.writers import WRITERS
from pipeline.utils.errors import PipelineError
from pipeline.utils.overwrite import OverwriteError, replace_output, require_replaceable

# Any other suffix selects CSV, except for UNSUPPORTED_SUFFIXES, where CSV would be a surprise.
FORMATS_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet", ".pq": "parquet"}
UNSUPPORTED_SUFFIXES = (".json", ".xlsx", ".xls", ".tsv", ".gz", ".zip")


def prepare_output_path(path: AnyPath, force: bool) -> Path:
    """Resolve `path` and create its directory.

    Reject a path that could be an image or a model and, without `force`, a file that is not an
    unmodified output.
    """
    resolved_path = Path(os.path.realpath(path))
    if resolved_path.exists() and not resolved_path.is_file():
        raise PipelineError(f"The output path {path} exists and is not a regular file.")
    if resolved_path.name.lower().endswith((*IMAGE_SUFFIXES, ".onnx")):
        raise PipelineError(
            f"The output path {path} has the suffix of an image or a model, and could overwrite "
            "one. Use another suffix, such as .csv."
        )
    if not force:
        require_replaceable(resolved_path)
    resolved_path.parent.mkdir(parents=True, exist_ok=True)
    return resolved_path


def select_output_format(requested_format: str | None, output: AnyPath | None) -> str:
    """Return a key of WRITERS: `requested_format`, or else the format for `output`'s suffix."""
    if requested_format:
        if requested_format.lower() not in WRITERS:
            raise PipelineError(
                f"format must be one of {', '.join(WRITERS)}, got {requested_format}."
            )
        return requested_format.lower()
    suffix = Path(output or "").suffix.lower()
    if suffix in UNSUPPORTED_SUFFIXES:
        raise PipelineError(
            f"The output path {output} has the unsupported suffix {suffix}. "
            "Use .csv, .jsonl or .parquet, or set the format explicitly."
        )
    return FORMATS_BY_SUFFIX.get(suffix, "csv")


@contextmanager
def reserve_partial_path(output_path: Path) -> Iterator[Path]:
    """Yield the temporary file that a job renames to `output_path`, and delete it on exit.

    The name is fixed, so the next job overwrites the file that a killed job left. This is safe
    only while holding the journal's lock.
    """
    partial_path = output_path.with_name(f".{output_path.name}.partial")
    try:
        yield partial_path
    finally:
        partial_path.unlink(missing_ok=True)


@contextmanager
def open_partial_file(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for writing, and sync it to disk on success."""
    with path.open("wb") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


def save_failed_output(partial_path: Path, output_path: Path, force: bool) -> str:
    """Save a failed job's rows without replacing `output_path`, and return a message about it."""
    if not output_path.exists():
        replace_output(partial_path, output_path, force)
        return f"Wrote the rows to {output_path}."
    failed_path = output_path.with_name(f"{output_path.stem}.failed{output_path.suffix}")
    try:
        replace_output(partial_path, failed_path, force)
    except OverwriteError as error:
        return f"Left {output_path} unchanged and did not write the rows: {error}"
    return f"Left {output_path} unchanged and wrote the rows to {failed_path}."


@contextmanager
def open_standard_output() -> Iterator[BinaryIO]:
    sys.stdout.flush()
    stream = getattr(sys.stdout, "buffer", None) or cast(BinaryIO, _TextStdoutAdapter())
    yield stream
    stream.flush()


class _TextStdoutAdapter(io.RawIOBase):
    """A binary stream for a `sys.stdout` that accepts only text, as in a notebook."""

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        sys.stdout.write(bytes(content).decode(errors="replace"))
        return len(content)
