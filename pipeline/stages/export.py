"""The export stage: converts the trained network to ONNX, and measures it on the test split."""

import json
import logging
import time
from typing import NamedTuple

from pipeline.config.params import Params
from pipeline.evaluation.metrics import ClassificationMetrics
from pipeline.export.exporter import ExportResult, export_network
from pipeline.export.novelty import select_reference_rows
from pipeline.formats.calibration import Calibration
from pipeline.formats.data_check import DataCheck
from pipeline.formats.model_metadata import ModelMetadata
from pipeline.formats.packed_dataset import Labels, PackedDataset, load_ids, load_paths
from pipeline.formats.predictions import (
    Prediction,
    PredictionsBySplit,
    index_predictions,
    save_predictions,
)
from pipeline.formats.training_record import TrainingRecord
from pipeline.models.network import Network
from pipeline.models.storage import load_trained_model, predict_split
from pipeline.project.paths import (
    CALIBRATION_FILE,
    EVALUATION_METRICS_FILE,
    EXPORT_METRICS_FILE,
    MODEL_FILE,
    MODEL_FP32_FILE,
    PACKED_DIRECTORY,
    PREDICTIONS_FILE,
    TRAINED_DIRECTORY,
)
from pipeline.project.result_upload import is_evaluated, upload_stage_outputs
from pipeline.scoring.onnx_model import OnnxModel
from pipeline.utils.cpu import retain_freed_memory
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import write_atomically

logger = logging.getLogger(__name__)


class ModelMeasurements(NamedTuple):
    """The exported model's size, and its results on the test split in ONNX Runtime."""

    test_predictions: Labels
    test_accuracy: float
    megabytes: float
    images_per_second: float


def run_stage(_params: Params) -> None:
    # DVC does not delete this output before it runs the stage: see dvc.yaml.
    EXPORT_METRICS_FILE.unlink(missing_ok=True)
    retain_freed_memory()
    dataset = PackedDataset.load(PACKED_DIRECTORY)
    network, record = load_trained_model(TRAINED_DIRECTORY, dataset)
    if not is_evaluated(record):
        raise PipelineError("The trained model has not been evaluated yet. Run `dvc repro`.")

    export_result = _export_model(network, record, dataset)
    measurements = _measure_model(export_result.model_bytes, dataset)
    _save_model_files(export_result)
    predictions = _collect_predictions(dataset, export_result, measurements)
    with write_atomically(PREDICTIONS_FILE) as predictions_file:
        save_predictions(predictions_file, predictions)
    _save_metrics(measurements)
    upload_stage_outputs(record, _build_run_tags(export_result))
    _log_summary(dataset, export_result, measurements)


def _export_model(network: Network, record: TrainingRecord, dataset: PackedDataset) -> ExportResult:
    temperature = Calibration.load(CALIBRATION_FILE).temperature
    metadata = ModelMetadata(
        classes=dataset.classes,
        input=dataset.input,
        source_run={"name": record.name, "training_id": record.id, **record.provenance},
        metrics=json.loads(EVALUATION_METRICS_FILE.read_bytes()),
        settings=record.settings,
    )
    reference_rows = select_reference_rows(dataset.splits["train"].labels)
    outputs = predict_split("train", TRAINED_DIRECTORY, dataset, network, "cpu", reference_rows)
    return export_network(network, temperature, outputs.features, dataset, metadata)


def _measure_model(model_bytes: bytes, dataset: PackedDataset) -> ModelMeasurements:
    model = OnnxModel(model_bytes)
    test_split = dataset.splits["test"]
    start_time = time.perf_counter()
    probabilities = model.predict_images(test_split.images).probabilities
    elapsed_seconds = time.perf_counter() - start_time
    metrics = ClassificationMetrics.from_scores(dataset.classes, test_split.labels, probabilities)
    return ModelMeasurements(
        test_predictions=probabilities.argmax(1),
        test_accuracy=metrics.accuracy,
        megabytes=len(model_bytes) / 1e6,
        images_per_second=len(test_split) / elapsed_seconds,
    )


def _save_model_files(export_result: ExportResult) -> None:
    with write_atomically(MODEL_FILE) as model_file, write_atomically(MODEL_FP32_FILE) as fp32_file:
        model_file.write_bytes(export_result.model_bytes)
        fp32_file.write_bytes(export_result.fp32_bytes)


def _collect_predictions(
    dataset: PackedDataset, export_result: ExportResult, measurements: ModelMeasurements
) -> PredictionsBySplit:
    val_rows = export_result.validation_rows
    return {
        "val": _index_split(dataset, "val", val_rows, export_result.validation_predictions),
        "test": _index_split(dataset, "test", slice(None), measurements.test_predictions),
    }


def _index_split(
    dataset: PackedDataset, split_name: str, rows: slice, predictions: Labels
) -> dict[str, Prediction]:
    """Return the `predictions` for `rows` of a split by image ID, without the leaked images."""
    labels = dataset.splits[split_name].labels
    ids = load_ids(PACKED_DIRECTORY)[split_name]
    names = load_paths(PACKED_DIRECTORY)[split_name]
    if not names:  # a published dataset has no paths
        names = [f"{split_name} image {index}" for index in range(len(labels))]
    leaked_paths = DataCheck.load(PACKED_DIRECTORY).find_leaked_paths(split_name)
    return index_predictions(
        ids[rows], names[rows], labels[rows], predictions, dataset.classes, leaked_paths
    )


def _save_metrics(measurements: ModelMeasurements) -> None:
    metrics = {
        "onnx_test_accuracy": measurements.test_accuracy,
        "model_megabytes": round(measurements.megabytes, 2),
        "images_per_second": round(measurements.images_per_second, 1),
    }
    with write_atomically(EXPORT_METRICS_FILE) as metrics_file:
        metrics_file.write_bytes(json.dumps(metrics).encode())


def _build_run_tags(export_result: ExportResult) -> dict[str, str]:
    # The stored tag "numbers" holds the number format: fp32 or int8.
    return {"numbers": export_result.number_format, "numbers_reason": export_result.format_reason}


def _log_summary(
    dataset: PackedDataset, export_result: ExportResult, measurements: ModelMeasurements
) -> None:
    parity_split = "validation" if len(dataset.splits["val"]) else "training"
    logger.info(
        f"On {parity_split} images, the fp32 model's probabilities are within "
        f"{export_result.parity_error:.0e} of PyTorch's."
    )
    logger.info(f"Exporting as {export_result.number_format}: {export_result.format_reason}.")
    logger.info(
        f"Exported {MODEL_FILE}: test accuracy {measurements.test_accuracy:.2%} in ONNX Runtime."
    )
    logger.info(
        f"The model is {measurements.megabytes:.1f} MB and classifies "
        f"{measurements.images_per_second:,.0f} images per second on this machine, "
        "excluding decoding."
    )
