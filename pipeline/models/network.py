"""The classifier that a recipe describes: input normalization, the layers and the head."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipeline.config.layer_specs import CustomModuleSpec, DenseSpec, LayerSpec, PoolSpec, WhitenSpec
from pipeline.config.recipe import Recipe
from pipeline.models.backbone import Backbone
from pipeline.models.layers import RegressionHead, build_layer
from pipeline.models.test_time_augmentation import create_views
from pipeline.models.whitening import initialize_whitening_filters
from pipeline.models.winograd import WinogradConv
from pipeline.utils.errors import PipelineError

MAX_FEATURE_COUNT = 2048  # longer feature vectors are average-pooled, except a backbone's
DUMMY_BATCH_SIZE = 2  # of the all-zero batches that are used to infer and check shapes
MAX_ERROR_LENGTH = 300  # characters quoted from an error in loading pretrained weights


class MultiViewOutputs(NamedTuple):
    logits: Tensor  # averaged over the test-time views
    single_view_logits: Tensor  # of the unaugmented image
    features: Tensor  # of the unaugmented image


class Network(nn.Module):
    """Maps pixels from 0 to 255, [batch, height, width, channels], to logits, [batch, classes]."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        recipe: Recipe,
        shape: Sequence[int],
        class_count: int,
        pretrained_weights_path: Path | None = None,
    ) -> None:
        """Build the layers for images of `shape`, which is [height, width, channels]."""
        super().__init__()
        height, width, channels = shape
        self.shape = tuple(shape)
        self.class_count = class_count
        self.views = recipe.views  # the number of test-time views
        self._pixel_normalization = recipe.pixels
        self._pretrained_weights_path = pretrained_weights_path
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("std", torch.ones(channels))
        self.layer_specs: list[LayerSpec] = []
        self.layers = nn.Sequential()

        is_regression = recipe.head == "number"
        output_count = 1 if is_regression else class_count
        dummy_batch = torch.zeros(DUMMY_BATCH_SIZE, channels, height, width)
        for spec in recipe.network:
            dummy_batch = self._append_layer(spec, recipe, dummy_batch, output_count)
        last_spec = self.layer_specs[-1] if self.layer_specs else None
        has_output_shape = dummy_batch.shape == (DUMMY_BATCH_SIZE, output_count)
        if not (isinstance(last_spec, DenseSpec | CustomModuleSpec) and has_output_shape):
            output_spec = DenseSpec(layer="dense", units=output_count)
            self._append_layer(output_spec, recipe, dummy_batch, output_count)
        self.head = RegressionHead(class_count) if is_regression else nn.Identity()
        for size in set(recipe.training.sizes):
            self._check_training_size(size)

    def _append_layer(
        self, spec: LayerSpec, recipe: Recipe, dummy_batch: Tensor, output_count: int
    ) -> Tensor:
        """Build a layer that takes `dummy_batch`, append it, and return its output."""
        input_shape = dummy_batch.shape[1:]
        try:
            module = build_layer(
                spec, input_shape, output_count, recipe.init, self._pretrained_weights_path
            )
            outputs = _run_dummy_batch(module, dummy_batch)
        except PipelineError:
            raise
        except Exception as error:  # a custom module may raise any exception
            raise PipelineError(self._format_layer_error(spec, input_shape, error)) from error
        previous_module = self.layers[-1] if self.layer_specs else None
        if (
            isinstance(previous_module, WinogradConv)
            and isinstance(spec, PoolSpec)
            and spec.is_non_overlapping
        ):
            previous_module.next_pool_size = spec.kernel
        self.layer_specs.append(spec)
        self.layers.append(module.train())
        return outputs

    def _format_layer_error(
        self, spec: LayerSpec, input_shape: Sequence[int], error: Exception
    ) -> str:
        layer_number = len(self.layer_specs) + 1
        if self._pretrained_weights_path and layer_number == 1:
            return (
                f"{self._pretrained_weights_path} cannot be loaded into the recipe's pretrained "
                f"layer: {str(error)[:MAX_ERROR_LENGTH]}"
            )
        return (
            f"Layer {layer_number} of the recipe ({spec.layer}), with an input of "
            f"{format_shape(input_shape)}: {error}"
        )

    def _check_training_size(self, size: int) -> None:
        """Raise PipelineError if a layer fails on images of `size` x `size` pixels."""
        channels = self.shape[2]
        activations = self.normalize_images(torch.zeros(DUMMY_BATCH_SIZE, size, size, channels))
        layers = zip(self.layer_specs, self.layers, strict=True)
        for layer_number, (spec, module) in enumerate(layers, 1):
            try:
                activations = module.eval()(activations)
            except Exception as error:  # a custom module may raise any exception
                if isinstance(spec, DenseSpec):
                    hint = "Put a global_max_pool before it."
                else:
                    hint = "Use a larger size."
                raise PipelineError(
                    f"The recipe's training.sizes contains {size}, at which layer {layer_number} "
                    f"({spec.layer}) cannot take its input of "
                    f"{format_shape(activations.shape[1:])}. {hint}"
                ) from error
            module.train()

    @property
    def backbone(self) -> Backbone | None:
        return self.layers[0] if isinstance(self.layers[0], Backbone) else None

    @cached_property
    def feature_count(self) -> int:
        dummy_images = self.mean.new_zeros(DUMMY_BATCH_SIZE, *self.shape)
        with torch.no_grad():
            _, features = self.eval().forward_with_features(dummy_images)
        return features.shape[1]

    def get_feature_classifier(self) -> nn.Module:
        """Return the layers after the backbone, sharing their weights. They accept any dtype."""
        return nn.Sequential(_ToFloat32(), *list(self.layers)[1:], self.head)

    def initialize_from_images(self, images: Tensor) -> None:
        """Set the normalization statistics, and the filters of a whitening first layer."""
        self._initialize_normalization(images)
        if isinstance(self.layer_specs[0], WhitenSpec):
            modules = self.layers[0].modules()
            (conv,) = (module for module in modules if isinstance(module, nn.Conv2d))
            initialize_whitening_filters(conv, self.normalize_images(images))

    def _initialize_normalization(self, images: Tensor) -> None:
        if self.backbone is not None:
            _copy_pretraining_statistic(self.backbone.mean, self.mean)
            _copy_pretraining_statistic(self.backbone.std, self.std)
            return
        if self._pixel_normalization == "unit":
            self.std.fill_(255)
            return
        std, mean = torch.std_mean(images.float(), dim=(0, 1, 2))
        self.mean.copy_(mean)
        if self._pixel_normalization == "standard":
            self.std.copy_(std.clamp(min=1))

    def normalize_images(self, images: Tensor) -> Tensor:
        """Return the first layer's input: [batch, channels, height, width], channels-last."""
        # Repeated to whole rows: broadcasting 3 values at a time took 25% of MobileNet's run time.
        mean = self.mean.repeat(int(images.shape[2]), 1)
        std = self.std.repeat(int(images.shape[2]), 1)
        return images.to(torch.float32, copy=True).sub_(mean).div_(std).permute(0, 3, 1, 2)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.layers(self.normalize_images(images)))
        return logits

    def forward_with_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and the features.

        The features are the backbone's output or, without a backbone, the last dense layer's input.
        """
        backbone = self.backbone
        captured_features: list[Tensor] = []

        def capture_features(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            captured_features.append(output if module is backbone else inputs[0])

        linear_layers = [module for module in self.modules() if isinstance(module, nn.Linear)]
        hooked_modules = [backbone] if backbone else linear_layers
        hooks = [module.register_forward_hook(capture_features) for module in hooked_modules]
        try:
            logits = self(images)
        finally:
            for hook in hooks:
                hook.remove()
        features = captured_features[-1] if captured_features else logits
        features = features.flatten(1)
        pool_size = 1 if backbone else math.ceil(int(features.shape[1]) / MAX_FEATURE_COUNT)
        if pool_size > 1:
            features = nn.functional.avg_pool1d(features[:, None], pool_size)[:, 0]
        return logits, features

    def forward_with_views(self, images: Tensor, view_count: int) -> MultiViewOutputs:
        """Run the network with test-time augmentation, on `view_count` views of each image."""
        logits, features = self.forward_with_features(create_views(images, view_count))
        if view_count == 1:
            return MultiViewOutputs(logits=logits, single_view_logits=logits, features=features)
        logits_by_view = logits.view(view_count, -1, int(logits.shape[1]))
        features_by_view = features.view(view_count, -1, int(features.shape[1]))
        return MultiViewOutputs(
            logits=logits_by_view.mean(0),
            single_view_logits=logits_by_view[0],
            features=features_by_view[0],
        )


class _ToFloat32(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return features.float()


def format_shape(shape: Sequence[int]) -> str:
    """Format a channels-first shape as height x width x channels, the order that recipes use."""
    return " x ".join(map(str, [*shape[1:], *shape[:1]]))


def _run_dummy_batch(module: nn.Module, dummy_batch: Tensor) -> Tensor:
    """Return the output of `module`, after checking that it is a tensor with a row per image."""
    with torch.no_grad():
        outputs = module.eval()(dummy_batch)
    if not isinstance(outputs, Tensor):
        raise TypeError(f"it returns a {type(outputs).__name__}, not a tensor")
    if outputs.ndim < 2 or len(outputs) != len(dummy_batch):
        raise ValueError(
            f"it returns the shape {list(outputs.shape)} for a batch of {len(dummy_batch)} images; "
            f"expected [{len(dummy_batch)}, features, ...]"
        )
    return outputs


def _copy_pretraining_statistic(statistic: Sequence[float], buffer: Tensor) -> None:
    """Copy a backbone's per-channel mean or std into `buffer`, rescaled from 0-1 to 0-255.

    If the channel counts differ, every channel gets the average.
    """
    values = 255 * torch.tensor(statistic)
    buffer.copy_(values if len(values) == len(buffer) else values.mean())
