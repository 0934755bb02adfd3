"""A scoring job: it chunks the inputs, reuses journaled results and sends the rest to workers."""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

from pipeline.images.decode import ImageSource
from pipeline.images.discovery import FileWalker
from pipeline.scoring.inputs import ScoringInput, expand_inputs, split_into_growing_chunks
from pipeline.scoring.journal import Journal
from pipeline.scoring.onnx_model import MIN_BATCH_SIZE
from pipeline.scoring.predictor import ChunkScorer, ImageLoader, LoadedImage, Predictor
from pipeline.scoring.results import (
    NOT_AN_IMAGE,
    ImageResult,
    Score,
    SerializedResult,
    create_error_result,
    deserialize_results,
)
from pipeline.scoring.summary import Summary
from pipeline.utils.progress import show_counter
from pipeline.utils.workers import CRASH_MESSAGE, WorkerPool

TARGET_CHUNK_VALUES = 1 << 20  # Pixel values in a chunk, after preprocessing.
CUDA_CHUNK_VALUES = 1 << 23  # A chunk is one inference call, and small calls leave a GPU idle.
MAX_CHUNK_SIZE = 512

# Maps chunks of image sources to chunks of results, lazily and in order.
ChunkExecutor = Callable[[Iterable[list[ImageSource]]], Iterator[list[SerializedResult]]]


class _PendingChunk(NamedTuple):
    inputs: list[ScoringInput]
    cached_results: dict[str, ImageResult]  # By path, from the journal.
    submitted_paths: list[str]  # The inputs that have no cached result.


@dataclass(frozen=True)
class ScoringJob:
    predictor: Predictor
    cluster_address: str | None
    min_inputs_for_workers: int  # Without a cluster, a smaller job runs in this process.
    progress_enabled: bool = False
    on_chunk_scored: Callable[[list[ScoringInput], list[Score]], None] | None = None

    def score_inputs(
        self, inputs: Iterable[Any], summary: Summary, journal: Journal | None = None
    ) -> Generator[Score, None, None]:
        """Yield a score per image in input order, and update `summary` and `journal`."""
        walker = FileWalker()
        remaining_inputs = expand_inputs(inputs, walker)
        first_inputs = list(islice(remaining_inputs, self.min_inputs_for_workers))
        is_small_job = len(first_inputs) < self.min_inputs_for_workers
        all_inputs = chain(first_inputs, remaining_inputs)
        # The executor reads several chunks ahead of the results that it has yielded.
        pending_chunks: deque[_PendingChunk] = deque()

        def generate_uncached_sources() -> Iterator[list[ImageSource]]:
            for chunk in split_into_growing_chunks(all_inputs, self._max_chunk_size):
                cached = journal.load_results([item.path for item in chunk]) if journal else {}
                uncached = [item for item in chunk if item.path not in cached] if cached else chunk
                submitted_paths = [item.path for item in uncached]
                pending_chunks.append(_PendingChunk(chunk, cached, submitted_paths))
                yield [item.source for item in uncached]

        with ExitStack() as stack:
            execute_chunks = self._start_executor(stack, is_small_job)
            counter = show_counter("Scored", quiet=not self.progress_enabled)
            report_progress = stack.enter_context(counter)
            for serialized_results in execute_chunks(generate_uncached_sources()):
                results = deserialize_results(serialized_results)
                pending = pending_chunks.popleft()
                new_results = dict(zip(pending.submitted_paths, results, strict=True))
                if journal:
                    journal.append_results(new_results)
                scores = _create_scores(pending.inputs, pending.cached_results | new_results)
                summary.add_scores(scores)
                summary.reused_count += len(pending.cached_results)
                summary.skipped_count += len(pending.inputs) - len(scores)
                if self.on_chunk_scored:
                    self.on_chunk_scored(pending.inputs, scores)
                report_progress(len(scores))
                yield from scores
        if journal:
            journal.commit_results()
        summary.skipped_count += walker.hidden_count

    @property
    def _max_chunk_size(self) -> int:
        """A multiple of MIN_BATCH_SIZE, so that a chunk consists of full batches."""
        model = self.predictor.model
        value_count = CUDA_CHUNK_VALUES if model.device == "cuda" else TARGET_CHUNK_VALUES
        image_count = value_count // math.prod(model.metadata.input.shape)
        batch_count = max(image_count // MIN_BATCH_SIZE, 1)
        return min(batch_count * MIN_BATCH_SIZE, MAX_CHUNK_SIZE)

    def _start_executor(self, stack: ExitStack, is_small_job: bool) -> ChunkExecutor:
        """Return the executor for this job. Closing `stack` stops its workers."""
        predictor = self.predictor
        image_loader = ImageLoader(predictor.model.metadata.input, os.getcwd())
        chunk_scorer = ChunkScorer(image_loader, predictor)
        backend = None
        if self.cluster_address:
            from pipeline.scoring.dask_pool import DaskBackend

            backend = DaskBackend(self.cluster_address, chunk_scorer)
        elif is_small_job:
            return lambda chunks: map(chunk_scorer, chunks)
        elif predictor.model.device != "cpu":
            # The workers only load images, and this process runs the model on the GPU.
            loader_pool = stack.enter_context(WorkerPool(image_loader, _create_load_error))
            return lambda chunks: map(predictor, loader_pool.map(chunks))
        pool = stack.enter_context(WorkerPool(chunk_scorer, _create_crash_error_result, backend))
        return pool.map


def _create_scores(inputs: list[ScoringInput], results: dict[str, ImageResult]) -> list[Score]:
    """Return the score of each input, except for optional inputs that are not images."""
    return [
        results[item.path].to_score(item.path)
        for item in inputs
        if item.is_required or results[item.path].file_signature != NOT_AN_IMAGE
    ]


def _create_load_error(_source: ImageSource) -> LoadedImage:
    return LoadedImage(file_signature="", image=None, detail=CRASH_MESSAGE)


def _create_crash_error_result(_source: ImageSource) -> SerializedResult:
    return create_error_result(CRASH_MESSAGE)
