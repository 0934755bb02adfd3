"""Each image's class and predefined split, from its directory, its file name or a label table."""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

from pipeline.config.validation import suggest_choice
from pipeline.data.directory.class_names import (
    compute_class_key,
    compute_natural_sort_key,
    unify_spellings,
)
from pipeline.data.directory.label_coverage import (
    MIN_LABELED_FRACTION,
    LabelCoverage,
    compute_label_coverage,
)
from pipeline.data.directory.label_table import LabelTable, NotALabelTableError, read_label_table
from pipeline.data.directory.layout import LayoutEntry, parse_layout, parse_split_name
from pipeline.data.directory.listing import TABLE_SUFFIXES, DirectoryListing
from pipeline.formats.data_check import ImageIssue
from pipeline.utils.errors import PipelineError

logger = logging.getLogger(__name__)

MAX_CLASS_COUNT = 10_000
LABELING_HINT = (
    "Create one subdirectory per class, add a CSV file of image names and labels to the directory, "
    "or set data.labels to a regular expression: '^([a-z]+)' extracts cat from cat.12.jpg, and "
    "'(\\d)\\.bmp' extracts 7 from 47.bmp."
)


@dataclass
class ImageLabels:
    """The labels of a listing. `class_names` and `splits` have one entry per listed path."""

    class_names: list[str]  # empty for an unlabeled image
    splits: list[str | None]  # see LayoutEntry.split
    unlabeled_reason: str  # stored in check.json for each unlabeled image
    unmatched_rows: list[ImageIssue] = field(default_factory=list)  # rows that name no image
    table_errors: list[NotALabelTableError] = field(default_factory=list)  # of ignored tables

    @property
    def classes(self) -> list[str]:
        """The distinct class names, in natural sort order."""
        pairs = zip(self.class_names, self.splits, strict=True)
        names = {name for name, split in pairs if name and split is not None}
        return sorted(names, key=compute_natural_sort_key)

    @property
    def coverage(self) -> LabelCoverage:
        return compute_label_coverage(self.class_names, self.splits)


def find_labels(
    listing: DirectoryListing,
    label_source: str = "auto",
    min_labeled_fraction: float = MIN_LABELED_FRACTION,
) -> ImageLabels:
    """Label the listed images. `label_source` is auto, folders, a table's name or a pattern.

    A table that labels less than `min_labeled_fraction` of the images corrects the class
    directories. Any other labeling below that fraction is an error.
    """
    layout = parse_layout(listing.paths)
    if label_source.lower() == "auto":
        labels = _detect_labels(listing, layout, min_labeled_fraction)
    elif label_source.lower() == "folders":
        labels = _label_by_directory(layout)
    elif label_source.lower().endswith(TABLE_SUFFIXES):
        table_name = _resolve_table_name(listing, label_source)
        table = read_label_table(listing, table_name)
        labels = _label_by_tables(layout, {table_name: table})
        if labels.coverage.fraction < min_labeled_fraction and _uses_directory_classes(
            layout, table
        ):
            logger.info(
                f"{table_name} labels {labels.coverage.format_counts()}. The others keep the label "
                "of their class directory."
            )
            labels = _correct_directory_labels(layout, labels)
    else:
        labels = _label_by_pattern(listing, layout, label_source)
    labels.class_names = unify_spellings(labels.class_names, listing, layout)
    _check_class_count(listing, labels)
    _check_coverage(listing, labels, min_labeled_fraction)
    for table_error in labels.table_errors:
        logger.info(f"Ignoring a table: {table_error}")
    return labels


def extract_match(pattern: str, text: str) -> str:
    """Return the first capture group, or the full match if `pattern` has no group, or else ""."""
    match = re.search(pattern, text, re.IGNORECASE)
    if not match:
        return ""
    group_index = 1 if match.re.groups else 0
    return match[group_index] or ""


