"""The recipe schema: a network's layers and its training settings.

Field names are keys in users' recipe files, and cannot be renamed.
"""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from pipeline.config.layer_specs import Initialization, LayerEntry, PretrainedSpec, WhitenSpec
from pipeline.config.validation import (
    Fraction,
    StrictModel,
    accept_integer_or,
    read_yaml,
    validate_config,
)
from pipeline.utils.errors import PipelineError

Head = Literal["classes", "number"]
GENERAL_AUGMENTATIONS = {"shift", "rotate", "scale", "flip", "cutout", "light"}


class AugmentationConfig(StrictModel):
    """The maximum strength of each augmentation, in either direction."""

    shift: NonNegativeInt = 0  # pixels
    rotate: NonNegativeFloat = 0  # degrees
    scale: Fraction = 0
    flip: bool = False  # mirrors each image in alternate epochs
    cutout: NonNegativeInt = 0  # the size of a square that is filled with gray, in pixels
    light: Fraction = 0  # contrast and brightness jitter
    # The remaining augmentations imitate handwriting styles, and apply only with `fit: ink`.
    slant: NonNegativeFloat = 0  # shear, in horizontal pixels per vertical pixel
    aspect: Fraction = 0
    wobble: NonNegativeFloat = 0  # elastic distortion, in pixels
    stroke_width: Annotated[float, Field(ge=0, le=1)] = 0  # pixels on each edge of a stroke
    european: Fraction = 0  # the fraction of 1s, 7s and 9s that get extra strokes

    def remove_ink_augmentations(self) -> "AugmentationConfig":
        return AugmentationConfig(**self.model_dump(include=GENERAL_AUGMENTATIONS))


class TrainingConfig(StrictModel):
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None  # an alternative to epochs
    min_steps: NonNegativeInt = 0  # adds epochs for a small dataset
    max_steps: PositiveInt | None = None  # shortens training for a large dataset
    # Batch norm needs at least two images.
    batch_size: Annotated[int | Literal["all"], accept_integer_or("all", 2)]

    optimiser: Literal["adam", "sgd", "muon", "adaptive"] = "adam"
    lr: PositiveFloat
    adam_lr_ratio: PositiveFloat = 0.033  # muon: multiplies lr for all weights except filters
    dense_lr_ratio: PositiveFloat | None = None  # muon: replaces adam_lr_ratio for dense layers
    renormalise: bool = False  # muon: keeps the filters' norm constant, instead of weight decay
    backbone_lr_ratio: NonNegativeFloat = 0  # 0 freezes the backbone and caches its features
    momentum: Fraction = 0.9
    weight_decay: NonNegativeFloat = 0
    label_smoothing: Fraction = 0

    schedule: Literal["constant", "linear", "step"] = "constant"
    warmup: Fraction = 0  # a fraction of the steps
    drop_every: PositiveInt = 10  # step schedule: epochs between reductions
    drop_to: Fraction = 0.1  # step schedule: the factor of each reduction

    validate_every: PositiveInt | None = None  # steps; the default is one epoch
    most_validations: PositiveInt | None = None  # the maximum number of validations
    loss_goal: PositiveFloat | None = None  # stops when an epoch's training loss reaches this
    patience: PositiveInt | None = None  # stops after this many validations without improvement

    augment: AugmentationConfig = AugmentationConfig()
    # The final fraction of steps without augmentation, so that batch norm ends on real images.
    settle: Fraction = 0
    # Progressive resizing: image sizes in pixels, each used for an equal fraction of the steps.
    sizes: list[PositiveInt] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not self.epochs and not self.steps:
            raise ValueError("set either epochs or steps")
        if self.optimiser == "adaptive" and (self.schedule != "constant" or self.warmup):
            raise ValueError(
                "optimiser: adaptive controls its learning rate, so remove schedule and warmup"
            )
        if self.dense_lr_ratio and self.optimiser != "muon":
            raise ValueError(f"dense_lr_ratio requires optimiser: muon, got {self.optimiser}")
        if self.renormalise and (self.optimiser != "muon" or self.weight_decay):
            raise ValueError("renormalise requires optimiser: muon, and no weight_decay")
        return self


