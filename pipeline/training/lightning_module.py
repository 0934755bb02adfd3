"""The Lightning module that trains every recipe."""

import math
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, nll_loss

from pipeline.config.recipe import Recipe
from pipeline.training import collectives
from pipeline.training.adaptive_descent import AdaptiveDescent
from pipeline.training.checkpoints import CheckpointManager
from pipeline.training.compilation import AutoCompiler
from pipeline.training.device import DeviceConfig
from pipeline.training.early_stopping import EarlyStopping
from pipeline.training.graphed_batches import Batch
from pipeline.training.graphed_step import GraphedStep
from pipeline.training.optimizers import build_optimizer, build_schedule
from pipeline.utils.errors import PipelineError

MetricsCallback = Callable[[int, dict[str, float]], None]  # called with a step and its metrics

LOSS_CURVE_POINTS = 50
MAX_REPORT_INTERVAL_STEPS = 200
MAX_LOSS = 1e6  # with 1,000 classes, guessing has a cross-entropy of 7 or a squared error of 3e5


class ClassifierModule(pl.LightningModule):
    """Reports metrics through a callback, because `self.log` costs 0.5 ms per step."""

    class_weights: Tensor | None

    def __init__(
        self,
        network: nn.Module,
        recipe: Recipe,
        device: DeviceConfig,
        steps_per_epoch: int,
        report_metrics: MetricsCallback,
        class_weights: Tensor | None,
        checkpoints: CheckpointManager | None,
        use_graphs: bool,
    ) -> None:
        super().__init__()
        self.network = network
        self.head = recipe.head
        self.config = recipe.training
        self.steps_per_epoch = steps_per_epoch
        self.report_metrics = report_metrics
        self.register_buffer("class_weights", class_weights)
        self.checkpoints = checkpoints
        self.use_graphs = use_graphs
        self.graphed_step: GraphedStep | None = None
        self.compiler = AutoCompiler(network, device)
        self.step_count = self.config.steps or 0
        self.report_interval = min(
            math.ceil(self.step_count / LOSS_CURVE_POINTS), MAX_REPORT_INTERVAL_STEPS
        )
        self.early_stopping = EarlyStopping(self.config.patience) if self.config.patience else None
        self.unreported_losses: list[Tensor] = []
        self.epoch_losses: list[Tensor] = []
        self.validation_outputs: list[Tensor] = []  # each [2, batch]: the loss, and 1 if correct
        self.stop_reason = ""
        self.resumed_step = 0

    def configure_optimizers(self) -> OptimizerLRScheduler:
        self.optimizer = build_optimizer(self.network, self.config)
        if isinstance(self.optimizer, AdaptiveDescent):
            return self.optimizer
        self.schedule = build_schedule(
            self.optimizer, self.config, self.step_count, self.steps_per_epoch
        )
        return {
            "optimizer": self.optimizer,
            "lr_scheduler": {"scheduler": self.schedule, "interval": "step"},
        }

    def on_train_start(self) -> None:
        for losses in (self.unreported_losses, self.epoch_losses):  # checkpoints load on the CPU
            losses[:] = [loss.to(self.device) for loss in losses]
        if self.use_graphs:
            autocast_dtype = torch.bfloat16 if self.trainer.precision == "bf16-mixed" else None
            self.graphed_step = GraphedStep(
                self.network,
                self._compute_training_loss,
                self.schedule,
                self.step_count,
                autocast_dtype,
            )

    def training_step(self, batch: Batch) -> Tensor | None:
        was_compiled = self.compiler.count_step(remaining_steps=self.step_count - self.global_step)
        if self.graphed_step:
            if was_compiled:
                self.graphed_step.discard_graph()
            self.unreported_losses.append(self.graphed_step.train_on_batch(batch))
            return None  # the step included the backward pass, so Lightning must skip it
        loss = self._compute_training_loss(batch)
        self.unreported_losses.append(loss.detach())
        return loss

    def optimizer_step(
        self,
        epoch: int,
        batch_idx: int,
        optimizer: Any,
        optimizer_closure: Callable[[], Any] | None = None,
    ) -> None:
        if self.graphed_step and optimizer_closure:
            optimizer_closure()  # calls training_step, which includes the update
        else:
            super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)

    def on_train_batch_end(self, *_: object) -> None:
        if isinstance(self.optimizer, AdaptiveDescent):  # the curve omits rejected updates
            self.unreported_losses[-1] = torch.tensor(self.optimizer.accepted_loss)
        if self.config.loss_goal:
            self._check_loss_goal(self.config.loss_goal)
        # Reading a loss synchronizes with the GPU, so losses are read in groups.
        is_last_step = self.global_step == self.step_count
        if len(self.unreported_losses) == self.report_interval or is_last_step:
            self._report_training_loss()
        # A resumed training would skip a pending validation, so that step saves after validating.
        is_validation_step = self.global_step % (self.config.validate_every or 1) == 0
        if not (is_validation_step and self.trainer.enable_validation):
            self._save_checkpoint_if_due()

    def on_train_end(self) -> None:
        if self.unreported_losses:
            self._report_training_loss()
        if isinstance(self.optimizer, AdaptiveDescent):
            self.optimizer.restore_accepted_weights()
        if self.early_stopping:
            self.early_stopping.restore_best_weights(self.network)
        # The loss checks do not cover the last update.
        if not all(tensor.isfinite().all() for tensor in self.network.state_dict().values()):
            raise self._create_divergence_error("the weights are not finite")

    def on_validation_start(self) -> None:
        collectives.broadcast_buffers(self.network)

    def validation_step(self, batch: Batch) -> None:
        if len(batch.labels):  # a rank's shard of the last batch can be empty
            logits = self.network(batch.images).float()
            losses = self._compute_losses(logits, batch.labels)
            is_correct = logits.argmax(1) == batch.labels
            self.validation_outputs.append(torch.stack([losses, is_correct]))

    def on_validation_epoch_end(self) -> None:
        local_outputs = [output.cpu() for output in self.validation_outputs]
        self.validation_outputs.clear()
        shards = collectives.gather_from_all_ranks(local_outputs)
        losses, is_correct = torch.cat([output for shard in shards for output in shard], 1).double()
        if self.global_step == self.resumed_step:  # Lightning repeats the checkpoint's validation
            return
        loss = float(losses.mean())
        self._check_divergence(loss)
        accuracy = float(is_correct.sum()) / len(is_correct)
        self.report_metrics(self.global_step, {"val_loss": loss, "epoch_val_accuracy": accuracy})
        if self.early_stopping:
            self.early_stopping.record_validation(loss, self.network)
            if self.early_stopping.should_stop:
                self._request_stop("plateau")

    def on_validation_end(self) -> None:
        self._save_checkpoint_if_due()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        losses = {
            "unreported": [loss.cpu() for loss in self.unreported_losses],
            "epoch": [loss.cpu() for loss in self.epoch_losses],
        }
        checkpoint["losses"] = collectives.gather_from_all_ranks(losses)
        if self.early_stopping:
            checkpoint["early_stopping"] = vars(self.early_stopping)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        losses = checkpoint["losses"][collectives.get_rank()]
        self.unreported_losses = losses["unreported"]
        self.epoch_losses = losses["epoch"]
        self.resumed_step = checkpoint["global_step"]
        if self.early_stopping:
            self.early_stopping = EarlyStopping(**checkpoint["early_stopping"])

    def _compute_losses(self, logits: Tensor, labels: Tensor, smoothing: float = 0) -> Tensor:
        if self.head == "number":  # the label's logit is the negated squared error
            return nll_loss(logits, labels, reduction="none")
        return cross_entropy(logits, labels, label_smoothing=smoothing, reduction="none")

    def _compute_training_loss(self, batch: Batch) -> Tensor:
        logits = self.compiler.forward(batch.images)
        losses = self._compute_losses(logits, batch.labels, self.config.label_smoothing)
        # cross_entropy's `weight` argument would smooth the labels toward the rare classes.
        if self.class_weights is not None:
            losses = losses * self.class_weights[batch.labels]
        # DDP averages over the ranks, whose shards can differ in size by one image.
        return losses.sum() / (int(self.config.batch_size) / collectives.get_world_size())

    def _check_loss_goal(self, loss_goal: float) -> None:
        self.epoch_losses.append(self.unreported_losses[-1])
        if len(self.epoch_losses) == self.steps_per_epoch:
            if _average_over_ranks(self.epoch_losses) <= loss_goal:
                self._request_stop("loss goal")
            self.epoch_losses.clear()

    def _request_stop(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason
        self.trainer.should_stop = True

    def _save_checkpoint_if_due(self) -> None:
        if self.checkpoints and self.global_step < self.step_count:
            self.checkpoints.save_if_due(self.trainer)

    def _report_training_loss(self) -> None:
        loss = _average_over_ranks(self.unreported_losses)
        self._check_divergence(loss)
        self.unreported_losses.clear()
        self.report_metrics(self.global_step, {"train_loss": loss})

    def _check_divergence(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise self._create_divergence_error(f"the loss is not finite ({loss})")
        if loss > MAX_LOSS:
            raise self._create_divergence_error(f"the loss has grown to {loss:.3g}")

    def _create_divergence_error(self, symptom: str) -> PipelineError:
        return PipelineError(
            f"Training diverged: at step {self.global_step}, {symptom}. Lower train.lr "
            f"(now {self.config.lr:g}) in params.yaml, or set it to null to use the recipe's value."
        )


def _average_over_ranks(losses: list[Tensor]) -> float:
    local_mean = float(torch.stack(losses).mean())
    return sum(collectives.gather_from_all_ranks(local_mean)) / collectives.get_world_size()
