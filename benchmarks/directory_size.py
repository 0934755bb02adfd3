"""Measure how the time and memory of fetch and preprocess scale with the number of images.

Usage: python benchmarks/directory_size.py DATA [RECIPE]

DATA/cifar10-png contains 60,000 files. The stages run on every tenth file, and then on all files.
"""

import sys
import tempfile
from pathlib import Path

from harness import ProjectClone, describe_machine, measure_resource_usage

SAMPLING_STRIDES = (10, 1)


def link_images(paths: list[Path], output_directory: Path) -> None:
    """Link each SPLIT/CLASS/NAME as CLASS/SPLIT-NAME, so that there are no predefined splits."""
    for path in paths:
        split_name, class_name, file_name = path.parts[-3:]
        class_directory = output_directory / class_name
        class_directory.mkdir(parents=True, exist_ok=True)
        (class_directory / f"{split_name}-{file_name}").symlink_to(path)


def main(data_directory: str, recipe: str = "auto") -> None:
    print(describe_machine())
    all_paths = sorted(Path(data_directory).resolve().glob("cifar10-png/*/*/*.png"))
    with tempfile.TemporaryDirectory() as temp_directory:
        project = ProjectClone(Path(temp_directory, "project"), Path(data_directory))
        for stride in SAMPLING_STRIDES:
            paths = all_paths[::stride]
            image_directory = Path(temp_directory, f"stride-{stride}")
            link_images(paths, image_directory)
            project.set_params(f"data.source={image_directory}", f"train.recipe={recipe}")
            for stage in ("fetch", "preprocess"):
                usage = measure_resource_usage(
                    sys.executable, "-m", "pipeline.stages", stage, cwd=project.directory
                )
                print(
                    f"{len(paths):,} images, {stage}: "
                    f"{usage.seconds:.1f} s, {usage.peak_megabytes:.0f} MB"
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
