"""Checks that every class has enough images for the configured splits."""

from collections import Counter

from pipeline.data.directory.split_assignment import ImageRecord
from pipeline.data.holdout import SPLIT_DISPLAY_NAMES, SplitConfig
from pipeline.utils.errors import PipelineError


def check_split_sizes(
    classes: list[str], images: list[ImageRecord], assignments: list[str], config: SplitConfig
) -> None:
    """Raise PipelineError if a class is too small or a generated split is empty."""
    split_counts = Counter(
        (image.label, assignment) for image, assignment in zip(images, assignments, strict=True)
    )
    class_counts = Counter(image.label for image in images)
    predefined_splits = {image.predefined_split for image in images}
    fractions = {"val": config.val_fraction, "test": config.test_fraction}
    generated_splits = [
        split for split in fractions if fractions[split] and split not in predefined_splits
    ]

    for label, class_name in enumerate(classes):
        if not class_counts[label]:
            raise PipelineError(f"The class {class_name} is empty: none of its images is readable.")
        if config.train_per_class:
            is_large_enough = split_counts[label, "train"] >= config.train_per_class
        else:
            required_splits = ("train", *generated_splits)
            is_large_enough = all(split_counts[label, split] for split in required_splits)
        if not is_large_enough:
            class_images = [image for image in images if image.label == label]
            raise PipelineError(_describe_small_class(class_name, class_images, config))

    for split in generated_splits:
        if split not in assignments:
            has_groups = any(image.group for image in images)
            reason = ", because a group cannot span splits" if has_groups else ""
            raise PipelineError(
                f"params.yaml: data.train_per_class: {config.train_per_class} leaves no image "
                f"for {SPLIT_DISPLAY_NAMES[split]}{reason}. Lower it, or add images."
            )


def _describe_small_class(class_name: str, images: list[ImageRecord], config: SplitConfig) -> str:
    assignable = [image for image in images if image.predefined_split in ("", "train")]
    if not assignable:
        return (
            f"The class {class_name} has no training images: it occurs only in the "
            f"{images[0].predefined_split} split."
        )
    size = "1 image" if len(assignable) == 1 else f"{len(assignable):,} images"
    if config.train_per_class:
        return (
            f"The class {class_name} has {size}, but data.train_per_class is "
            f"{config.train_per_class}."
        )
    independent_count = len({image.split_key for image in assignable})
    if independent_count < len(assignable):
        size += f", or {independent_count} when duplicates and groups count once"
    return (
        f"The class {class_name} is too small to split: it has {size}. Add images (each split "
        "needs a distinct one), or remove the class."
    )