def _check_class_count(listing: DirectoryListing, labels: ImageLabels) -> None:
    classes = labels.classes
    if len(classes) < 2:
        summary = f"only one class, {classes[0]}," if classes else "no labels"
        table_note = (
            f" A table was ignored: {labels.table_errors[0]}" if labels.table_errors else ""
        )
        raise PipelineError(
            f"Found {summary} in {listing.folder}, but training needs at least two classes. "
            f"{LABELING_HINT}{table_note}"
        )
    if len(classes) > MAX_CLASS_COUNT:
        raise PipelineError(
            f"{listing.folder} has {len(classes):,} classes; the limit is {MAX_CLASS_COUNT:,}."
        )


def _check_coverage(listing: DirectoryListing, labels: ImageLabels, min_fraction: float) -> None:
    coverage = labels.coverage
    if coverage.fraction < min_fraction:
        example_path = listing.paths[coverage.unlabeled_indices[0]]
        raise PipelineError(
            f"Only {coverage.format_counts()} in {listing.folder} have a label; for example, "
            f"{example_path} has none ({labels.unlabeled_reason}). Label the others, or correct "
            "data.labels. To discard them deliberately, set data.min_labeled_fraction to 0 in "
            f"params.yaml; it is {min_fraction:g}."
        )


def _detect_labels(
    listing: DirectoryListing, layout: list[LayoutEntry], min_labeled_fraction: float
) -> ImageLabels:
    """Use the class directories if there are at least two, and otherwise the label tables."""
    labels = _label_by_directory(layout)
    tables = {}
    table_errors = []
    for table_name in listing.tables:
        try:
            tables[table_name] = read_label_table(listing, table_name)
        except NotALabelTableError as error:
            table_errors.append(error)

    if len(labels.classes) > 1:
        for table_name, table in tables.items():
            _check_table_matches_directories(
                listing, layout, table_name, table, min_labeled_fraction
            )
        _log_nested_class_hint(listing, labels)
    elif tables:
        _check_one_table_per_split(listing, tables)
        labels = _label_by_tables(layout, tables)
    labels.table_errors = table_errors
    return labels


def _check_one_table_per_split(listing: DirectoryListing, tables: dict[str, LabelTable]) -> None:
    table_splits = {_parse_table_split(table_name) for table_name in tables} - {""}
    if len(tables) > 1 and len(table_splits) < len(tables):
        counts = ", ".join(f"{name} ({len(table.labels):,})" for name, table in tables.items())
        raise PipelineError(
            f"Several tables label the {len(listing.paths):,} images in {listing.folder}: "
            f"{counts}. Merge them, or set data.labels to one that labels all training images."
        )


def _check_table_matches_directories(
    listing: DirectoryListing,
    layout: list[LayoutEntry],
    table_name: str,
    table: LabelTable,
    min_labeled_fraction: float,
) -> None:
    """Raise PipelineError for a differing label, and state what each choice would do."""
    for index, label in table.labels.items():
        if compute_class_key(label) == compute_class_key(layout[index].class_name):
            continue
        coverage = _label_by_tables(layout, {table_name: table}).coverage
        advice = f"Set data.labels to {table_name} or to folders."
        if coverage.fraction >= min_labeled_fraction:
            advice += f" With the table, {coverage.format_counts()} have a label and are used."
        elif _uses_directory_classes(layout, table):
            advice += " With the table, the images that it omits keep their directory's label."
        else:
            advice = (
                f"It labels only {coverage.format_counts()}, mostly with other classes. Complete "
                "it, or set data.labels to folders to ignore it."
            )
        raise PipelineError(
            f"{listing.get_full_path(table_name)} labels {listing.paths[index]} as {label}, which "
            f"differs from its class directory. {advice}"
        )


def _uses_directory_classes(layout: list[LayoutEntry], table: LabelTable) -> bool:
    """Return whether most labels name a directory, which shows that directories are classes."""
    directory_keys = {compute_class_key(entry.class_name) for entry in set(layout)}
    match_count = sum(compute_class_key(label) in directory_keys for label in table.labels.values())
    return 2 * match_count > len(table.labels)


