"""The output of the fetch stage: source.json and, for a published dataset, its verified files."""

import json
import shutil
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from pipeline.config.descriptor import Descriptor
from pipeline.data.directory.listing import DirectoryListing, DirectoryScan

SOURCE_METADATA_FILE = "source.json"


@dataclass(frozen=True)
class PublishedManifest:
    descriptor: Descriptor
    paths: dict[str, Path]  # by the roles in `descriptor.files`


@dataclass(frozen=True)
class DirectoryManifest:
    listing: DirectoryListing
    scan: DirectoryScan


@dataclass(frozen=True)
class SourceMetadata:
    """The schema of source.json. The field names are the stored keys; None is not stored."""

    name: str  # the dataset name: that of the directory or the descriptor file
    descriptor: Descriptor | None = None  # for a published dataset; stored without `addresses`
    listing: DirectoryListing | None = None  # for a directory: its images and label tables
    survey: DirectoryScan | None = None  # for a directory: its digests, errors and duplicates

    def save(self, directory: Path) -> None:
        with (directory / SOURCE_METADATA_FILE).open("w") as file:
            json.dump(self, file, default=_convert_to_json_object)

    @classmethod
    def load(cls, directory: Path) -> Self:
        stored = json.loads((directory / SOURCE_METADATA_FILE).read_bytes())
        if "descriptor" in stored:
            return cls(stored["name"], descriptor=Descriptor.model_validate(stored["descriptor"]))
        listing = DirectoryListing(**stored["listing"])
        return cls(stored["name"], listing=listing, survey=DirectoryScan(**stored["survey"]))


def save_manifest(
    directory: Path, dataset_name: str, manifest: PublishedManifest | DirectoryManifest
) -> None:
    """Write source.json into `directory`, and copy a published dataset's files there."""
    if isinstance(manifest, DirectoryManifest):
        metadata = SourceMetadata(dataset_name, listing=manifest.listing, survey=manifest.scan)
    else:
        metadata = SourceMetadata(dataset_name, descriptor=manifest.descriptor)
        for path in manifest.paths.values():
            shutil.copyfile(path, directory / path.name)
    metadata.save(directory)


def load_manifest(directory: Path) -> tuple[str, PublishedManifest | DirectoryManifest]:
    """Return the dataset name and the manifest that `save_manifest` wrote into `directory`."""
    metadata = SourceMetadata.load(directory)
    if metadata.listing and metadata.survey:
        return metadata.name, DirectoryManifest(metadata.listing, metadata.survey)
    assert metadata.descriptor
    paths = {role: directory / file.name for role, file in metadata.descriptor.files.items()}
    return metadata.name, PublishedManifest(metadata.descriptor, paths)


def _convert_to_json_object(record: Any) -> dict[str, Any]:
    if isinstance(record, Descriptor):
        # The URLs may contain a password, and they do not affect the content.
        return record.model_dump(exclude={"addresses"})
    # `dataclasses.asdict` would deep-copy lists that can have millions of entries.
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    return {name: value for name, value in values.items() if value is not None}
