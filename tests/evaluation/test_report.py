"""Escaping of user-supplied names in the HTML report and its CSV files."""

import shutil

import numpy as np
import pytest

from pipeline.evaluation.data_report import DataReport
from pipeline.evaluation.evaluator import Evaluation
from pipeline.evaluation.label_errors import LabelErrorScores
from pipeline.evaluation.plots import save_plots
from pipeline.evaluation.report import render_report
from pipeline.formats.data_check import DataCheck, ImageIssue
from pipeline.formats.packed_dataset import Split
from pipeline.formats.training_record import TrainingRecord
from tests.support import create_dataset

# HTML, Matplotlib mathtext, and a CJK character with Jinja syntax.
SPECIAL_CLASS_NAMES = ["<img src=x onerror=alert(1)>", r"$\frac$", "猫 & {{ 7 * 7 }}"]


def create_data_report(classes):
    """Return a report on one image per class, with markup and a non-UTF-8 byte in the paths."""
    labels = np.arange(len(classes))
    split = Split(np.zeros((len(classes), 28, 28, 1), np.uint8), labels)
    train_paths = [f"=<s>{label}\udcff.png" for label in labels]
    return DataReport(
        dataset=create_dataset(split, split[:0], split, classes=classes),
        paths={"train": train_paths, "val": [], "test": classes},
        data_check=DataCheck(unreadable=[ImageIssue("<u>bad.png", "", "", "the file is empty")]),
        label_error_scores=LabelErrorScores(np.ones(len(classes)), labels[::-1]),
    )


def create_evaluation_with_one_error(classes):
    labels = np.arange(len(classes))
    predictions = labels.copy()
    predictions[0] = 1
    logits = np.eye(len(classes), dtype=np.float32)[predictions]
    return Evaluation.from_logits(
        classes, {"test": labels}, {"test": logits}, leak_masks={}, single_view_logits={}
    )


@pytest.mark.parametrize("class_count", [3, 200])
def test_report_escapes_file_and_class_names(tmp_path, page, class_count):
    numeric_names = map(str, range(class_count - len(SPECIAL_CLASS_NAMES)))
    classes = [*SPECIAL_CLASS_NAMES, *numeric_names]
    data_report = create_data_report(classes)
    evaluation = create_evaluation_with_one_error(classes)
    record = TrainingRecord(
        id="id",
        name="<b>run</b>",
        started=0,
        params={"train.device": "cpu"},
        provenance={},
        recipe={},
        curves={"train_loss": [(1, 1)]},
    )

    data_report.save_csv_files(tmp_path)
    save_plots(tmp_path, evaluation, record.curves)
    shutil.copy(tmp_path / "curves.png", tmp_path / "feature_maps.png")  # any PNG file will do
    report_file = tmp_path / "report.html"
    report_file.write_bytes(render_report(record, evaluation, data_report, [], tmp_path))

    page.goto(report_file.as_uri())
    page_text = page.inner_text("body")
    for text in (*SPECIAL_CLASS_NAMES, "<b>run</b>", "no validation split", "<u>bad.png", "=<s>0"):
        assert text in page_text
    assert page.locator("#errors figure").count() == 1
    assert b",./=<s>0\xff.png," in (tmp_path / "data_check.csv").read_bytes()
