"""The paths of data.dvc and of the stage outputs, relative to the project root."""

from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parent.parent

DATA_DVC_FILE = Path("data.dvc")

ARTIFACTS_DIRECTORY = Path("artifacts")
INSTALLED_FILE = ARTIFACTS_DIRECTORY / "installed.txt"
FETCHED_DIRECTORY = ARTIFACTS_DIRECTORY / "fetched"
PACKED_DIRECTORY = ARTIFACTS_DIRECTORY / "packed"
RECIPE_DIRECTORY = ARTIFACTS_DIRECTORY / "recipe"
TRAINED_DIRECTORY = ARTIFACTS_DIRECTORY / "trained"
EVALUATION_DIRECTORY = ARTIFACTS_DIRECTORY / "evaluation"
EVALUATION_METRICS_FILE = EVALUATION_DIRECTORY / "metrics.json"
CALIBRATION_FILE = EVALUATION_DIRECTORY / "calibration.json"
REPORT_FILE = ARTIFACTS_DIRECTORY / "report.html"
MODEL_FILE = ARTIFACTS_DIRECTORY / "model.onnx"
MODEL_FP32_FILE = ARTIFACTS_DIRECTORY / "model.fp32.onnx"
PREDICTIONS_FILE = ARTIFACTS_DIRECTORY / "answers.json"  # Predictions on the held-out splits.
EXPORT_METRICS_FILE = ARTIFACTS_DIRECTORY / "export.json"
