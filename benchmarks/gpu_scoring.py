"""Time scoring on CUDA beside its two parts: decoding alone and inference alone.

Usage: gpu_scoring.py MODEL DIRECTORY [DEVICE]. It prints JSON. It does not import torch, so it also
checks that the scorer finds the CUDA libraries by itself.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from pipeline import Scorer
from pipeline.scoring.model_loader import load_model
from pipeline.scoring.predictor import ImageLoader, LoadedImage
from pipeline.utils.workers import CRASH_MESSAGE, WorkerPool, split_into_chunks

IMAGE_COUNT = 12_000
CHUNK_SIZE = 16
INFERENCE_BATCH_SIZE = 192


def measure_seconds(function: Callable[[], Any]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_scoring(model_path: Path, directory: Path, device: str) -> dict[str, float]:
    distinct_paths = sorted(str(path) for path in directory.rglob("*.jpg"))
    paths = list(islice(cycle(distinct_paths), IMAGE_COUNT))
    scorer = Scorer(model_path, device=device)
    loader = ImageLoader(scorer.model.metadata.input, os.getcwd())
    sample = np.array([item.image for item in loader(paths[:INFERENCE_BATCH_SIZE])])
    labels = scorer.model.predict_images(sample).probabilities.argmax(
        1
    )  # also warms up the session
    cpu_labels = load_model(model_path).predict_images(sample).probabilities.argmax(1)

    def decode_images() -> None:
        chunks = split_into_chunks(paths, CHUNK_SIZE)
        with WorkerPool(loader, lambda _: LoadedImage("", None, CRASH_MESSAGE)) as workers:
            for _ in workers.map(chunks):
                pass

    def run_inference() -> None:
        for start in range(0, len(paths), len(sample)):
            scorer.model.predict_images(sample[: len(paths) - start])

    return {
        "decoding": measure_seconds(decode_images),
        "inference": measure_seconds(run_inference),
        "scoring": measure_seconds(lambda: list(scorer.score(paths))),
        "cpu_agreement": float((labels == cpu_labels).mean()),
    }


if __name__ == "__main__":
    model_argument, directory_argument, *device_argument = sys.argv[1:]
    device_name = device_argument[0] if device_argument else "cuda"
    print(json.dumps(measure_scoring(Path(model_argument), Path(directory_argument), device_name)))