class Recipe(StrictModel):
    description: str = ""
    input: dict[str, Any]  # validated by RecipeInput, and applied by the preprocess stage
    pixels: Literal["standard", "centred", "unit"] = "standard"  # input normalization
    network: list[LayerEntry]
    init: Initialization | None = None  # the default for layers without an `init`
    head: Head = "classes"
    views: Literal[1, 2, 6] = 1  # test-time augmentation: the number of views that are averaged
    training: TrainingConfig
    gpu: dict[str, Any] = Field(default_factory=dict)  # overrides keys of `training` on CUDA

    @field_validator("network", mode="before")
    @classmethod
    def _expand_module_path(cls, network: object) -> object:
        return [{"layer": "module", "path": network}] if isinstance(network, str) else network

    @model_validator(mode="after")
    def _check_backbone_settings(self) -> Self:
        for layer in self.network[1:]:
            if isinstance(layer, PretrainedSpec | WhitenSpec):
                raise ValueError(f"network: a {layer.layer} layer must be the first layer")
        if self.is_frozen and self.training.augment != AugmentationConfig():
            raise ValueError("training.augment requires a backbone_lr_ratio above 0")
        if self.is_frozen and self.training.sizes:
            raise ValueError("training.sizes requires a backbone_lr_ratio above 0")
        if self.backbone and self.training.optimiser not in ("adam", "sgd"):
            raise ValueError(
                f"a pretrained layer requires optimiser: adam or sgd, got {self.training.optimiser}"
            )
        return self

    @model_validator(mode="after")
    def _check_augmentation_settings(self) -> Self:
        if self.views > 1 and not self.training.augment.flip:
            raise ValueError(
                f"views: {self.views} includes mirrored images, so it requires "
                "training.augment.flip"
            )
        input_size = self.input["size"] if isinstance(self.input.get("size"), int) else None
        sizes = self.training.sizes
        if sizes and not sizes[-1] == max(sizes) == input_size:
            raise ValueError(
                f"training.sizes must end with input.size ({input_size}) and not exceed it, "
                f"got {sizes}"
            )
        for name in ("cutout", "shift"):
            pixels = getattr(self.training.augment, name)
            if input_size and pixels >= input_size:
                raise ValueError(
                    f"training.augment.{name} must be less than input.size ({input_size}), "
                    f"got {pixels}"
                )
        return self

    @property
    def requires_fp32(self) -> bool:
        """Half precision is too coarse to compare losses, or to round a regression output."""
        return self.training.optimiser == "adaptive" or self.head == "number"

    @property
    def backbone(self) -> PretrainedSpec | None:
        first_layer = self.network[0] if self.network else None
        return first_layer if isinstance(first_layer, PretrainedSpec) else None

    @property
    def is_frozen(self) -> bool:
        return bool(self.backbone) and not self.training.backbone_lr_ratio

    def replace_backbone(self, name: str | None) -> Self:
        """Return the recipe with the timm network `name`. `taps` are dropped, as stages differ."""
        if not name or (self.backbone and self.backbone.name == name):
            return self
        if not self.backbone:
            raise PipelineError(
                "params.yaml: train.backbone needs a recipe with a pretrained layer, such as photos"
            )
        network = [PretrainedSpec(layer="pretrained", name=name), *self.network[1:]]
        return self.model_copy(update={"network": network})

    def apply_gpu_overrides(self, display_path: Path | str = "The recipe") -> Self:
        """Return the recipe with its `gpu` section merged into `training`."""
        training = self.training.model_dump()
        if "steps" in self.gpu:
            training |= {"epochs": None, "min_steps": 0, "max_steps": None}
        elif "epochs" in self.gpu:
            training["steps"] = None
        training |= self.gpu
        if isinstance(self.gpu.get("augment"), dict):
            training["augment"] = self.training.augment.model_dump() | self.gpu["augment"]
        content = self.model_dump() | {"training": training, "gpu": {}}
        return validate_config(type(self), content, f"{display_path}, with its gpu section applied")

    def resolve_for_dataset(
        self,
        train_image_count: int,
        epochs: int | None = None,
        lr: float | None = None,
        batch_size: int | Literal["all"] | None = None,
        head: Head | None = None,
    ) -> Self:
        """Return the recipe with the overrides applied, and with concrete step counts."""
        config = self.training
        batch_size = batch_size or config.batch_size
        if batch_size == "all" or batch_size > train_image_count:
            batch_size = train_image_count
        steps_per_epoch = train_image_count // batch_size
        steps = epochs * steps_per_epoch if epochs else _count_steps(config, steps_per_epoch)
        min_validation_interval = math.ceil(steps / (config.most_validations or steps))
        validation_interval = max(config.validate_every or steps_per_epoch, min_validation_interval)
        resolved_values = {
            "epochs": math.ceil(steps / steps_per_epoch),
            "steps": steps,
            "lr": lr or config.lr,
            "batch_size": batch_size,
            "validate_every": min(validation_interval, steps),
        }
        training = config.model_copy(update=resolved_values)
        return self.model_copy(update={"training": training, "head": head or self.head})


def _count_steps(config: TrainingConfig, steps_per_epoch: int) -> int:
    if config.steps:
        return config.steps
    epochs = max(config.epochs or 0, math.ceil(config.min_steps / steps_per_epoch))
    steps = epochs * steps_per_epoch
    return min(steps, config.max_steps or steps)


def load_recipe(path: Path, display_path: Path | None = None) -> Recipe:
    """Read and validate a recipe. Error messages name `display_path`, if it is given."""
    display_path = display_path or path
    recipe = validate_config(Recipe, read_yaml(path), display_path)
    # An invalid gpu section is reported on every machine, not only on one with a GPU.
    for config in (recipe.training, recipe.apply_gpu_overrides(display_path).training):
        # Not a validator, because a resolved recipe has both `steps` and `epochs`.
        if config.steps and (config.epochs or config.min_steps or config.max_steps):
            raise PipelineError(
                f"{display_path}: steps cannot be combined with epochs, min_steps or max_steps"
            )
    return recipe
