"""The work done on each chunk of images: decoding, preprocessing, inference and thresholds."""

import os
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.images.decode import ImageSource, NotAnImageError, UnreadableImageError, read_image
from pipeline.images.preprocess import preprocess_images
from pipeline.images.spec import InputSpec, Pixels
from pipeline.scoring.onnx_model import OnnxModel
from pipeline.scoring.results import (
    NOT_AN_IMAGE,
    RunnersUp,
    SerializedResult,
    Status,
    create_error_result,
    get_file_signature,
)

# Decoded images are buffered up to this total size, then preprocessed as one batch.
MAX_BUFFERED_BYTES = 1 << 21


class LoadedImage(NamedTuple):
    file_signature: str
    image: Pixels | None  # The preprocessed pixels, or None if decoding failed.
    detail: str  # The decoding error or the preprocessing warning, if there is one.


@dataclass(frozen=True)
class ImageLoader:
    """A callable that decodes and preprocesses a chunk of images."""

    spec: InputSpec
    # The base of relative paths. A cluster worker has a different working directory.
    client_directory: str

    def __call__(self, sources: list[ImageSource]) -> list[LoadedImage]:
        needs_base_directory = os.getcwd() != self.client_directory
        last_index = len(sources) - 1
        loaded_images: dict[int, LoadedImage] = {}
        file_signatures = [""] * len(sources)
        buffered_images: dict[int, Pixels] = {}
        buffered_bytes = 0
        for index, source in enumerate(sources):
            if isinstance(source, str):
                if needs_base_directory:
                    source = os.path.join(self.client_directory, source)
                # Before decoding, so that a later job detects a change made during the read.
                file_signatures[index] = get_file_signature(source)
            try:
                pixels = read_image(source, self.spec)
            except UnreadableImageError as error:
                loaded_images[index] = _create_unreadable_image(error)
            else:
                buffered_images[index] = pixels
                buffered_bytes += pixels.size
            if buffered_images and (buffered_bytes > MAX_BUFFERED_BYTES or index == last_index):
                loaded_images |= self._preprocess_buffer(buffered_images, file_signatures)
                buffered_images = {}
                buffered_bytes = 0
        return [loaded_images[index] for index in range(len(sources))]

    def _preprocess_buffer(
        self, images_by_index: dict[int, Pixels], file_signatures: list[str]
    ) -> dict[int, LoadedImage]:
        images, warnings = preprocess_images(list(images_by_index.values()), self.spec)
        return {
            index: LoadedImage(file_signatures[index], image, warnings.get(row, ""))
            for row, (index, image) in enumerate(zip(images_by_index, images, strict=True))
        }


def _create_unreadable_image(error: UnreadableImageError) -> LoadedImage:
    # The message may quote a file name that is not valid UTF-8.
    error_message = str(error).encode(errors="replace").decode()
    file_signature = NOT_AN_IMAGE if isinstance(error, NotAnImageError) else ""
    return LoadedImage(file_signature, None, error_message)


@dataclass(frozen=True)
class Predictor:
    """A callable that runs the model on loaded images and assigns each a label and a status."""

    model: OnnxModel
    confidence_threshold: float
    top_k: int
    includes_probabilities: bool

    def __call__(self, loaded_images: list[LoadedImage]) -> list[SerializedResult]:
        classes = self.model.metadata.classes
        images = [loaded.image for loaded in loaded_images if loaded.image is not None]
        probabilities, novelty = self.model.predict_images(np.array(images, np.uint8))
        is_novel = (novelty > self._novelty_threshold).tolist()
        class_indices = probabilities.argmax(1).tolist()
        confidences = probabilities.max(1).tolist()

        results: list[SerializedResult] = []
        row = -1  # The index into the model's outputs, which omit unreadable images.
        for file_signature, image, detail in loaded_images:
            if image is None:
                results.append(create_error_result(detail, file_signature))
                continue
            row += 1
            if detail and not image.any():  # A prediction for a blank page would be meaningless.
                results.append((file_signature, "", None, "unknown", detail, (), ()))
                continue
            status: Status
            if detail or is_novel[row]:
                status = "unknown"
                detail = detail or "unlike the training images"
            elif confidences[row] >= self.confidence_threshold:
                status = "ok"
            else:
                status = "unsure"
                detail = "low confidence"
            result = (
                file_signature,
                classes[class_indices[row]],
                confidences[row],
                status,
                detail,
                self._rank_runners_up(probabilities[row]) if self.top_k > 1 else (),
                tuple(probabilities[row].tolist()) if self.includes_probabilities else (),
            )
            results.append(result)
        return results

    @property
    def _novelty_threshold(self) -> float:
        threshold = self.model.metadata.unknown_above
        return np.inf if threshold is None else threshold

    def _rank_runners_up(self, probabilities: NDArray[np.float32]) -> RunnersUp:
        classes = self.model.metadata.classes
        indices = np.argsort(-probabilities, kind="stable")[1 : self.top_k].tolist()
        return tuple([(classes[index], float(probabilities[index])) for index in indices])


@dataclass(frozen=True)
class ChunkScorer:
    """A callable that loads and classifies a chunk of images, usually in a worker process."""

    image_loader: ImageLoader
    predictor: Predictor

    def __call__(self, sources: list[ImageSource]) -> list[SerializedResult]:
        return self.predictor(self.image_loader(sources))
