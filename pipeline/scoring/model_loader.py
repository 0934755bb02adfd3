"""Loading of an exported model from a file or an MLflow URI."""

from pathlib import Path

from pipeline.images.discovery import AnyPath
from pipeline.scoring.onnx_model import OnnxModel
from pipeline.utils.errors import PipelineError

MLFLOW_URI_PREFIXES = ("models:", "runs:")


def read_model_bytes(location: AnyPath) -> bytes:
    """Return the model at a file path or MLflow URI.

    A job reads the whole file once, so that retraining cannot replace the model while it runs.
    """
    if str(location).startswith(MLFLOW_URI_PREFIXES):
        # Imported here, so that scoring with a model file does not need MLflow.
        from pipeline.tracking.model_uri import download_model

        return download_model(str(location))
    if not Path(location).is_file():
        raise PipelineError(
            f"There is no model file at {location}. Run `dvc repro` to train a model, "
            "or use runs:/NAME for the model of an MLflow run."
        )
    return Path(location).read_bytes()


def load_model(location: AnyPath, thread_count: int = 0, device: str = "cpu") -> OnnxModel:
    """Open the model at a file path or MLflow URI. A `thread_count` of 0 uses all cores."""
    return OnnxModel(read_model_bytes(location), str(location), thread_count, device)
