"""The pyfunc wrapper that MLflow loads and serves. MLflow stores this file instead of a pickle."""

from typing import Any

import pandas as pd  # type: ignore[import-untyped]
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel, PythonModelContext


class ScorerModel(PythonModel):
    def load_context(self, context: PythonModelContext) -> None:
        # Registered models contain this import, so the module path must never change.
        from pipeline.scoring.scorer import Scorer

        self.scorer = Scorer(context.artifacts["model"])

    def predict(
        self, context: PythonModelContext, model_input: pd.DataFrame, params: Any = None
    ) -> pd.DataFrame:
        """Score the encoded images in the `image` column.

        Only bytes are accepted, because a path would let a client read the server's files.
        """
        encoded_images = list(model_input["image"])
        for content in encoded_images:
            if not isinstance(content, bytes | bytearray):
                raise MlflowException.invalid_parameter_value(
                    "Each value of `image` must be the bytes of an image file, such as "
                    f"Path('x.jpg').read_bytes(), got {type(content).__name__}."
                )
        rows = [
            (score.label, score.confidence, score.status, score.detail)
            for score in self.scorer.score(encoded_images)
        ]
        return pd.DataFrame(rows, columns=["label", "confidence", "status", "detail"])


set_model(ScorerModel())
