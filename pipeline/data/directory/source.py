"""The `DataSource` for a user's image directory."""

import heapq
import logging
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from pipeline.data.directory.label_coverage import MIN_LABELED_FRACTION
from pipeline.data.directory.labels import extract_match, find_labels
from pipeline.data.directory.listing import DirectoryListing, DirectoryScan
from pipeline.data.directory.split_assignment import ImageRecord, assign_splits
from pipeline.data.directory.split_checks import check_split_sizes
from pipeline.data.holdout import SPLIT_DISPLAY_NAMES, SplitConfig
from pipeline.formats.data_check import DataCheck, ImageIssue
from pipeline.formats.packed_dataset import SPLITS, SplitStream, compute_image_ids
from pipeline.images.decode import UnreadableImageError, read_image
from pipeline.images.ink.color_detection import INK_DETECTION_SPEC, has_color_defined_classes
from pipeline.images.ink.detection import SAMPLE_SIZE, is_ink_dataset
from pipeline.images.preprocess import preprocess_images
from pipeline.images.spec import FitMode, InputSpec, Pixels
from pipeline.utils.errors import PipelineError
from pipeline.utils.progress import show_progress
from pipeline.utils.workers import CRASH_MESSAGE, WorkerPool, split_into_chunks

logger = logging.getLogger(__name__)

FILES_PER_CHUNK = 32


class _PreprocessedFile(NamedTuple):
    image: Pixels | None  # None if the file is unreadable
    detail: str  # the error message or the ink warning, if any


