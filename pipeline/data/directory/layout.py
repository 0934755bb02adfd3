"""Interpretation of a source's subdirectories as wrappers, predefined splits and classes."""

import os
import re
from collections import defaultdict
from typing import NamedTuple

from pipeline.utils.errors import PipelineError

SPLIT_BY_KEYWORD = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}

Directory = tuple[str, ...]  # the components of a relative directory path


class LayoutEntry(NamedTuple):
    # "" if the layout defines no splits; None if it does, but the image is outside all of them.
    split: str | None
    class_name: str  # "" for an image outside any class directory


def parse_split_name(name: str) -> str:
    """Return the split that a name such as `Train`, `seg_test` or `validation set` denotes.

    Return "" if the name denotes no split or several.
    """
    words = re.split(r"[\W\d_]+", name.lower())
    splits = {SPLIT_BY_KEYWORD[word] for word in words if word in SPLIT_BY_KEYWORD}
    return splits.pop() if len(splits) == 1 else ""


def parse_layout(paths: list[str]) -> list[LayoutEntry]:
    """Return the split and the class that the directories of each relative path imply."""
    directories = [tuple(path.split("/")[:-1]) for path in paths]
    unwrapped = _strip_wrappers(set(directories))
    entries = (
        _parse_split_first_layout(unwrapped)
        or _parse_class_first_layout(unwrapped)
        or _parse_class_only_layout(unwrapped, split="")
    )
    return [entries[directory] for directory in directories]


def _get_top_name(directory: Directory) -> str:
    return directory[0] if directory else ""


def _strip_wrappers(directories: set[Directory]) -> dict[Directory, Directory]:
    """Map each directory to its components below the wrappers that enclose all the others.

    Stray images next to a wrapper directory do not affect the result.
    """
    depth = 0
    while True:
        deeper = [directory for directory in directories if len(directory) > depth]
        names = {directory[depth] for directory in deeper}
        is_wrapper = len(names) == 1 and max(map(len, deeper)) > depth + 1
        if not is_wrapper:
            return {directory: directory[depth:] for directory in directories}
        depth += 1


def _parse_class_only_layout(
    unwrapped: dict[Directory, Directory], split: str
) -> dict[Directory, LayoutEntry]:
    """Treat each top-level directory as a class of `split`."""
    return {
        directory: LayoutEntry(split, _get_top_name(components))
        for directory, components in unwrapped.items()
    }


def _parse_split_first_layout(
    unwrapped: dict[Directory, Directory],
) -> dict[Directory, LayoutEntry]:
    """Parse a layout such as train/cat, or return {} for any other layout.

    A class may also be named `train` or `valid`, but its directory contains images directly.
    """
    children: dict[str, set[str]] = defaultdict(set)
    for components in unwrapped.values():
        if components:
            children[components[0]].update(components[1:2])
    split_by_name = {name: split for name in children if (split := parse_split_name(name))}
    other_names = children.keys() - split_by_name.keys()
    nested_split_names = [name for name in split_by_name if children[name]]
    if not nested_split_names and (other_names or len(set(split_by_name.values())) < 2):
        return {}

    is_lone_split = bool(other_names) and len(split_by_name) == 1
    has_train = "train" in split_by_name.values()
    if has_train and not is_lone_split:
        entries = dict.fromkeys(unwrapped, LayoutEntry(split=None, class_name=""))
    elif not has_train and any(children[name] & other_names for name in nested_split_names):
        # The training classes are siblings of the holdout directories, as in cat and test/cat.
        entries = _parse_class_only_layout(unwrapped, split="train")
    elif is_lone_split and nested_split_names[0].lower() not in SPLIT_BY_KEYWORD:
        return {}  # The directory is a class such as `test tubes`.
    else:
        raise _create_ambiguity_error(min(split_by_name), other_names)

    for name, split in split_by_name.items():
        within_split = {
            directory: components[1:]
            for directory, components in unwrapped.items()
            if _get_top_name(components) == name
        }
        class_directories = _strip_wrappers(set(within_split.values()))
        for directory, components in within_split.items():
            entries[directory] = LayoutEntry(split, _get_top_name(class_directories[components]))
    return entries


def _parse_class_first_layout(
    unwrapped: dict[Directory, Directory],
) -> dict[Directory, LayoutEntry]:
    """Parse a layout such as cat/train, or return {} for any other layout."""
    splits = {
        directory: parse_split_name(_get_top_name(components[1:]))
        for directory, components in unwrapped.items()
    }
    if "train" not in splits.values() or len(set(splits.values()) - {""}) < 2:
        return {}
    return {
        directory: LayoutEntry(splits[directory] or None, _get_top_name(components))
        for directory, components in unwrapped.items()
    }


def _create_ambiguity_error(name: str, other_names: set[str]) -> PipelineError:
    if other_names:
        reason = f"its sibling {min(other_names)}{os.sep} is not a split"
    else:
        reason = "there is no train directory"
    return PipelineError(
        f"{name}{os.sep} could be a split or a class: it is named like a split and has "
        f"subdirectories, but {reason}. If it is a class, move its images out of its "
        "subdirectories. If it is a split, move the other images into directories named train, val "
        "and test, or set data.source to that directory alone."
    )
