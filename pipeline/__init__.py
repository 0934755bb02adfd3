"""A pipeline that trains, tracks and exports image classifiers, and scores images with them."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.scoring.scorer import Scorer

__all__ = ["Scorer"]

# These libraries send telemetry or contact remote servers unless the variables are set before
# they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("DVC_NO_ANALYTICS", "1")


def __getattr__(name: str) -> "type[Scorer]":
    # Imported on first use, so that the training stages do not depend on the scorer.
    if name == "Scorer":
        from pipeline.scoring.scorer import Scorer

        return Scorer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
