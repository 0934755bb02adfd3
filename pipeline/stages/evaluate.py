"""The evaluate stage: writes the trained network's metrics, calibration, plots and report."""

import json
import logging
from pathlib import Path

import torch

from pipeline.config.params import Params
from pipeline.evaluation.data_report import DataReport
from pipeline.evaluation.dvc_plots import save_dvc_plot_data
from pipeline.evaluation.evaluator import Evaluation, SplitEvaluation
from pipeline.evaluation.feature_maps import save_network_visualizations
from pipeline.evaluation.label_errors import score_label_errors
from pipeline.evaluation.plots import save_plots
from pipeline.evaluation.report import render_report
from pipeline.formats.calibration import Calibration
from pipeline.formats.data_check import DataCheck
from pipeline.formats.packed_dataset import PackedDataset, load_paths
from pipeline.formats.training_record import TrainingRecord
from pipeline.models.network import Network
from pipeline.models.storage import load_trained_model, predict_split
from pipeline.models.summary import build_summary_rows, format_summary, summarize_layers
from pipeline.project.paths import (
    CALIBRATION_FILE,
    EVALUATION_DIRECTORY,
    EVALUATION_METRICS_FILE,
    PACKED_DIRECTORY,
    REPORT_FILE,
    TRAINED_DIRECTORY,
)
from pipeline.project.result_upload import upload_stage_outputs
from pipeline.training.device import select_device
from pipeline.utils.cpu import retain_freed_memory
from pipeline.utils.files import write_atomically, write_directory_atomically

logger = logging.getLogger(__name__)


def run_stage(params: Params) -> None:
    retain_freed_memory()
    dataset = PackedDataset.load(PACKED_DIRECTORY)
    network, record = load_trained_model(TRAINED_DIRECTORY, dataset)
    device = select_device(params.train.device).accelerator

    data_report = _build_data_report(dataset, network, device)
    evaluation = _evaluate_held_out_splits(dataset, network, device, data_report)
    _save_outputs(network, record, evaluation, data_report)
    upload_stage_outputs(record)
    _log_summary(evaluation, data_report)


def _build_data_report(dataset: PackedDataset, network: Network, device: str) -> DataReport:
    paths = load_paths(PACKED_DIRECTORY)
    label_error_scores = None
    if paths["train"]:  # only a directory source has paths
        features = predict_split("train", TRAINED_DIRECTORY, dataset, network, device).features
        labels = dataset.splits["train"].labels
        label_error_scores = score_label_errors(features, labels, len(dataset.classes))
    return DataReport(dataset, paths, DataCheck.load(PACKED_DIRECTORY), label_error_scores)


def _evaluate_held_out_splits(
    dataset: PackedDataset, network: Network, device: str, data_report: DataReport
) -> Evaluation:
    labels = {}
    logits = {}
    single_view_logits = {}
    for name, split in dataset.splits.items():
        if name == "train" or not len(split):
            continue
        outputs = predict_split(name, TRAINED_DIRECTORY, dataset, network, device)
        labels[name] = split.labels
        logits[name] = outputs.logits
        if network.views > 1:
            single_view_logits[name] = outputs.single_view_logits
    leak_masks = data_report.compute_leak_masks()
    return Evaluation.from_logits(dataset.classes, labels, logits, leak_masks, single_view_logits)


def _save_outputs(
    network: Network, record: TrainingRecord, evaluation: Evaluation, data_report: DataReport
) -> None:
    example_image = data_report.dataset.splits["train"].images[0]
    layers = summarize_layers(network, torch.tensor(example_image))
    layer_table = format_summary(build_summary_rows(layers))
    with (
        write_directory_atomically(EVALUATION_DIRECTORY) as directory,
        write_atomically(REPORT_FILE) as report_file,
    ):
        Calibration(record.id, evaluation.temperature).save(directory / CALIBRATION_FILE.name)
        _save_metrics(directory / EVALUATION_METRICS_FILE.name, record, evaluation)
        data_report.save_csv_files(directory)
        save_dvc_plot_data(directory, evaluation.splits["test"].metrics, record.curves)
        save_plots(directory, evaluation, record.curves)
        save_network_visualizations(directory, network, example_image, layers)
        (directory / "layers.txt").write_bytes(layer_table.encode())
        report_file.write_bytes(render_report(record, evaluation, data_report, layers, directory))


def _save_metrics(path: Path, record: TrainingRecord, evaluation: Evaluation) -> None:
    metrics = {"train_seconds": record.train_seconds} | evaluation.collect_metrics()
    path.write_bytes(json.dumps(metrics).encode())


def _log_summary(evaluation: Evaluation, data_report: DataReport) -> None:
    test_split = evaluation.splits["test"]
    _log_test_accuracy(test_split)

    if "val" in evaluation.splits:
        val_accuracy = evaluation.splits["val"].metrics.accuracy
        logger.info(f"Validation accuracy {val_accuracy:.2%}. Use this metric to compare runs.")
    else:
        logger.info(
            "There is no validation split, so val_accuracy is not computed and the confidences "
            "are not calibrated."
        )

    if test_split.single_view_accuracy is not None:
        single_view_accuracies = ", ".join(
            f"{name} {split.single_view_accuracy:.2%}" for name, split in evaluation.splits.items()
        )
        logger.info(
            "These results use the recipe's test-time augmentation. "
            f"Accuracy from a single view: {single_view_accuracies}."
        )

    label_error_count = len(data_report.likely_label_errors)
    if label_error_count:
        logger.info(
            f"Likely label errors in the training split: {label_error_count:,}. "
            "The report shows them."
        )


def _log_test_accuracy(test_split: SplitEvaluation) -> None:
    metrics = test_split.metrics
    interval = metrics.accuracy_interval
    logger.info(
        f"Test accuracy {metrics.accuracy:.2%} (95% confidence interval {interval.low:.2%} to "
        f"{interval.high:.2%}). See {REPORT_FILE}."
    )

    without_leaks = test_split.metrics_without_leaks
    if without_leaks is None:
        return
    if without_leaks.image_count:
        consequence = f"Without them, the test accuracy is {without_leaks.accuracy:.2%}."
    else:
        consequence = "That is every test image, so the test accuracy is not a valid estimate."
    leaked_count = metrics.image_count - without_leaks.image_count
    logger.info(f"Test images with a duplicate in another split: {leaked_count:,}. {consequence}")
