"""A `pipeline init` project and an artifacts/ directory that a release wrote."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from .helpers import (
    CLASSES,
    FP32_TOLERANCE,
    STORED_DIRECTORY,
    assert_rows_match,
    extract_project,
    parse_score_csv,
    read_json,
    read_model_metadata,
    read_runs,
    read_stored_scores,
    run_pipeline,
    run_stage,
)

pytestmark = pytest.mark.integration


def replace_text(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def test_dvc_repro_trains_an_accurate_model_in_the_stored_project(reproduced_project):
    artifacts = reproduced_project / "artifacts"
    assert read_json(artifacts / "export.json")["onnx_test_accuracy"] > 0.85
    assert read_model_metadata(artifacts / "model.onnx")["classes"] == CLASSES
    assert (artifacts / "installed.txt").read_text().startswith("image-pipeline ")


def test_dvc_repro_reproduces_the_stored_splits(reproduced_project, stored_project):
    for name in ("dataset.json", "train-paths.json", "val-paths.json", "test-paths.json"):
        expected = read_json(stored_project / "artifacts/packed" / name)
        assert read_json(reproduced_project / "artifacts/packed" / name) == expected


def test_preprocess_reads_the_stored_fetch_output(release, stored_project, tmp_path):
    extract_project(release, tmp_path)
    shutil.copytree(stored_project / "artifacts/fetched", tmp_path / "artifacts/fetched")
    run_stage(tmp_path, "preprocess")
    for name in ("artifacts/packed/dataset.json", "artifacts/packed/check.json"):
        assert read_json(tmp_path / name) == read_json(stored_project / name)


def test_evaluate_and_export_read_the_stored_artifacts(release, stored_project, tmp_path):
    extract_project(release, tmp_path)
    artifacts = tmp_path / "artifacts"
    stored_artifacts = stored_project / "artifacts"
    for name in ("packed", "trained", "evaluation"):
        shutil.copytree(stored_artifacts / name, artifacts / name)
    shutil.copy(stored_artifacts / "report.html", artifacts)

    # Export runs first, so that it reads the stored evaluation.
    run_stage(tmp_path, "export")
    options = ("--model", "artifacts/model.fp32.onnx", "--top", "3", "--probabilities")
    rows = parse_score_csv(run_pipeline(tmp_path, "score", "images", *options))
    assert_rows_match(rows, read_stored_scores(release, "fp32"), FP32_TOLERANCE)
    assert read_json(artifacts / "answers.json") == read_json(stored_artifacts / "answers.json")

    shutil.rmtree(artifacts / "evaluation")
    run_stage(tmp_path, "evaluate")
    for name in ("evaluation/metrics.json", "evaluation/calibration.json"):
        expected = read_json(stored_artifacts / name)
        assert read_json(artifacts / name) == pytest.approx(expected, abs=FP32_TOLERANCE)
    assert "duplicate.bmp" in (artifacts / "evaluation/data_check.csv").read_text()


def test_start_from_loads_the_weights_of_a_stored_model(release, tmp_path):
    extract_project(release, tmp_path, "artifacts")
    shutil.rmtree(tmp_path / "artifacts/trained")
    model = shutil.copy(STORED_DIRECTORY / release / "fp32.onnx", tmp_path / "networks")
    params = tmp_path / "params.yaml"
    replace_text(params, "start_from: null", "start_from: networks/fp32.onnx")
    replace_text(params, "epochs: null", "epochs: 1")
    # At this learning rate, training leaves the loaded weights unchanged.
    replace_text(params, "lr: null", "lr: 1.0e-9")
    run_stage(tmp_path, "train", DVC_EXP_NAME="warm-start")

    weights = torch.load(tmp_path / "artifacts/trained/weights.pt", weights_only=True)
    stored_weights = {
        tensor.name.removeprefix("network."): onnx.numpy_helper.to_array(tensor)
        for tensor in onnx.load(model).graph.initializer
    }
    names = [name for name in weights if name.endswith((".weight", ".bias"))]
    assert names
    for name in names:
        np.testing.assert_allclose(weights[name], stored_weights[name], atol=1e-5)
    (run,) = read_runs(tmp_path)
    assert run.params["train.start_from"] == "networks/fp32.onnx"
    assert run.tags["dvc_experiment"] == "warm-start"
    assert "start_fingerprint" in run.tags


def test_stored_score_file_is_accepted_as_a_label_table(release, tmp_path):
    extract_project(release, tmp_path)
    # In a flat directory, only the table can supply the labels.
    source = tmp_path / "data/scored"
    source.mkdir()
    rows = read_stored_scores(release, "fp32")
    for row in rows:
        shutil.copy(tmp_path / row["path"], source)
    shutil.copy(STORED_DIRECTORY / release / "fp32.csv", source / "corrected.csv")
    replace_text(tmp_path / "params.yaml", "source: data/shapes", "source: data/scored")
    run_stage(tmp_path, "fetch")
    run_stage(tmp_path, "preprocess")

    packed = tmp_path / "artifacts/packed"
    classes = read_json(packed / "dataset.json")["classes"]
    labels = {}
    for split in ("train", "val", "test"):
        paths = read_json(packed / f"{split}-paths.json")
        for path, index in zip(paths, np.load(packed / f"{split}-labels.npy"), strict=True):
            labels[Path(path).name] = classes[index]
    assert labels == {Path(row["path"]).name: row["label"] for row in rows if row["label"]}
