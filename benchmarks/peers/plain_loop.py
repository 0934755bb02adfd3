"""Score a directory with Pillow and one default ONNX Runtime session, in batches of 64.

Usage: python benchmarks/peers/plain_loop.py MODEL DIRECTORY OUTPUT
"""

import csv
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

BATCH_SIZE = 64


def main(model_path: str, image_directory: str, output_path: str) -> None:
    session = onnxruntime.InferenceSession(model_path, providers=["CPUExecutionProvider"])
    _, height, width, channel_count = session.get_inputs()[0].shape
    mode = "RGB" if channel_count == 3 else "L"
    paths = sorted(str(path) for path in Path(image_directory).rglob("*.*"))
    with open(output_path, "w", newline="") as output_file:
        for start_index in range(0, len(paths), BATCH_SIZE):
            batch_paths = paths[start_index : start_index + BATCH_SIZE]
            images = [
                np.asarray(Image.open(path).convert(mode).resize((width, height), Image.BILINEAR))
                for path in batch_paths
            ]
            batch = np.stack(images).reshape(-1, height, width, channel_count)
            probabilities = session.run(None, {"images": batch})[0]
            rows = zip(batch_paths, probabilities.argmax(1), probabilities.max(1), strict=True)
            csv.writer(output_file).writerows(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
