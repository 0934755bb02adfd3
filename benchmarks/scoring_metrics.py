"""Metrics that are computed by running `pipeline score` and reading its output."""

import csv
import sys
from pathlib import Path
from statistics import mean

from harness import time_command


def build_score_command(
    model_path: Path, input_argument: Path | str, output_path: Path | str
) -> list[str]:
    """Return the command line. `input_argument` is an image, a directory or `--list=FILE`."""
    executable = Path(sys.executable).with_name("pipeline")
    command = [executable, "score", input_argument, "--model", model_path, "-o", output_path]
    command.append("--force")  # the peers write the same output file
    return [str(argument) for argument in command]


def score_images(
    model_path: Path, input_argument: Path | str, output_path: Path
) -> list[dict[str, str]]:
    """Run the scorer and return the rows of its CSV file."""
    time_command(*build_score_command(model_path, input_argument, output_path))
    return list(csv.DictReader(output_path.read_text().splitlines()))


def measure_unknown_fraction(model_path: Path, image_directory: Path, output_path: Path) -> float:
    rows = score_images(model_path, image_directory, output_path)
    return mean(row["status"] == "unknown" for row in rows)


def measure_fp32_agreement(
    model_directory: Path, input_argument: Path | str, output_path: Path
) -> float:
    """Return the fraction of images that model.onnx and model.fp32.onnx give the same label."""
    rows = score_images(model_directory / "model.onnx", input_argument, output_path)
    fp32_rows = score_images(model_directory / "model.fp32.onnx", input_argument, output_path)
    return mean(
        row["label"] == fp32_row["label"] for row, fp32_row in zip(rows, fp32_rows, strict=True)
    )
