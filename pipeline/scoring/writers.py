"""Streaming writers for scores, in CSV, JSON Lines and Parquet format."""

import csv
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any, BinaryIO

from pipeline.rendering.csv_escape import escape_path, escape_text
from pipeline.scoring.results import Score
from pipeline.utils.errors import PipelineError
from pipeline.utils.workers import split_into_chunks

BASE_COLUMN_TYPES = {"path": str, "label": str, "confidence": float, "status": str, "detail": str}
JSON_DECIMAL_PLACES = 6
PARQUET_CELLS_PER_ROW_GROUP = 1 << 17
MIN_PARQUET_ROW_GROUP_SIZE = 256


@dataclass(frozen=True)
class ColumnLayout:
    classes: list[str]
    top_k: int = 1
    includes_probabilities: bool = False

    @property
    def column_types(self) -> dict[str, type]:
        """The type of each column by name, in output order."""
        column_types: dict[str, type] = dict(BASE_COLUMN_TYPES)
        for rank in range(2, self.top_k + 1):
            column_types[f"label_{rank}"] = str
            column_types[f"confidence_{rank}"] = float
        if self.includes_probabilities:
            column_types |= {f"p_{name}": float for name in self.classes}
        return column_types

    def get_row_values(self, score: Score) -> tuple[Any, ...]:
        """Return the value of every column, in output order."""
        base_values = (score.path, score.label, score.confidence, score.status, score.detail)
        return base_values + self.get_optional_values(score)

    def get_optional_values(self, score: Score) -> tuple[Any, ...]:
        """Return the runner-up and probability columns, left empty if `score` has no label."""
        runners_up = score.runners_up or (("", None),) * (self.top_k - 1)
        values: tuple[Any, ...] = tuple(chain.from_iterable(runners_up))
        if self.includes_probabilities:
            values += score.probabilities or (None,) * len(self.classes)
        return values


def write_csv(scores: Iterable[Score], columns: ColumnLayout, stream: BinaryIO) -> None:
    column_names = list(columns.column_types)
    has_optional_columns = len(column_names) > len(BASE_COLUMN_TYPES)
    escape_label = cache(escape_text)
    with _wrap_as_text(stream) as text_stream:
        writer = csv.writer(text_stream)
        writer.writerow(column_names)
        for score in scores:
            row = [
                escape_path(score.path),
                escape_label(score.label),
                "" if score.confidence is None else f"{score.confidence:.4f}",
                score.status,
                escape_text(score.detail) if score.detail else "",
            ]
            if has_optional_columns:
                row += [
                    f"{value:.4f}" if isinstance(value, float) else escape_label(value or "")
                    for value in columns.get_optional_values(score)
                ]
            writer.writerow(row)


def write_json_lines(scores: Iterable[Score], columns: ColumnLayout, stream: BinaryIO) -> None:
    column_names = list(columns.column_types)
    encode_json = json.JSONEncoder(ensure_ascii=False).encode
    for score in scores:
        values = [
            round(value, JSON_DECIMAL_PLACES) if isinstance(value, float) else value
            for value in columns.get_row_values(score)
        ]
        line = encode_json(dict(zip(column_names, values, strict=True))) + "\n"
        # A non-UTF-8 byte of a path becomes a surrogate escape, which Python decodes to that byte.
        stream.write(line.encode(errors="backslashreplace"))


def write_parquet(scores: Iterable[Score], columns: ColumnLayout, stream: BinaryIO) -> None:
    """Write `columns` and `path_bytes`, which is null unless the path is not valid UTF-8."""
    try:
        import pyarrow as pa
        from pyarrow.parquet import ParquetWriter
    except ImportError as error:
        raise PipelineError("Parquet output requires pyarrow. Run: pip install pyarrow") from error

    arrow_types = {str: pa.string(), float: pa.float32()}
    fields = [(name, arrow_types[type_]) for name, type_ in columns.column_types.items()]
    schema = pa.schema([*fields, ("path_bytes", pa.binary())])
    row_group_size = max(MIN_PARQUET_ROW_GROUP_SIZE, PARQUET_CELLS_PER_ROW_GROUP // len(schema))
    with ParquetWriter(stream, schema) as writer:
        for rows in split_into_chunks(map(columns.get_row_values, scores), row_group_size):
            paths, *other_columns = zip(*rows, strict=True)
            utf8_paths = [path.encode(errors="backslashreplace").decode() for path in paths]
            path_bytes = [
                None if path == utf8_path else os.fsencode(path)
                for path, utf8_path in zip(paths, utf8_paths, strict=True)
            ]
            table = pa.table([utf8_paths, *map(list, other_columns), path_bytes], schema=schema)
            writer.write_table(table)


Writer = Callable[[Iterable[Score], ColumnLayout, BinaryIO], None]
WRITERS: dict[str, Writer] = {"csv": write_csv, "jsonl": write_json_lines, "parquet": write_parquet}


@contextmanager
def _wrap_as_text(stream: BinaryIO) -> Iterator[io.TextIOWrapper]:
    text_stream = io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline="")
    try:
        yield text_stream
    finally:
        text_stream.detach()  # Flushes the wrapper and leaves `stream` open.
