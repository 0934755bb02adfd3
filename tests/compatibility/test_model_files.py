"""Model files, score files and scoring journals that a release wrote."""

import json
from itertools import product

import onnx
import pyarrow.parquet
import pytest

from pipeline import Scorer
from pipeline.utils.errors import PipelineError

from .helpers import (
    CLASSES,
    FP32_TOLERANCE,
    INT8_TOLERANCE,
    RELEASES,
    STORED_DIRECTORY,
    assert_rows_match,
    extract_paths,
    parse_score_csv,
    read_model_metadata,
    read_stored_scores,
    run_pipeline,
)

ALL_COLUMNS = ("--top", "3", "--probabilities")
FORMAT_1_RELEASE = "9aa8a68"
MODEL_NAMES = ("ink", "fp32", "int8")
MODELS = [(FORMAT_1_RELEASE, "ink"), *product(RELEASES, MODEL_NAMES)]


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_stored_model_produces_the_stored_score_rows(release, name, tmp_path):
    extract_paths(release, tmp_path, "images")
    model = STORED_DIRECTORY / release / f"{name}.onnx"
    options = () if name == "ink" else ALL_COLUMNS
    output = run_pipeline(tmp_path, "score", "images", "--model", model, *options)
    tolerance = INT8_TOLERANCE if name == "int8" else FP32_TOLERANCE
    assert_rows_match(parse_score_csv(output), read_stored_scores(release, name), tolerance)


def test_format_1_model_produces_the_stored_labels_and_confidences(tmp_path):
    extract_paths(FORMAT_1_RELEASE, tmp_path, "images")
    model = STORED_DIRECTORY / FORMAT_1_RELEASE / "ink.onnx"
    rows = parse_score_csv(run_pipeline(tmp_path, "score", "images", "--model", model))
    expected_rows = read_stored_scores(FORMAT_1_RELEASE, "ink")
    # e73dbbe added this check to ink preprocessing. It applies to format 1 models too.
    detail = "not pen strokes on a plain ground"
    flagged_paths = {
        row["path"] for row in read_stored_scores("e73dbbe", "ink") if row["detail"] == detail
    }
    for row in expected_rows:
        if row["path"] in flagged_paths:
            row.update(status="unknown", detail=detail)
    assert_rows_match(rows, expected_rows, FP32_TOLERANCE)


def test_stored_models_cover_both_format_versions_and_precisions():
    variants = set()
    for commit, name in MODELS:
        metadata = read_model_metadata(STORED_DIRECTORY / commit / f"{name}.onnx")
        variants.add((metadata["format_version"], metadata.get("numbers")))
    assert variants >= {(1, None), (2, "fp32"), (2, "int8")}


@pytest.mark.parametrize(("commit", "name"), MODELS)
def test_info_prints_the_metadata_of_a_stored_model(commit, name, tmp_path):
    model = STORED_DIRECTORY / commit / f"{name}.onnx"
    metadata = read_model_metadata(model)
    output = run_pipeline(tmp_path, "info", model)
    expected_texts = [
        *CLASSES,
        metadata["source_run"]["training_id"],
        metadata["source_run"]["data_fingerprint"],
        metadata.get("numbers", "fp32"),
        *metadata.get("metrics", {}),
        *(f"-S {key}=" for key in metadata.get("settings", {})),
    ]
    assert [text for text in expected_texts if text not in output] == []


def test_json_lines_output_matches_the_stored_file(release, tmp_path):
    extract_paths(release, tmp_path, "images")
    model = STORED_DIRECTORY / release / "fp32.onnx"
    run_pipeline(tmp_path, "score", "images", "--model", model, "-o", "new.jsonl", *ALL_COLUMNS)
    rows = map(json.loads, (tmp_path / "new.jsonl").read_text().splitlines())
    expected_rows = map(json.loads, model.with_suffix(".jsonl").read_text().splitlines())
    assert_rows_match(list(rows), list(expected_rows), FP32_TOLERANCE)


def test_parquet_output_matches_the_stored_file(release, tmp_path):
    extract_paths(release, tmp_path, "images")
    model = STORED_DIRECTORY / release / "fp32.onnx"
    run_pipeline(tmp_path, "score", "images", "--model", model, "-o", "new.parquet", *ALL_COLUMNS)
    table = pyarrow.parquet.read_table(tmp_path / "new.parquet")
    expected_table = pyarrow.parquet.read_table(model.with_suffix(".parquet"))
    assert table.schema == expected_table.schema
    assert_rows_match(table.to_pylist(), expected_table.to_pylist(), FP32_TOLERANCE)


def test_stored_journal_opens_and_its_images_are_scored_again(release, tmp_path):
    extract_paths(release, tmp_path, "images", ".scores.csv.journal")
    scorer = Scorer(STORED_DIRECTORY / release / "fp32.onnx", top=3, probabilities=True)
    options = {"output": tmp_path / "scores.csv", "update": True}
    assert scorer.write(tmp_path / "images", **options).reused_count == 0
    summary = scorer.write(tmp_path / "images", **options)
    expected_rows = read_stored_scores(release, "fp32")
    assert summary.reused_count == sum(row["status"] != "error" for row in expected_rows)


def test_stored_score_file_is_replaced_only_with_force(release, tmp_path):
    extract_paths(release, tmp_path, "images")
    stored_content = (STORED_DIRECTORY / release / "fp32.csv").read_bytes()
    output = tmp_path / "scores.csv"
    output.write_bytes(stored_content)
    scorer = Scorer(STORED_DIRECTORY / release / "fp32.onnx")
    with pytest.raises(PipelineError, match="--force"):
        scorer.write(tmp_path / "images", output=output)
    assert output.read_bytes() == stored_content
    scorer.write(tmp_path / "images", output=output, force=True)
    scorer.write(tmp_path / "images", output=output)
    assert output.read_bytes() != stored_content


def test_precision_selects_the_threshold_from_the_validation_metadata(release, tmp_path):
    extract_paths(release, tmp_path, "images")
    # The stored model has no validation errors, so its own thresholds are all equal.
    model = onnx.load(STORED_DIRECTORY / release / "fp32.onnx")
    (entry,) = [entry for entry in model.metadata_props if entry.key == "validation"]
    thresholds = {"precision_from": [[0.6, 0.9], [0.95, 0.99]]}
    entry.value = json.dumps(json.loads(entry.value) | thresholds)
    onnx.save(model, tmp_path / "model.onnx")
    image = next(
        tmp_path / row["path"]
        for row in read_stored_scores(release, "fp32")
        if row["status"] == "ok" and 0.65 < row["confidence"] < 0.94
    )
    (default_score,) = Scorer(tmp_path / "model.onnx").score(image)
    (lenient_score,) = Scorer(tmp_path / "model.onnx", precision=0.9).score(image)
    assert (default_score.status, default_score.detail) == ("unsure", "low confidence")
    assert (lenient_score.status, lenient_score.detail) == ("ok", "")
