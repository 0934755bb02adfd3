"""Write stored/<commit>/ with the code of a released commit.

    RELEASED/.venv/bin/python tests/compatibility/generate_fixtures.py RELEASED

RELEASED is a checkout of that commit. Add the commit to RELEASES in helpers.py afterwards, and
never regenerate or edit the files of an earlier release.

MLflow stores absolute paths, so the code is cloned to /tmp/release and runs in /tmp/project.
Neither directory may exist; both are deleted at the end.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from PIL import Image, ImageDraw

STORED_DIRECTORY = Path(__file__).resolve().parent / "stored"
RELEASE_DIRECTORY = Path("/tmp/release")
PROJECT_DIRECTORY = Path("/tmp/project")
CLASSES = ("circle", "cross", "triangle")
STAGES = ("fetch", "preprocess", "train", "evaluate", "export")
IMAGE_SIZE = 32

# views and loss_goal add the single-view metrics and the stopped_by tag to the run.
RGB_RECIPE = """\
description: A small network for synthetic shapes
input: {size: 16, channels: 3, fit: stretch}
views: 2
network:
  - {layer: conv, filters: 8, padding: 1, bias: false}
  - batch_norm
  - relu
  - max_pool
  - {layer: conv, filters: 16, padding: 1, bias: false}
  - batch_norm
  - relu
  - global_max_pool
training:
  epochs: 40
  batch_size: 64
  lr: 0.01
  loss_goal: 0.1
  augment: {flip: true}
"""
INK_RECIPE = """\
description: A small network for synthetic shapes, with ink preprocessing
input: {size: 28, channels: 1, fit: ink}
network:
  - {layer: conv, filters: 8, kernel: 5, stride: 2, bias: false}
  - batch_norm
  - relu
  - {layer: conv, filters: 8, stride: 2, bias: false}
  - batch_norm
  - relu
  - max_pool
