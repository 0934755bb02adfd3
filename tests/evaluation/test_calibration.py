"""Temperature scaling, calibration error, accuracy by coverage, and calibration.json."""

import numpy as np
import pytest

from pipeline.evaluation.calibration import (
    MAX_TEMPERATURE,
    MIN_TEMPERATURE,
    compute_accuracy_by_coverage,
    compute_calibration_error,
    fit_temperature,
)
from pipeline.formats.calibration import Calibration


def test_fit_temperature_recovers_a_known_temperature():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (20_000, 5))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)  # samples from softmax(logits)
    assert fit_temperature(3 * logits, labels) == pytest.approx(3, rel=0.05)


def test_split_without_errors_does_not_saturate_the_confidence():
    labels = np.arange(20) % 2
    logit_margin = 4
    temperature = fit_temperature(logit_margin * np.eye(2)[labels], labels)
    confidence = 1 / (1 + np.exp(-logit_margin / temperature))
    assert 0.9 < confidence < 0.99


@pytest.mark.parametrize(
    ("logit_margin", "expected"), [(0.001, MIN_TEMPERATURE), (-4, MAX_TEMPERATURE)]
)
def test_temperature_is_clamped_to_its_range(logit_margin, expected):
    labels = np.arange(20) % 2
    assert fit_temperature(logit_margin * np.eye(2)[labels], labels) == expected


def test_calibration_error_and_accuracy_by_coverage_for_two_bins():
    confidence = np.repeat([0.6, 0.9], 15)
    is_correct = np.repeat([False, True], 15)
    assert compute_calibration_error(confidence, is_correct) == pytest.approx((0.6 + 0.1) / 2)
    assert compute_accuracy_by_coverage(confidence, is_correct)[[14, 29]].tolist() == [1, 0.5]


def test_calibration_file_has_the_released_format(tmp_path):
    path = tmp_path / "calibration.json"
    calibration = Calibration(training_id="abc", temperature=1.25)
    calibration.save(path)
    assert path.read_bytes() == b'{"training_id": "abc", "temperature": 1.25}'
    assert Calibration.load(path) == calibration
