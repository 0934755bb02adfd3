"""check.json: the data issues that the preprocess stage found, stored with the packed arrays."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

DATA_CHECK_FILE = "check.json"


class ImageIssue(NamedTuple):
    """An issue with one image. It is stored as a JSON array, so the field order is fixed."""

    path: str
    label: str  # the class name; empty for an unlabeled image
    split: str  # empty for an image that is not used
    detail: str  # a description of the issue


@dataclass
class DataCheck:
    """The schema of check.json. The field names are the stored keys."""

    # Files that cannot be decoded.
    unreadable: list[ImageIssue] = field(default_factory=list)
    # Readable images that are in no split, and label table rows that match no image.
    left_out: list[ImageIssue] = field(default_factory=list)
    # Images that are used, but for which ink preprocessing gave a warning.
    doubtful: list[ImageIssue] = field(default_factory=list)
    # Duplicate groups: each inner list holds all the copies of one image.
    families: list[list[ImageIssue]] = field(default_factory=list)

    @property
    def label_conflicts(self) -> list[list[ImageIssue]]:
        """The duplicate groups that have more than one label."""
        return [group for group in self.families if len({image.label for image in group}) > 1]

    @property
    def cross_split_duplicates(self) -> list[list[ImageIssue]]:
        """The duplicate groups that span splits, which only predefined splits allow."""
        return [
            group for group in self.families if len({image.split for image in group} - {""}) > 1
        ]

    def find_leaked_paths(self, split: str) -> set[str]:
        """Return the paths in `split` with a duplicate in another split, either train or val."""
        leak_sources = {"train", "val"} - {split}
        leaked_paths: set[str] = set()
        for group in self.cross_split_duplicates:
            if any(image.split in leak_sources for image in group):
                leaked_paths.update(image.path for image in group if image.split == split)
        return leaked_paths

    def save(self, directory: Path) -> None:
        (directory / DATA_CHECK_FILE).write_bytes(json.dumps(asdict(self)).encode())

    @classmethod
    def load(cls, directory: Path) -> Self:
        stored = json.loads((directory / DATA_CHECK_FILE).read_bytes())
        return cls(
            unreadable=_parse_issues(stored["unreadable"]),
            left_out=_parse_issues(stored["left_out"]),
            doubtful=_parse_issues(stored["doubtful"]),
            families=[_parse_issues(group) for group in stored["families"]],
        )


def _parse_issues(rows: list[list[str]]) -> list[ImageIssue]:
    return [ImageIssue(*row) for row in rows]
