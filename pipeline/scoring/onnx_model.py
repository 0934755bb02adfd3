"""Batched inference on an exported model with ONNX Runtime."""

import math
import sys
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from pipeline.formats.model_metadata import ModelMetadata
from pipeline.images.spec import Pixels
from pipeline.utils.cpu import count_usable_cores
from pipeline.utils.errors import PipelineError

EXECUTION_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
LOG_SEVERITY_ERROR = 3

# The number of pixel values in a batch. On a CPU, the activations should fit in the cache.
CPU_BATCH_VALUES_PER_THREAD = 1 << 15
GPU_BATCH_VALUES = 1 << 24
ASSUMED_THREAD_COUNT = 8  # Determines the batch size when `thread_count` is 0.
MIN_BATCH_SIZE = 8  # Smaller batches are inefficient, because each one reads all the weights.


class ModelOutputs(NamedTuple):
    probabilities: NDArray[np.float32]  # [image count, class count]
    novelty: NDArray[np.float32]  # [image count]: the distance from the training images.


class OnnxModel:
    """An inference session and the metadata of its model file."""

    def __init__(
        self, content: bytes, name: str = "The model", thread_count: int = 0, device: str = "cpu"
    ) -> None:
        """Open a serialized model. Errors use `name`. A `thread_count` of 0 uses all cores."""
        self.content = content
        self.name = name
        self.device = device
        self._thread_count = thread_count
        self._session = self._create_session()
        self._input_name = self._session.get_inputs()[0].name
        self.metadata = self._read_metadata()
        self._batch_size = self._compute_batch_size()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the constructor arguments, because a session cannot be pickled."""
        return OnnxModel, (self.content, self.name, self._thread_count, self.device)

    def predict_images(self, images: Pixels) -> ModelOutputs:
        """Run the model on preprocessed images, in batches."""
        image_count = len(images)
        outputs = ModelOutputs(
            probabilities=np.empty((image_count, len(self.metadata.classes)), np.float32),
            novelty=np.zeros(image_count, np.float32),
        )
        for start in range(0, image_count, self._batch_size):
            rows = slice(start, start + self._batch_size)
            batch_outputs = self._session.run(None, {self._input_name: images[rows]})
            # A model of format version 1 has no novelty output, so its novelty remains zero.
            for output, batch_output in zip(outputs, batch_outputs, strict=False):
                output[rows] = batch_output
        return outputs

    def _create_session(self) -> Any:
        if self.device not in EXECUTION_PROVIDERS:
            raise PipelineError(f"device must be cpu or cuda, got {self.device}.")
        provider = EXECUTION_PROVIDERS[self.device]
        if provider not in onnxruntime.get_available_providers():
            raise PipelineError(
                "The installed ONNX Runtime does not support CUDA. "
                "Replace the onnxruntime package with onnxruntime-gpu."
            )
        if self.device == "cuda":  # pip installs the CUDA libraries outside the loader's path.
            with redirect_stdout(sys.stderr):  # It prints warnings, and stdout may carry the rows.
                onnxruntime.preload_dlls()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._thread_count or count_usable_cores()
        options.log_severity_level = LOG_SEVERITY_ERROR
        # A busy-waiting thread starves any other process on its core.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            session = onnxruntime.InferenceSession(
                self.content, options, [provider], enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's exceptions have no narrower base class.
            raise PipelineError(
                f"{self.name} cannot be opened as an ONNX model: {error}"
            ) from error
        if session.get_providers()[0] != provider:  # The session fell back to the CPU.
            raise PipelineError("CUDA failed to initialize. See ONNX Runtime's message above.")
        return session

    def _read_metadata(self) -> ModelMetadata:
        try:
            properties = self._session.get_modelmeta().custom_metadata_map
            metadata = ModelMetadata.from_onnx_properties(properties)
        except ValueError as error:
            raise PipelineError(f"{self.name} cannot be used: {error}.") from error
        output_size = self._session.get_outputs()[0].shape[-1]  # Not an int if it is dynamic.
        if isinstance(output_size, int) and output_size != len(metadata.classes):
            raise PipelineError(
                f"{self.name} cannot be used: its metadata should name {output_size} classes, "
                f"one per output probability, but names {len(metadata.classes)}."
            )
        return metadata

    def _compute_batch_size(self) -> int:
        if self.device == "cuda":
            value_count = GPU_BATCH_VALUES
        else:
            value_count = CPU_BATCH_VALUES_PER_THREAD * (self._thread_count or ASSUMED_THREAD_COUNT)
        return max(MIN_BATCH_SIZE, value_count // math.prod(self.metadata.input.shape))
