"""Class counts, data issues and likely label errors, and the CSV files that list them."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.evaluation.label_errors import LABEL_ERROR_THRESHOLD, LabelErrorScores
from pipeline.formats.data_check import DataCheck, ImageIssue
from pipeline.formats.packed_dataset import SPLITS, PackedDataset
from pipeline.rendering.csv_escape import escape_path, escape_text

CLASS_COUNTS_HEADER = ("class", *SPLITS)
# "finding" holds the type of the issue.
DATA_CHECK_HEADER = ("finding", "path", "label", "split", "detail")
# "looks_like" holds the alternative label, and "suspicion" the label error score.
SUSPECT_LABELS_HEADER = ("path", "label", "looks_like", "suspicion")


class ScoredLabel(NamedTuple):
    path: str
    label: str
    alternative_label: str
    score: float


@dataclass(frozen=True)
class DataReport:
    dataset: PackedDataset
    paths: dict[str, list[str]]  # by split; the lists are empty for a published dataset
    data_check: DataCheck
    label_error_scores: LabelErrorScores | None  # of the training split; None if it has no paths

    @cached_property
    def class_counts(self) -> list[tuple[str, list[int]]]:
        """Each class name with its image counts, in the order of SPLITS."""
        classes = self.dataset.classes
        columns = [
            np.bincount(self.dataset.splits[name].labels, minlength=len(classes)) for name in SPLITS
        ]
        return list(zip(classes, np.column_stack(columns).tolist(), strict=True))

    @cached_property
    def likely_label_errors(self) -> list[ImageIssue]:
        """The training images that score above the threshold, highest score first."""
        return [
            ImageIssue(item.path, item.label, "train", f"looks like {item.alternative_label}")
            for item in self._rank_labels()
            if item.score > LABEL_ERROR_THRESHOLD
        ]

    def compute_leak_masks(self) -> dict[str, NDArray[np.bool_]]:
        """Return a mask of the leaked images of each held-out split that has any.

        An image is leaked if a duplicate of it was used to train or to select the model.
        """
        masks = {}
        for split_name in ("val", "test"):
            leaked_paths = self.data_check.find_leaked_paths(split_name)
            if leaked_paths:
                is_leaked = [path in leaked_paths for path in self.paths[split_name]]
                masks[split_name] = np.array(is_leaked)
        return masks

    def save_csv_files(self, output_directory: Path) -> None:
        """Write the class counts and, for a directory source, the issues and the label scores."""
        count_rows = ((escape_text(name), *counts) for name, counts in self.class_counts)
        _write_csv(output_directory / "class_counts.csv", CLASS_COUNTS_HEADER, count_rows)
        if self.label_error_scores is None:
            return
        issue_rows = self._format_issue_rows()
        _write_csv(output_directory / "data_check.csv", DATA_CHECK_HEADER, issue_rows)
        label_rows = self._format_label_rows()
        _write_csv(output_directory / "suspect_labels.csv", SUSPECT_LABELS_HEADER, label_rows)

    def _format_issue_rows(self) -> Iterator[tuple[str, ...]]:
        data_check = self.data_check
        # The keys are the stored values of the "finding" column.
        issues_by_type = {
            "unreadable": data_check.unreadable,
            "left out": data_check.left_out,
            "doubtful": data_check.doubtful,
            "two labels": _flatten_duplicate_groups(data_check.label_conflicts),
            "copy across splits": _flatten_duplicate_groups(data_check.cross_split_duplicates),
            "duplicate": _flatten_duplicate_groups(data_check.families),
            "likely wrong label": self.likely_label_errors,
        }
        for issue_type, issues in issues_by_type.items():
            for issue in issues:
                yield (
                    issue_type,
                    escape_path(issue.path),
                    escape_text(issue.label),
                    issue.split,
                    escape_text(issue.detail),
                )

    def _format_label_rows(self) -> Iterator[tuple[str, ...]]:
        for item in self._rank_labels():
            yield (
                escape_path(item.path),
                escape_text(item.label),
                escape_text(item.alternative_label),
                f"{item.score:.3f}",
            )

    def _rank_labels(self) -> Iterator[ScoredLabel]:
        """Yield the label of every training image, in order of decreasing label error score."""
        if self.label_error_scores is None:
            return
        classes = self.dataset.classes
        labels = self.dataset.splits["train"].labels
        scores = self.label_error_scores.scores
        alternative_labels = self.label_error_scores.alternative_labels
        for index in np.argsort(-scores, kind="stable"):
            yield ScoredLabel(
                path=self.paths["train"][index],
                label=classes[labels[index]],
                alternative_label=classes[alternative_labels[index]],
                score=scores[index],
            )


def _flatten_duplicate_groups(groups: list[list[ImageIssue]]) -> list[ImageIssue]:
    """Return every image of `groups`, with a detail text that names another image of its group."""
    issues = []
    for group in groups:
        for index, issue in enumerate(group):
            duplicate = group[1] if index == 0 else group[0]
            issues.append(issue._replace(detail=f"a copy of {duplicate.path} ({issue.detail})"))
    return issues


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(header)
        writer.writerows(rows)
