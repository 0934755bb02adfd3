"""The inputs of the registered model's `predict`."""

import mlflow.pyfunc
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException

from pipeline.tracking.registry import _save_pyfunc_model
from tests.support import ROOT, save_image

pytestmark = pytest.mark.integration


def test_predict_accepts_bytes_and_rejects_a_path(model_file, digits, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)  # Restores `sys.path`, which MLflow modifies.
    predictions_file = tmp_path / "answers.json"
    predictions_file.touch()
    pyfunc_file = ROOT / "pipeline/experiments/pyfunc_model.py"
    _save_pyfunc_model(tmp_path / "model", model_file, predictions_file, pyfunc_file)
    model = mlflow.pyfunc.load_model(str(tmp_path / "model"))
    path = tmp_path / "zero.png"
    save_image(path, digits.splits["test"].images[0])
    for create_input in (dict, pd.DataFrame):
        for count in (1, 2):
            rows = model.predict(create_input({"image": [path.read_bytes()] * count}))
            assert rows.label.tolist() == ["0"] * count
            with pytest.raises(MlflowException, match=r"(?i)bytes|binary"):
                model.predict(create_input({"image": [str(path)] * count}))
