"""The train stage: train the selected recipe on the packed dataset, in an MLflow run."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from pipeline.config.params import RECIPES_DIRECTORY, Params
from pipeline.config.recipe import load_recipe
from pipeline.formats.packed_dataset import PackedDataset
from pipeline.formats.training_record import TrainingRecord
from pipeline.models.network import Network
from pipeline.models.storage import compute_weights_fingerprint, save_trained_model
from pipeline.project.checkpoint_directory import open_checkpoint_directory
from pipeline.project.paths import PACKED_DIRECTORY, RECIPE_DIRECTORY, TRAINED_DIRECTORY
from pipeline.project.training_record_builder import create_training_record, get_recipe_overrides
from pipeline.tracking.outbox import synchronize_store
from pipeline.tracking.run import TrainingRun
from pipeline.tracking.store import open_store
from pipeline.training.checkpoints import CheckpointManager
from pipeline.training.device import DeviceConfig, select_device
from pipeline.training.launcher import get_node_rank, launch_process_group
from pipeline.training.lightning_module import MetricsCallback
from pipeline.training.plan import TrainingPlan, plan_training
from pipeline.training.trainer import TrainingResult, train_as_worker_rank, train_network
from pipeline.utils.files import write_directory_atomically
from pipeline.utils.progress import ProgressCallback, show_progress

logger = logging.getLogger(__name__)


def run_stage(params: Params) -> None:
    train = params.train
    device = select_device(
        train.device, train.precision, train.devices, train.machines, train.compile
    )
    # The store is opened first, so that a tracking error is reported before any slow work.
    store = synchronize_store(open_store()) if get_node_rank(device) == 0 else None
    dataset = PackedDataset.load(PACKED_DIRECTORY)
    recipe_file = next(RECIPE_DIRECTORY.glob("*.yaml"))
    recipe, start_from = _create_plan(params, dataset, recipe_file, device)
    device = device.resolve_for_recipe(recipe)
    run_worker = partial(
        train_as_worker_rank, PACKED_DIRECTORY, recipe, params.seed, device, start_from
    )
    if not store:
        with launch_process_group(device, run_worker):
            run_worker()
        logger.info("Training finished. Machine 0 has the weights and the MLflow run.")
        return

    record = create_training_record(params, dataset, recipe_file.stem, recipe, device, start_from)
    with open_checkpoint_directory(record) as checkpoint_directory:
        record = _resume_record(record, checkpoint_directory)
        record.save(checkpoint_directory)
        step_count = recipe.training.steps
        logger.info(f"Training {record.name} on {_describe_device(device)}: {step_count:,} steps.")
        with (
            TrainingRun(store, record).track_training(),
            show_progress("Training", step_count) as update_progress,
        ):
            validation_interval = recipe.training.validate_every if dataset.splits["val"] else None
            report_metrics = _create_metrics_callback(record, update_progress, validation_interval)
            with launch_process_group(device, run_worker):
                save_record = partial(record.save, checkpoint_directory)
                checkpoints = CheckpointManager(checkpoint_directory, before_save=save_record)
                result = train_network(
                    dataset, recipe, params.seed, device, report_metrics, start_from, checkpoints
                )
            _save_result(result, record)
    if result.stopped_by:
        logger.info(f"Training stopped early: {record.provenance['stopped_by']}.")
    logger.info(f"Trained in {record.train_seconds:.1f} s.")


def _create_plan(
    params: Params, dataset: PackedDataset, recipe_file: Path, device: DeviceConfig
) -> TrainingPlan:
    plan = plan_training(
        load_recipe(recipe_file, display_path=RECIPES_DIRECTORY / recipe_file.name),
        len(dataset.splits["train"]),
        device.accelerator,
        get_recipe_overrides(params),
        params.train.backbone,
        Path(params.train.start_from) if params.train.start_from else None,
    )
    has_custom_module = any(layer.layer == "module" for layer in plan.recipe.network)
    if params.train.backbone or has_custom_module:
        from pipeline.export.trial_export import check_exportable  # onnxruntime is slow to import

        check_exportable(Network(plan.recipe, dataset.input.shape, len(dataset.classes)))
    return plan


def _resume_record(record: TrainingRecord, checkpoint_directory: Path) -> TrainingRecord:
    """Return the record of an interrupted attempt at this training, or else `record`."""
    if not TrainingRecord.exists_in(checkpoint_directory):
        return record
    logger.info("Resuming an interrupted training from its last checkpoint.")
    previous = TrainingRecord.load(checkpoint_directory)
    # The run takes the name of the DVC experiment that completes it.
    name = record.name if "dvc_experiment" in record.provenance else previous.name
    return replace(previous, name=name, provenance=record.provenance)


def _describe_device(device: DeviceConfig) -> str:
    if device.process_count > 1:
        return f"{device.accelerator}, in {device.process_count} processes"
    return device.accelerator


def _create_metrics_callback(
    record: TrainingRecord, update_progress: ProgressCallback, validation_interval: int | None
) -> MetricsCallback:
    def report_metrics(step: int, metrics: dict[str, float]) -> None:
        record.append_metrics(step, metrics)
        # At a validation step, wait for the validation metrics so that one line shows both.
        is_validation_step = validation_interval and step % validation_interval == 0
        if "val_loss" in metrics or not is_validation_step:
            update_progress(step, _format_latest_metrics(record))

    return report_metrics


def _format_latest_metrics(record: TrainingRecord) -> str:
    templates = {"train_loss": "loss {:.3f}", "epoch_val_accuracy": "validation {:.2%}"}
    texts = []
    for name, template in templates.items():
        if name in record.curves:
            _, value = record.curves[name][-1]
            texts.append(template.format(value))
    return ", ".join(texts)


def _save_result(result: TrainingResult, record: TrainingRecord) -> None:
    record.train_seconds = round(result.seconds, 3)
    record.provenance["weights_fingerprint"] = compute_weights_fingerprint(result.network)
    if result.stopped_by:
        record.provenance["stopped_by"] = f"{result.stopped_by}, at step {result.steps}"
    with write_directory_atomically(TRAINED_DIRECTORY) as directory:
        save_trained_model(directory, result.network, record, result.features)
