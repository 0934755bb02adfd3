"""Train a network: a packed dataset and a recipe in, weights out."""

import logging
import signal
import tempfile
import time
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment  # type: ignore[attr-defined]
from pytorch_lightning.strategies import DDPStrategy

from pipeline.config.layer_specs import CustomModuleSpec, PretrainedSpec
from pipeline.config.recipe import Recipe
from pipeline.formats.packed_dataset import Labels, PackedDataset, Split, sample_evenly
from pipeline.images.spec import Pixels
from pipeline.models.inference import Features, run_inference
from pipeline.models.network import Network
from pipeline.training import collectives
from pipeline.training.checkpoints import AtomicCheckpointIO, CheckpointManager
from pipeline.training.data_module import TrainingDataModule
from pipeline.training.device import DeviceConfig, allow_tf32
from pipeline.training.graphed_step import should_capture
from pipeline.training.lightning_module import ClassifierModule, MetricsCallback
from pipeline.training.plan import is_exported_model
from pipeline.utils.cpu import retain_freed_memory
from pipeline.utils.errors import PipelineError

# Limits of the sample from which normalization and whitening are computed.
MAX_SAMPLE_IMAGES = 2000
MAX_SAMPLE_VALUES = 1 << 23
MAX_BALANCED_RATIO = 1.5  # the largest class's size over the smallest's


@dataclass(frozen=True)
class TrainingResult:
    network: Network  # on the CPU
    seconds: float  # includes initialization, feature extraction and validation
    steps: int
    stopped_by: str  # the reason for an early stop, or empty
    features: dict[str, Features]  # by split; empty unless the backbone is frozen
    replayed_steps: int  # the steps that ran as a CUDA graph replay


def train_network(
    dataset: PackedDataset,
    recipe: Recipe,
    seed: int,
    device: DeviceConfig,
    report_metrics: MetricsCallback,
    start_from: Path | None = None,
    checkpoints: CheckpointManager | None = None,
) -> TrainingResult:
    """Train with a recipe that has been resolved for `dataset`.

    `start_from` is an exported model, or the weights file of the recipe's backbone.
    """
    start_time = time.perf_counter()
    _check_recipe_supports_dataset(recipe, dataset)
    device = device.resolve_for_recipe(recipe)
    _check_ranks_agree(dataset, recipe, seed, device)
    _silence_lightning()
    retain_freed_memory()
    torch.manual_seed(seed)
    # With several processes, Lightning has not yet assigned a GPU to each.
    is_single_gpu = device.accelerator == "cuda" and device.process_count == 1
    network = create_initial_network(
        dataset, recipe, start_from, "cuda" if is_single_gpu else "cpu"
    )
    if collectives.get_rank() > 0:  # each rank needs different dropout masks
        torch.manual_seed(seed + (collectives.get_rank() << 16))

    features = {}
    trainable_network: torch.nn.Module = network
    if recipe.is_frozen:
        splits = dict(dataset.splits)
        for name in ("train", "val"):
            split = splits[name]
            if len(split):
                features[name] = _extract_features(network, split.images, name, device, checkpoints)
                splits[name] = Split(features[name], split.labels)
        dataset = replace(dataset, splits=splits)
        trainable_network = network.get_feature_classifier()

    trainer = _create_trainer(recipe, device, len(dataset.splits["val"]) > 0, checkpoints)
    use_graphs = should_capture(recipe, device)
    data_module = TrainingDataModule(dataset, recipe.training, seed, use_graphs)
    module = ClassifierModule(
        trainable_network.train(),
        recipe,
        device,
        data_module.steps_per_epoch,
        report_metrics,
        compute_class_weights(dataset.splits["train"].labels, len(dataset.classes)),
        checkpoints,
        use_graphs,
    )
    resume_path = checkpoints.get_resume_path() if checkpoints else None
    with allow_tf32(device):
        trainer.fit(module, datamodule=data_module, ckpt_path=resume_path, weights_only=True)
    replayed_steps = module.graphed_step.replay_count if module.graphed_step else 0
    module.graphed_step = None  # releases the graph now, not in a later garbage collection
    network.cpu().eval()
    seconds = time.perf_counter() - start_time
    if checkpoints:
        seconds += checkpoints.restored_seconds
    return TrainingResult(
        network, seconds, trainer.global_step, module.stop_reason, features, replayed_steps
    )


def train_as_worker_rank(
    packed_directory: Path, recipe: Recipe, seed: int, device: DeviceConfig, start_from: Path | None
) -> None:
    """Take part in a distributed training whose metrics and checkpoints rank 0 keeps."""
    dataset = PackedDataset.load(packed_directory)
    with tempfile.TemporaryDirectory() as temp_directory:
        checkpoints = CheckpointManager(Path(temp_directory))
        train_network(dataset, recipe, seed, device, lambda *_: None, start_from, checkpoints)


