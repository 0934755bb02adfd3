"""Run Keller Jordan's airbench94_muon.py on the packed CIFAR-10, and print its metrics as JSON.

Usage: python benchmarks/peers/airbench.py SCRIPT PACKED RUNS

SCRIPT is from a clone of KellerJordan/cifar10-airbench. On a GPU, it runs as published. On a CPU,
it runs in fp32 and uncompiled, with the pipeline's memory allocator settings.
"""

import json
import sys
import tempfile
import time
from contextlib import chdir, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.formats.packed_dataset import PackedDataset
from pipeline.utils.cpu import retain_freed_memory

CPU_SOURCE_REPLACEMENTS = {
    'torch.device("cuda")': '"cpu"',
    ".half()": ".float()",
    ".bfloat16()": ".float()",
    "@torch.compile": "",
    "torch.cuda.Event(enable_timing=True)": "CpuTimingEvent()",
    "torch.cuda.synchronize()": "",
    # The script does not time its evaluation after each epoch, and only the last one is reported.
    " val_acc = evaluate(": " val_acc = step == total_train_steps and evaluate(",
}
# Maps each key of the JSON output to the script's variable.
METRIC_VARIABLES = {"seconds": "time_seconds", "accuracy": "tta_val_acc", "single_view": "val_acc"}


class CpuTimingEvent:
    """A replacement for `torch.cuda.Event`."""

    def record(self) -> None:
        self.timestamp = time.perf_counter()

    def elapsed_time(self, end_event: "CpuTimingEvent") -> float:
        """Return the time until `end_event` in milliseconds."""
        return 1000 * (end_event.timestamp - self.timestamp)


def save_dataset(dataset: PackedDataset) -> None:
    """Write the script's cache files, so that it does not download CIFAR-10."""
    Path("cifar10").mkdir()
    for file_stem, split_names in (("train", ["train", "val"]), ("test", ["test"])):
        splits = [dataset.splits[name] for name in split_names]
        content = {
            "images": torch.tensor(np.concatenate([split.images for split in splits])),
            "labels": torch.tensor(np.concatenate([split.labels for split in splits])),
            "classes": dataset.classes,
        }
        torch.save(content, f"cifar10/{file_stem}.pt")


def patch_source_for_cpu(source_code: str) -> str:
    for old_text, new_text in CPU_SOURCE_REPLACEMENTS.items():
        if old_text not in source_code:
            sys.exit(
                f"SCRIPT does not contain {old_text!r}. "
                "Update CPU_SOURCE_REPLACEMENTS for this version of the script."
            )
        source_code = source_code.replace(old_text, new_text)
    return source_code


def import_source(source_code: str) -> Any:
    """Import `source_code` from a file, because `torch.compile` can only trace a real module."""
    Path("airbench94.py").write_text(source_code)
    sys.path.insert(0, str(Path.cwd()))
    return import_module("airbench94")


def run_airbench(source_code: str, run_count: int) -> list[dict[str, float]]:
    """Train `run_count` times, and return the final metrics of each run."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        source_code = patch_source_for_cpu(source_code)
    retain_freed_memory()
    airbench = import_source(source_code)
    runs = []

    def record_metrics(variables: dict[str, float], is_final_entry: bool) -> None:
        logged_names = ("epoch", *METRIC_VARIABLES.values())
        print({name: variables.get(name) for name in logged_names}, flush=True)
        if is_final_entry:
            runs.append({key: variables[name] for key, name in METRIC_VARIABLES.items()})

    airbench.print_training_details = record_metrics
    airbench.CpuTimingEvent = CpuTimingEvent
    model = airbench.CifarNet().to(device, memory_format=torch.channels_last)
    if device == "cuda":
        model.compile(mode="max-autotune")
    for run_index in range(run_count):
        torch.manual_seed(run_index)
        airbench.main(run_index, model)
    return runs


def main(script_path: Path, packed_directory: Path, run_count: int) -> None:
    source_code = script_path.read_text()
    dataset = PackedDataset.load(packed_directory)
    sys.argv[0] = __file__  # The script reads sys.argv[0], so the path must be valid after chdir.
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        chdir(temp_directory),
        redirect_stdout(sys.stderr),
    ):
        save_dataset(dataset)
        runs = run_airbench(source_code, run_count)
    print(json.dumps(runs))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
