"""ONNX Runtime's static quantizer, with the signature of the pipeline's `quantize_model`."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from pipeline.formats.packed_dataset import iterate_batches, sample_evenly

MAX_CALIBRATION_IMAGES = 256
MAX_CALIBRATION_VALUES = 1 << 24


class BatchReader(CalibrationDataReader):
    def __init__(self, images: np.ndarray) -> None:
        self._batches = iterate_batches(images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        batch = next(self._batches, None)
        return None if batch is None else {"images": np.array(batch)}


def quantize_model(model: onnx.ModelProto, images: np.ndarray) -> onnx.ModelProto:
    sample = sample_evenly(images, MAX_CALIBRATION_IMAGES, MAX_CALIBRATION_VALUES)
    with tempfile.TemporaryDirectory() as temp_directory:
        input_path = Path(temp_directory, "fp32.onnx")
        output_path = Path(temp_directory, "int8.onnx")
        onnx.save(model, input_path)
        quantize_static(
            input_path,
            output_path,
            BatchReader(sample),
            op_types_to_quantize=["Conv", "Relu", "MaxPool", "Add"],
            per_channel=True,
            reduce_range=True,  # 7-bit weights, as in the pipeline, for CPUs without VNNI
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
        )
        return onnx.load(output_path)