training: {epochs: 8, batch_size: 64, lr: 0.005}
"""


def draw_shape(class_name, generator):
    background = tuple(generator.randrange(200, 256, 8) for _ in range(3))
    color = tuple(generator.randrange(0, 112, 16) for _ in range(3))
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), background)
    left = generator.randint(2, 9)
    top = generator.randint(2, 9)
    right = generator.randint(22, 29)
    bottom = generator.randint(22, 29)
    center = (left + right) // 2
    draw = ImageDraw.Draw(image)
    if class_name == "circle":
        draw.ellipse((left, top, right, bottom), outline=color, width=2)
    elif class_name == "cross":
        draw.line((left, top, right, bottom), color, 2)
        draw.line((left, bottom, right, top), color, 2)
    else:
        draw.line((left, bottom, center, top, right, bottom, left, bottom), color, 2)
    return image


def write_shapes(directory, count_per_class, seed, suffix):
    generator = random.Random(seed)
    for class_name in CLASSES:
        (directory / class_name).mkdir(parents=True)
        for index in range(count_per_class):
            path = directory / class_name / f"{class_name}-{index}{suffix}"
            draw_shape(class_name, generator).save(path)


def write_scoring_images(directory):
    write_shapes(directory, count_per_class=6, seed=2, suffix=".png")
    generator = random.Random(3)
    circle = draw_shape("circle", generator)
    cross = draw_shape("cross", generator)
    circle.resize((96, 80)).save(directory / "circle/enlarged.jpg")
    Image.blend(circle, cross, 0.5).save(directory / "blend.png")
    Image.new("RGB", circle.size, "white").save(directory / "blank.png")
    Image.frombytes("RGB", (16, 16), generator.randbytes(16 * 16 * 3)).save(directory / "noise.png")
    (directory / "empty.png").touch()


def run_python(*arguments, **variables):
    environment = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}",
        "HOME": str(RELEASE_DIRECTORY / "home"),
        "USER": "user",
        "PYTHONPATH": str(RELEASE_DIRECTORY),
        "PYTHONDONTWRITEBYTECODE": "1",
        "OMP_NUM_THREADS": "1",
        "DVC_NO_ANALYTICS": "1",
        "GIT_AUTHOR_NAME": "user",
        "GIT_AUTHOR_EMAIL": "user@example.org",
        "GIT_COMMITTER_NAME": "user",
        "GIT_COMMITTER_EMAIL": "user@example.org",
    }
    command = [sys.executable, "-m", *map(str, arguments)]
    subprocess.run(command, cwd=PROJECT_DIRECTORY, env=environment | variables, check=True)


def reset_owner(member):
    member.uid = 0
    member.gid = 0
    member.uname = ""
    member.gname = ""
    member.mtime = 0
    return member


def write_archive(path, names):
    with tarfile.open(path, "w:xz", preset=9) as archive:
        for name in names:
            archive.add(PROJECT_DIRECTORY / name, name, filter=reset_owner)


def write_scores(model, output, *options):
    run_python("pipeline", "score", "images", "--model", model, "--output", output, *options)


def write_ink_model(output_directory):
    """Write a model and its scores, using only the features that format version 1 had."""
    (PROJECT_DIRECTORY / "recipes").mkdir(parents=True)
    (PROJECT_DIRECTORY / "recipes/ink.yaml").write_text(INK_RECIPE)
    params = {"seed": 0, "data": {"source": "data/shapes"}, "train": {"recipe": "ink"}}
    (PROJECT_DIRECTORY / "params.yaml").write_text(json.dumps(params))
    write_shapes(PROJECT_DIRECTORY / "data/shapes", count_per_class=100, seed=0, suffix=".bmp")
    for stage in STAGES:
        run_python("pipeline.stages", stage)
    shutil.copy(PROJECT_DIRECTORY / "artifacts/model.fp32.onnx", output_directory / "ink.onnx")
    write_scoring_images(PROJECT_DIRECTORY / "images")
    write_archive(output_directory / "images.tar.xz", ["images"])
    write_scores(output_directory / "ink.onnx", output_directory / "ink.csv")


def create_project():
    """Run `pipeline init`, and replace the starter digits with synthetic images."""
    PROJECT_DIRECTORY.mkdir()
    run_python("pipeline", "init", ".")
    shutil.rmtree(PROJECT_DIRECTORY / "data")
    source = PROJECT_DIRECTORY / "data/shapes"
    write_shapes(source / "train", count_per_class=220, seed=0, suffix=".bmp")
    write_shapes(source / "test", count_per_class=15, seed=1, suffix=".bmp")
    # A duplicate across the splits adds the accuracy_without_copies metric.
    shutil.copy(source / "train/cross/cross-0.bmp", source / "test/cross/duplicate.bmp")
    run_python("dvc", "add", "data")
    (PROJECT_DIRECTORY / "recipes/shapes.yaml").write_text(RGB_RECIPE)
    params_path = PROJECT_DIRECTORY / "params.yaml"
    params = params_path.read_text()
    params = params.replace("source: datasets/mnist-5k.yaml", "source: data/shapes")
    params_path.write_text(params.replace("recipe: auto", "recipe: shapes"))
    write_scoring_images(PROJECT_DIRECTORY / "images")


def write_project_files(output_directory):
    """Train and promote two models. The second is the champion, and stays in artifacts/."""
    params = (PROJECT_DIRECTORY / "params.yaml").read_text()
    run_python("dvc", "exp", "run", "--name", "first", "-S", "seed=1")
    run_python("pipeline", "promote")
    (PROJECT_DIRECTORY / "params.yaml").write_text(params)
    run_python("dvc", "repro")
    run_python("pipeline", "promote", "--force")
    run_python("pipeline", "score", "images", "--accuracy", "--log", "--output", "logged.csv")
    write_scores("models:/shapes/1", output_directory / "previous-champion.csv")
    configuration = [".dvc/config", ".dvc/.gitignore", ".dvcignore", ".gitattributes", ".gitignore"]
    pipeline_files = ["dvc.yaml", "dvc.lock", "params.yaml", "data.dvc"]
    directories = ["data", "datasets", "networks", "recipes"]
    write_archive(output_directory / "project.tar.xz", configuration + pipeline_files + directories)


def write_score_files(output_directory):
    options = ("--top", "3", "--probabilities")
    for precision, name in (("fp32", "model.fp32.onnx"), ("int8", "model.onnx")):
        model = output_directory / f"{precision}.onnx"
        shutil.copy(PROJECT_DIRECTORY / "artifacts" / name, model)
        write_scores(model, model.with_suffix(".csv"), *options)
    model = output_directory / "fp32.onnx"
    write_scores(model, model.with_suffix(".jsonl"), *options)
    write_scores(model, model.with_suffix(".parquet"), *options)
    # The second job indexes the rows of the first, so both tables of the journal have rows.
    for source in ("images/circle", "images"):
        arguments = ("--model", model, "--output", "scores.csv", "--update", *options)
        run_python("pipeline", "score", source, *arguments)
    write_archive(output_directory / "journal.tar.xz", [".scores.csv.journal"])


def write_outbox_entry():
    """Export while the store cannot be opened."""
    (PROJECT_DIRECTORY / "corrupt.db").write_text("This is not an SQLite database.")
    run_python("pipeline.stages", "export", MLFLOW_TRACKING_URI="sqlite:///corrupt.db")


def write_run_archives(output_directory):
    """Archive the MLflow store, artifacts/ and the outbox.

    The last two repeat the files of the champion's run. In one archive, xz stores them once.
    """
    model = (PROJECT_DIRECTORY / "artifacts/model.onnx").read_bytes()
    for path in PROJECT_DIRECTORY.glob("mlartifacts/*/artifacts/model.onnx"):
        run_directory = path.parents[1].relative_to(PROJECT_DIRECTORY).as_posix()
        if path.read_bytes() == model:
            names = [run_directory, "artifacts", ".pipeline/outbox"]
            write_archive(output_directory / "champion-run.tar.xz", names)
        else:
            write_archive(output_directory / "previous-run.tar.xz", [run_directory])
    write_archive(output_directory / "registry.tar.xz", ["mlflow.db", "mlartifacts/models"])


def main():
    parser = argparse.ArgumentParser(description="Write stored/<commit>/ with a release's code.")
    parser.add_argument("checkout", type=Path, help="a checkout of the released commit")
    parser.add_argument(
        "--model-only", action="store_true", help="for a commit that released only model files"
    )
    arguments = parser.parse_args()
    for directory in (RELEASE_DIRECTORY, PROJECT_DIRECTORY):
        if directory.exists():
            parser.error(f"{directory} already exists")
    command = ["git", "-C", arguments.checkout, "rev-parse", "--short=7", "HEAD"]
    output_directory = STORED_DIRECTORY / subprocess.check_output(command, text=True).strip()
    output_directory.mkdir(parents=True)
    try:
        command = ["git", "clone", "--quiet", arguments.checkout, RELEASE_DIRECTORY]
        subprocess.run(command, check=True)
        write_ink_model(output_directory)
        if not arguments.model_only:
            shutil.rmtree(PROJECT_DIRECTORY)
            create_project()
            write_project_files(output_directory)
            write_score_files(output_directory)
            write_outbox_entry()
            write_run_archives(output_directory)
    finally:
        shutil.rmtree(PROJECT_DIRECTORY, ignore_errors=True)
        shutil.rmtree(RELEASE_DIRECTORY, ignore_errors=True)


if __name__ == "__main__":
    main()