def create_initial_network(
    dataset: PackedDataset, recipe: Recipe, start_from: Path | None = None, device: str = "cpu"
) -> Network:
    if start_from and is_exported_model(start_from):
        from pipeline.models.warm_start import load_exported_weights  # onnx is slow to import

        network = Network(recipe, dataset.input.shape, len(dataset.classes))
        load_exported_weights(network, dataset.classes, start_from)
        return network
    if start_from and not recipe.backbone:
        raise PipelineError(
            "params.yaml: train.start_from: this recipe has no pretrained layer, so the file must "
            f"be an .onnx model that this pipeline exported, got {start_from}"
        )
    network = Network(recipe, dataset.input.shape, len(dataset.classes), start_from)
    sample = sample_evenly(dataset.splits["train"].images, MAX_SAMPLE_IMAGES, MAX_SAMPLE_VALUES)
    network.to(device).initialize_from_images(torch.tensor(sample, device=device))
    return network


def compute_class_weights(labels: Labels, class_count: int) -> torch.Tensor | None:
    """Return loss weights that make all classes count equally, or None if they nearly do."""
    counts = torch.bincount(torch.tensor(labels), minlength=class_count)
    if counts.max() <= MAX_BALANCED_RATIO * counts[counts > 0].min():
        return None
    return len(labels) / class_count / counts.clamp(min=1)


def _check_recipe_supports_dataset(recipe: Recipe, dataset: PackedDataset) -> None:
    config = recipe.training
    if config.patience and not len(dataset.splits["val"]):
        raise PipelineError(
            "The recipe's training.patience needs validation data. Set data.val_fraction above 0."
        )
    if config.optimiser == "adaptive" and config.batch_size != len(dataset.splits["train"]):
        raise PipelineError(
            "The adaptive optimizer compares the loss between steps, so batch_size must be all, "
            f"got {config.batch_size}."
        )


def _check_ranks_agree(
    dataset: PackedDataset, recipe: Recipe, seed: int, device: DeviceConfig
) -> None:
    local = {"data": dataset.fingerprint, "recipe": recipe, "seed": seed, "train settings": device}
    for remote in collectives.gather_from_all_ranks(local):
        mismatches = [name for name in local if local[name] != remote[name]]
        if mismatches:
            raise PipelineError(
                f"The machines differ in their {' and '.join(mismatches)}. Use the same commit and "
                "params.yaml on every machine, and run `dvc repro preprocess` on each."
            )


def _extract_features(
    network: Network,
    images: Pixels,
    split_name: str,
    device: DeviceConfig,
    checkpoints: CheckpointManager | None,
) -> Features:
    def extract_rows(rows: slice) -> Features:
        start, stop, _ = rows.indices(len(images))
        title = f"Features of {split_name} images {start + 1:,} to {stop:,} of {len(images):,}"
        return run_inference(network, images[rows], device.accelerator, title).features

    if checkpoints:
        return checkpoints.load_or_compute_features(split_name, len(images), extract_rows)
    return extract_rows(slice(None))


def _create_trainer(
    recipe: Recipe,
    device: DeviceConfig,
    has_validation: bool,
    checkpoints: CheckpointManager | None,
) -> pl.Trainer:
    callbacks: list[pl.Callback] = [checkpoints] if checkpoints else []
    strategy: DDPStrategy | str = "auto"
    if device.process_count > 1:
        callbacks.append(_create_sigterm_callback())
        may_have_unused_parameters = any(
            isinstance(layer, CustomModuleSpec | PretrainedSpec) for layer in recipe.network
        )
        strategy = DDPStrategy(
            broadcast_buffers=False, find_unused_parameters=may_have_unused_parameters
        )
    return pl.Trainer(
        accelerator=device.accelerator,
        devices=device.device_count,
        num_nodes=device.machine_count,
        strategy=strategy,
        use_distributed_sampler=False,  # it would pad the shards with repeated images
        precision=device.precision,
        max_steps=recipe.training.steps or -1,
        max_epochs=1,  # TrainingDataModule presents all steps as one epoch
        val_check_interval=recipe.training.validate_every,
        check_val_every_n_epoch=None,
        limit_val_batches=None if has_validation else 0,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=callbacks,
        # Without LightningEnvironment, a SLURM or MPI shell is mistaken for a cluster job.
        plugins=[LightningEnvironment(), AtomicCheckpointIO()],
    )


def _create_sigterm_callback() -> pl.Callback:
    """Keep the current SIGTERM handler. Lightning's hangs in a broadcast that no rank receives."""
    handler = signal.getsignal(signal.SIGTERM)
    return pl.callbacks.LambdaCallback(
        on_train_start=lambda *_: signal.signal(signal.SIGTERM, handler)
    )


def _silence_lightning() -> None:
    """Hide Lightning's tips and warnings, which concern Trainer arguments that users do not set."""
    for package in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(package).setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module=package)
