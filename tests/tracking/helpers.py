"""A real SQLite store, and runs that are logged to it without training a model."""

import tempfile
import time
import uuid
from functools import cache
from pathlib import Path

from onnx import TensorProto, helper

from pipeline.formats.model_metadata import ModelMetadata
from pipeline.formats.predictions import Prediction, save_predictions
from pipeline.formats.training_record import TrainingRecord
from pipeline.tracking.database import prepare_sqlite_database
from pipeline.tracking.outbox import upload_results
from pipeline.tracking.run import find_run_id
from pipeline.tracking.store import open_store
from tests.support import INK_SPEC

METRICS = {"val_accuracy": 0.5, "onnx_test_accuracy": 0.5}


@cache
def create_empty_database():
    """Return the content of a new database. Creating one takes seconds."""
    with tempfile.TemporaryDirectory() as directory:
        prepare_sqlite_database(Path(directory, "mlflow.db"))
        return Path(directory, "mlflow.db").read_bytes()


def open_empty_store(directory, monkeypatch):
    """Make `directory` the project's root, and return its new store."""
    monkeypatch.chdir(directory)
    (directory / "mlflow.db").write_bytes(create_empty_database())
    return open_store()


def create_record(name="run", dataset_name="digits"):
    return TrainingRecord(
        id=uuid.uuid4().hex,
        name=name,
        started=time.time(),
        params={"data.name": dataset_name, "train.recipe": "tiny"},
        provenance={"data_splits": "1 train", "data_fingerprint": "0123456789abcdef"},
        recipe={},
        train_seconds=1,
    )


def get_run(store, record):
    return store.client.get_run(find_run_id(store, record.id))


def create_model_bytes(classes, record):
    """Return an ONNX file that has valid metadata, and a graph that only copies its input."""
    images, probabilities = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", len(classes)])
        for name in ("images", "probabilities")
    )
    node = helper.make_node("Identity", ["images"], ["probabilities"])
    graph = helper.make_graph([node], "model", [images], [probabilities])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    metadata = ModelMetadata(list(classes), INK_SPEC, {"training_id": record.id})
    helper.set_model_props(model, metadata.to_onnx_properties())
    return model.SerializeToString()


def create_predictions(labels, predicted_labels):
    """Return predictions whose image IDs are the indices of `labels`."""
    pairs = enumerate(zip(labels, predicted_labels, strict=True))
    return {str(index): Prediction(f"{index}.png", *pair) for index, pair in pairs}


def log_exported_run(store, name, classes, val_predictions):
    """Upload a run as the export stage does, and return it."""
    record = create_record(name)
    with tempfile.TemporaryDirectory() as directory:
        model_file = Path(directory, "model.onnx")
        model_file.write_bytes(create_model_bytes(classes, record))
        predictions_file = Path(directory, "answers.json")
        save_predictions(predictions_file, {"val": val_predictions, "test": {}})
        upload_results(record, METRICS, {}, [model_file, predictions_file])
    return get_run(store, record)