class DirectorySource:
    """A directory of labeled images. `scan` may be None unless `create_streams` is called.

    `label_source` and `group_pattern` are the values of data.labels and data.group.
    """

    def __init__(
        self,
        listing: DirectoryListing,
        scan: DirectoryScan | None,
        label_source: str = "auto",
        group_pattern: str | None = None,
        min_labeled_fraction: float = MIN_LABELED_FRACTION,
    ) -> None:
        self.listing = listing
        self._scan = scan
        self._group_pattern = group_pattern
        self._labels = find_labels(listing, label_source, min_labeled_fraction)
        self.classes = self._labels.classes
        self.data_check = DataCheck()

    @cached_property
    def default_fit_mode(self) -> FitMode:
        if not is_ink_dataset(self._read_sample_images(range(len(self.listing.paths)))):
            return "stretch"
        indices_by_class = defaultdict(list)
        for index, class_name in enumerate(self._labels.class_names):
            if self._labels.splits[index] not in ("test", None):
                indices_by_class[class_name].append(index)
        needs_color = has_color_defined_classes(
            self.classes,
            lambda label: self._read_sample_images(indices_by_class[self.classes[label]]),
        )
        return "stretch" if needs_color else "ink"

    def select_default_recipe(self, fit: FitMode | None) -> str:
        # The selection ignores the available hardware, which DVC cannot track.
        return "digits" if (fit or self.default_fit_mode) == "ink" else "photos"

    def create_streams(self, spec: InputSpec, split_config: SplitConfig) -> dict[str, SplitStream]:
        """Return a stream per split, and record skipped images and duplicates in `data_check`."""
        images = self._collect_usable_images()
        records = list(images.values())
        assignments = assign_splits(records, split_config)
        check_split_sizes(self.classes, records, assignments, split_config)

        indices_by_split: dict[str, list[int]] = {split: [] for split in SPLITS}
        for index, assignment in zip(images, assignments, strict=True):
            if assignment in SPLITS:
                indices_by_split[assignment].append(index)
            else:
                self.data_check.left_out.append(self._create_issue(index, assignment))
        self._record_duplicates(images, indices_by_split)

        streams = {}
        for split, indices in indices_by_split.items():
            digests = [] if split == "train" else [images[index].digest for index in indices]
            streams[split] = SplitStream(
                batches=self._generate_batches(indices, split, spec),
                labels=np.array([images[index].label for index in indices], np.int64),
                ids=compute_image_ids(digests),
                paths=[self._get_image_path(index) for index in indices],
            )
        return streams

    def _read_sample_images(self, indices: Iterable[int]) -> Iterator[Pixels]:
        """Yield a deterministic sample: the readable images with the lowest path checksums."""
        paths = self.listing.paths
        if scan := self._scan:
            indices = (index for index in indices if not scan.problems[index])
        sample_indices = heapq.nsmallest(
            SAMPLE_SIZE, indices, key=lambda index: zlib.crc32(ascii(paths[index]).encode())
        )
        for index in sample_indices:
            with suppress(UnreadableImageError):
                yield read_image(self._get_image_path(index), INK_DETECTION_SPEC)

    def _collect_usable_images(self) -> dict[int, ImageRecord]:
        """Return the readable, labeled images by listing index; add the others to `data_check`."""
        scan = self._scan
        assert scan
        label_by_name = {name: label for label, name in enumerate(self.classes)}
        left_out = self.data_check.left_out
        images = {}
        for index, class_name in enumerate(self._labels.class_names):
            predefined_split = self._labels.splits[index]
            if error_message := scan.problems[index]:
                self.data_check.unreadable.append(self._create_issue(index, error_message))
            elif predefined_split is None:
                left_out.append(self._create_issue(index, "not in a split directory"))
            elif not class_name:
                left_out.append(self._create_issue(index, self._labels.unlabeled_reason))
            else:
                images[index] = ImageRecord(
                    label=label_by_name[class_name],
                    digest=scan.digests[index],
                    canonical_digest=scan.digests[scan.originals[index]],
                    group=self._extract_group(index),
                    predefined_split=predefined_split,
                )
        left_out.extend(self._labels.unmatched_rows)
        if self._group_pattern:
            self._check_groups(images.values())
        return images

    def _extract_group(self, index: int) -> str:
        if not self._group_pattern:
            return ""
        return extract_match(self._group_pattern, self.listing.paths[index]).lower()

    def _check_groups(self, images: Iterable[ImageRecord]) -> None:
        """Log the number of groups, or raise PipelineError if there is none."""
        group_sizes = Counter(image.group for image in images)
        ungrouped_count = group_sizes.pop("", 0)
        if not group_sizes:
            raise PipelineError(
                f"params.yaml: data.group: the pattern {self._group_pattern} matches no path, "
                f"such as {self.listing.paths[0]}"
            )
        logger.info(
            f"data.group matches {len(group_sizes):,} groups; "
            f"{ungrouped_count:,} images have no group."
        )

    def _record_duplicates(
        self, images: dict[int, ImageRecord], indices_by_split: dict[str, list[int]]
    ) -> None:
        split_by_index = {
            index: split for split, indices in indices_by_split.items() for index in indices
        }
        indices_by_original = defaultdict(list)
        for index, image in images.items():
            indices_by_original[image.canonical_digest].append(index)
        for indices in indices_by_original.values():
            if len(indices) < 2:
                continue
            is_identical = len({images[index].digest for index in indices}) == 1
            detail = "the same file" if is_identical else "resized or saved again"
            issues = [
                self._create_issue(index, detail, split_by_index.get(index, ""))
                for index in indices
            ]
            self.data_check.families.append(issues)

    def _generate_batches(
        self, indices: list[int], split: str, spec: InputSpec
    ) -> Iterator[Pixels]:
        """Yield the preprocessed images, and record their ink warnings in `data_check`."""
        if not indices:
            return
        chunks = split_into_chunks(map(self._get_image_path, indices), FILES_PER_CHUNK)
        crash_result = _PreprocessedFile(None, CRASH_MESSAGE)
        description = f"Preprocessing {SPLIT_DISPLAY_NAMES[split]} images"
        with (
            WorkerPool(partial(_preprocess_files, spec), lambda _: crash_result) as pool,
            show_progress(description, len(indices)) as update_progress,
        ):
            completed_count = 0
            for results in pool.map(chunks):
                batch = np.empty((len(results), *spec.shape), np.uint8)
                for row, result in enumerate(results):
                    index = indices[completed_count + row]
                    if result.image is None:
                        raise PipelineError(
                            f"{self._get_image_path(index)} has become unreadable since the fetch "
                            f"stage: {result.detail}. Run `dvc repro` again."
                        )
                    if result.detail:
                        issue = self._create_issue(index, result.detail, split)
                        self.data_check.doubtful.append(issue)
                    batch[row] = result.image
                yield batch
                completed_count += len(results)
                update_progress(completed_count, "")

    def _get_image_path(self, index: int) -> str:
        return self.listing.get_full_path(self.listing.paths[index])

    def _create_issue(self, index: int, detail: str, split: str = "") -> ImageIssue:
        class_name = self._labels.class_names[index]
        return ImageIssue(self._get_image_path(index), class_name, split, detail)


def _preprocess_files(spec: InputSpec, paths: list[str]) -> list[_PreprocessedFile]:
    results = []
    for path in paths:
        try:
            batch = preprocess_images([read_image(path, spec)], spec)
            results.append(_PreprocessedFile(batch.images[0], batch.warnings.get(0, "")))
        except UnreadableImageError as error:
            results.append(_PreprocessedFile(None, str(error)))
    return results
