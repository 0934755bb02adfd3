"""The training step (forward pass, backward pass and optimizer update) as a CUDA graph."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from pipeline.config.recipe import Recipe
from pipeline.training import cuda_graphs
from pipeline.training.device import DeviceConfig
from pipeline.training.graphed_batches import Batch
from pipeline.training.step_state import TensorSnapshot, get_host_state

logger = logging.getLogger(__name__)

# Relative to the eager result. Nondeterministic kernels differ between two runs of one step.
LOSS_TOLERANCE = 0.01
UPDATE_TOLERANCE = 0.1


class CaptureError(Exception):
    """Replaying the step would not be equivalent to running it."""


def should_capture(recipe: Recipe, device: DeviceConfig) -> bool:
    """Return whether to use CUDA graphs. If they are requested but unsupported, log why."""
    is_requested = (
        device.accelerator == "cuda" if device.cuda_graphs is None else device.cuda_graphs
    )
    if not is_requested:
        return False
    if device.process_count > 1:
        reason = f"gradients are synchronized across {device.process_count} processes"
    elif recipe.training.optimiser == "adaptive":
        reason = "the adaptive optimizer reads the loss on the host in every step"
    elif device.precision == "16-mixed":
        reason = "precision 16-mixed checks for gradient overflow on the host in every step"
    else:
        return True
    _log_fallback(reason)
    return False


class GraphedStep:
    """Runs training steps on static buffers, with the learning rate schedule on the device.

    For each batch shape, the first step runs eagerly, which initializes cuDNN and the optimizer
    state. The second is captured and checked against an eager step. Later steps are replays.
    """

    def __init__(
        self,
        network: nn.Module,
        compute_loss: Callable[[Batch], Tensor],
        schedule: LambdaLR,
        step_count: int,
        autocast_dtype: torch.dtype | None,
    ) -> None:
        self.fallback_reason: str | None = None
        self.replay_count = 0
        self._network = network
        self._compute_loss = compute_loss
        self._optimizer = schedule.optimizer
        self._autocast_dtype = autocast_dtype
        self._device = next(network.parameters()).device
        compute_lr_factor = schedule.lr_lambdas[0]  # the same for every parameter group
        factors = torch.tensor([compute_lr_factor(step) for step in range(step_count)])
        # [steps, parameter groups]
        self._learning_rates = (factors[:, None] * torch.tensor(schedule.base_lrs)).to(self._device)
        self._step_index = torch.tensor([schedule.last_epoch], device=self._device)
        self._loss = torch.zeros((), device=self._device)
        self.discard_graph()

    def discard_graph(self) -> None:
        """Make the next steps warm up and capture again, after a change to the computation."""
        self._replay: cuda_graphs.Replay | None = None
        self._batch = Batch(torch.empty(0), torch.empty(0))

    def train_on_batch(self, batch: Batch) -> Tensor:
        """Update the weights, and return the loss."""
        images = self._batch.images
        is_new_shape = batch.images.shape != images.shape or batch.images.dtype != images.dtype
        if is_new_shape:
            self.discard_graph()
            self._batch = Batch(batch.images.clone(), batch.labels.clone())
        else:
            self._batch.images.copy_(batch.images)
            self._batch.labels.copy_(batch.labels)
        if self._replay:
            self._replay()
            self.replay_count += 1
        else:
            with cuda_graphs.use_capture_stream(self._device):
                if self.fallback_reason:
                    self._run_eagerly()
                elif is_new_shape:
                    self._warm_up()
                else:
                    self._capture_or_fall_back()
        return self._loss.clone()

    def _run_eagerly(self) -> None:
        device_type = self._device.type
        is_mixed = self._autocast_dtype is not None
        self._optimizer.zero_grad()
        # Cached casts of the weights would outlive the update, so the cache is disabled.
        with torch.autocast(device_type, self._autocast_dtype, is_mixed, cache_enabled=False):
            loss = self._compute_loss(self._batch)
        with torch.autocast(device_type, enabled=False):  # Lightning enables it around the step
            loss.backward()
            with self._use_device_learning_rates():
                self._optimizer.step()
        self._loss.copy_(loss.detach())
        self._step_index += 1

    @contextmanager
    def _use_device_learning_rates(self) -> Iterator[None]:
        """Outside the block the groups hold floats, as the scheduler and checkpoints expect."""
        groups = self._optimizer.param_groups
        original_groups = [dict(group) for group in groups]
        (learning_rates,) = self._learning_rates.index_select(0, self._step_index)
        is_capturing = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        for group, learning_rate in zip(groups, learning_rates, strict=True):
            group["lr"] = learning_rate
            if "capturable" in group:
                group["capturable"] = is_capturing
        try:
            yield
        finally:
            for group, original_group in zip(groups, original_groups, strict=True):
                group.update(original_group)

    def _warm_up(self) -> None:
        state_before = get_host_state(self._network, self._device)
        self._run_eagerly()
        state_after = get_host_state(self._network, self._device)
        # New attributes are lazy initialization. The check at capture catches those that change.
        if reason := _describe_host_change(state_before, state_after):
            self._fall_back(reason)

    def _capture_or_fall_back(self) -> None:
        snapshot = TensorSnapshot(self._get_state_tensors(), self._device)
        try:
            self._replay = self._capture_and_check(snapshot)
        except Exception as error:  # a custom module may raise any type
            is_check = isinstance(error, CaptureError)
            self._fall_back(str(error) if is_check else cuda_graphs.describe_error(error))
            snapshot.restore_values()
            self._run_eagerly()

    def _capture_and_check(self, snapshot: TensorSnapshot) -> cuda_graphs.Replay:
        initial_weights = self._flatten_weights()
        host_state = get_host_state(self._network, self._device)
        # An error here is recoverable, whereas synchronizing during capture invalidates the stream.
        with cuda_graphs.forbid_synchronization(self._device):
            self._run_eagerly()
        if reason := _describe_host_change(host_state, get_host_state(self._network, self._device)):
            raise CaptureError(reason)
        expected_weights = self._flatten_weights()
        expected_loss = self._loss.clone()
        snapshot.restore_values()
        replay = cuda_graphs.capture_graph(self._run_eagerly, self._device)
        replay()
        update_norm = float((expected_weights - initial_weights).norm())
        difference_norm = float((self._flatten_weights() - expected_weights).norm())
        if not torch.allclose(self._loss, expected_loss, rtol=LOSS_TOLERANCE, equal_nan=True):
            raise CaptureError(
                f"the replayed loss is {float(self._loss):.6g}, "
                f"and the eager loss is {float(expected_loss):.6g}"
            )
        if not difference_norm <= UPDATE_TOLERANCE * update_norm:
            raise CaptureError(
                f"the replayed weight update differs from the eager update by a norm of "
                f"{difference_norm:.3g}, and the eager update's norm is {update_norm:.3g}"
            )
        return replay

    def _get_trained_weights(self) -> list[Tensor]:
        return [weight for weight in self._network.parameters() if weight.requires_grad]

    def _flatten_weights(self) -> Tensor:
        return torch.cat([weight.detach().flatten() for weight in self._get_trained_weights()])

    def _get_state_tensors(self) -> list[Tensor]:
        tensors = [*self._get_trained_weights(), *self._network.buffers(), self._step_index]
        for state in self._optimizer.state.values():
            tensors += [value for value in state.values() if isinstance(value, Tensor)]
        return tensors

    def _fall_back(self, reason: str) -> None:
        self.fallback_reason = reason
        _log_fallback(reason)


def _describe_host_change(before: dict[str, object], after: dict[str, object]) -> str | None:
    changed = next((name for name in before if before[name] != after.get(name)), None)
    return changed and f"each step changes {changed}, which a replay would not do"


def _log_fallback(reason: str) -> None:
    logger.info(f"Training without a CUDA graph: {reason}.")
