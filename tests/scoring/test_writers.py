"""The CSV, JSON Lines and Parquet writers, on text that needs escaping."""

import csv
import io
import json
import os

import pyarrow.parquet
from hypothesis import given
from hypothesis import strategies as st

from pipeline.scoring.results import Score
from pipeline.scoring.writers import WRITERS, ColumnLayout

texts = st.text(st.sampled_from('=+-@ \t\r\n",;a1é'), min_size=1, max_size=8)
paths = st.builds(str.__add__, texts, st.sampled_from(["", "\udce9"]))


def write_example_scores(output_format, path, label, detail):
    """Return the bytes of an output file with one "ok" row and one "error" row."""
    scores = [
        Score(path, label, 0.75, "ok", detail, (("other", 0.25),), (0.75, 0.25)),
        Score("bad", "", None, "error", "reason"),
    ]
    columns = ColumnLayout([label, "other"], top_k=2, includes_probabilities=True)
    stream = io.BytesIO()
    WRITERS[output_format](scores, columns, stream)
    return stream.getvalue()


@given(paths, texts, texts)
def test_csv_round_trips_and_contains_no_formula(path, label, detail):
    content = write_example_scores("csv", path, label, detail).decode(errors="surrogateescape")
    header, ok_row, error_row = csv.reader(io.StringIO(content, newline=""))
    assert header[5:] == ["label_2", "confidence_2", f"p_{label}", "p_other"]
    assert ok_row[0] in (path, f"./{path}")
    assert ok_row[1] in (label, f"'{label}")
    assert ok_row[5:] == ["other", "0.2500", "0.7500", "0.2500"]
    assert error_row == ["bad", "", "", "error", "reason", "", "", "", ""]
    for cell in ok_row:
        assert len(cell) == 1 or cell[1:].isdigit() or cell.lstrip()[:1] not in tuple("=+-@")
    assert not any(cell[0] in "=+@" for cell in ok_row if len(cell) > 1)


@given(paths, texts, texts)
def test_json_lines_and_parquet_have_equal_rows_and_exact_paths(path, label, detail):
    json_content = write_example_scores("jsonl", path, label, detail)
    json_rows = [json.loads(line) for line in json_content.splitlines()]
    parquet_content = write_example_scores("parquet", path, label, detail)
    parquet_rows = pyarrow.parquet.read_table(io.BytesIO(parquet_content)).to_pylist()
    for row in parquet_rows:
        row["path"] = os.fsdecode(row.pop("path_bytes") or row["path"])
    assert parquet_rows == json_rows
    ok_row, error_row = json_rows
    assert ok_row["path"] == path
    assert ok_row["label"] == label
    assert error_row["confidence"] is None