def _correct_directory_labels(layout: list[LayoutEntry], corrections: ImageLabels) -> ImageLabels:
    # A split column is ignored: its few rows would become an entire holdout split.
    pairs = zip(corrections.class_names, layout, strict=True)
    return replace(
        corrections,
        class_names=[class_name or entry.class_name for class_name, entry in pairs],
        splits=[entry.split for entry in layout],
    )


def _log_nested_class_hint(listing: DirectoryListing, labels: ImageLabels) -> None:
    """Log a hint if the classes may be one level deeper, as in writer1/cat and writer2/cat.

    That layout cannot be distinguished from cat/front and dog/front.
    """
    parent_names: dict[str, set[str]] = defaultdict(set)
    for path, class_name in zip(listing.paths, labels.class_names, strict=True):
        parent_names[class_name].update(path.split("/")[-2:-1])
    common_names = set.intersection(*(parent_names[class_name] for class_name in labels.classes))
    candidates = {name for name in common_names if not parse_split_name(name)}
    if len(candidates) > 1:
        logger.info(
            f"Every class has a subdirectory named {min(candidates)}. If those subdirectories are "
            "the classes, set data.labels to '([^/]+)/[^/]+$'."
        )


def _label_by_directory(layout: list[LayoutEntry]) -> ImageLabels:
    return ImageLabels(
        class_names=[entry.class_name for entry in layout],
        splits=[entry.split for entry in layout],
        unlabeled_reason="not in a class directory",
    )


def _label_by_pattern(
    listing: DirectoryListing, layout: list[LayoutEntry], pattern: str
) -> ImageLabels:
    """Match `pattern` against each file name, or against each path if it contains a slash."""
    if "/" in pattern:
        class_names = [extract_match(pattern, f"/{path}") for path in listing.paths]
    else:
        class_names = [extract_match(pattern, path.rpartition("/")[2]) for path in listing.paths]
    if not any(class_names):
        example_name = listing.paths[0].rpartition("/")[2]
        raise PipelineError(
            f"params.yaml: data.labels: the pattern {pattern} matches no file name, such as "
            f"{example_name}. Correct it, or use auto, folders or the name of a CSV file."
        )
    return ImageLabels(
        class_names=class_names,
        splits=[entry.split for entry in layout],
        unlabeled_reason="data.labels does not match its name",
    )


def _label_by_tables(layout: list[LayoutEntry], tables: dict[str, LabelTable]) -> ImageLabels:
    class_names = [""] * len(layout)
    splits = [entry.split for entry in layout]
    unmatched_rows = []
    for table_name, table in tables.items():
        table_split = _parse_table_split(table_name) if len(tables) > 1 else ""
        for index, label in table.labels.items():
            class_names[index] = label
            # In order of precedence: the split column, the split directory, the table's name.
            split = table.splits.get(index) or splits[index] or table_split
            if split:
                splits[index] = split
        for row in table.unmatched_rows:
            detail = f"line {row.line_number} of {table_name} names no image"
            unmatched_rows.append(ImageIssue(row.image_name, label="", split="", detail=detail))
    return ImageLabels(class_names, splits, f"no label in {', '.join(tables)}", unmatched_rows)


def _parse_table_split(table_name: str) -> str:
    """Return the split that the table's file name or nearest directory denotes, or ""."""
    for component in reversed(table_name.split("/")):
        if split := parse_split_name(component):
            return split
    return ""


def _resolve_table_name(listing: DirectoryListing, requested_name: str) -> str:
    """Return the listed table whose path ends with `requested_name`, ignoring case."""
    path_tail = "/" + requested_name.replace("\\", "/").lower()
    for table_name in listing.tables:
        if f"/{listing.get_full_path(table_name)}".lower().endswith(path_tail):
            return table_name
    hint = f"; {suggest_choice(requested_name, listing.tables)}" if listing.tables else ""
    raise PipelineError(
        f"params.yaml: data.labels: {requested_name} is not in {listing.folder}, where it must be "
        f"for DVC to detect changes to it{hint}"
    )
