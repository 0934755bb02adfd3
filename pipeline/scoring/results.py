"""The result of scoring one image: the public `Score` and the internal `ImageResult`."""

import os
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Literal, NamedTuple

Status = Literal["ok", "unsure", "unknown", "error"]
RunnersUp = tuple[tuple[str, float], ...]
# The fields of an `ImageResult`, in order. Workers return these plain tuples, because a NamedTuple
# is much slower to construct and to pickle.
SerializedResult = tuple[str, str, float | None, Status, str, RunnersUp, tuple[float, ...]]

# Replaces the file signature if the file's content is not in a known image format.
NOT_AN_IMAGE = "not an image"


class Score(NamedTuple):
    """One row of the output."""

    path: str
    label: str  # The most probable class. Empty for an error or a blank page.
    confidence: float | None  # The calibrated probability of `label`.
    status: Status
    detail: str = ""  # The reason for any status other than "ok".
    runners_up: RunnersUp = ()  # (class, probability) for ranks 2 to `top`.
    probabilities: tuple[float, ...] = ()  # In class order, if `probabilities` is requested.


class ImageResult(NamedTuple):
    """The fields of a `Score`, with a file signature in place of the path.

    The journal stores these fields by position, so their order must not change.
    """

    file_signature: str  # Empty for an in-memory image or an unreadable file; see NOT_AN_IMAGE.
    label: str
    confidence: float | None
    status: Status
    detail: str
    runners_up: RunnersUp
    probabilities: tuple[float, ...]

    def to_score(self, path: str) -> Score:
        fields = (
            path,
            self.label,
            self.confidence,
            self.status,
            self.detail,
            self.runners_up,
            self.probabilities,
        )
        return tuple.__new__(Score, fields)  # Bypasses the slower generated constructor.


def create_error_result(error_message: str, file_signature: str = "") -> SerializedResult:
    return file_signature, "", None, "error", error_message, (), ()


def deserialize_results(serialized_results: Iterable[SerializedResult]) -> Iterator[ImageResult]:
    # Equivalent to `ImageResult._make`, without a Python call per result.
    return map(tuple.__new__, repeat(ImageResult), serialized_results)


def get_file_signature(path: str) -> str:
    """Return a string that changes whenever the file does, or "" if `path` is inaccessible.

    The ctime and inode reveal a change even if the previous modification time is restored.
    """
    try:
        stat = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"
