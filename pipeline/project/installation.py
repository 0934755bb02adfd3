"""Identify the installed release of this package."""

from importlib.metadata import version
from pathlib import Path

from pipeline.project.paths import PACKAGE_DIRECTORY
from pipeline.tracking.provenance import compute_code_fingerprint

DISTRIBUTION_NAME = "image-pipeline"


def list_package_files() -> list[Path]:
    return [*PACKAGE_DIRECTORY.rglob("*.py"), *PACKAGE_DIRECTORY.rglob("*.html")]


def describe_installation() -> bytes:
    """Return the content of the `installed` stage's output."""
    # The version alone is not enough, because two commits can have the same version number.
    code_fingerprint = compute_code_fingerprint(list_package_files())
    return f"{DISTRIBUTION_NAME} {version(DISTRIBUTION_NAME)} {code_fingerprint[:16]}\n".encode()
