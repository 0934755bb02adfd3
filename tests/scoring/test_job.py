"""Long scoring jobs: interruptions, crashes, updates, Dask clusters and the minimal install."""

import csv
import os
import random
import resource
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import psutil
import pytest

from pipeline import Scorer
from pipeline.scoring.scorer import JobFailed
from pipeline.utils.errors import PipelineError
from tests.scoring.support import write_previous_output
from tests.scratch_project import Project
from tests.support import ROOT, find_free_port, save_image, wait_until

pytestmark = pytest.mark.integration

RESUME_MESSAGE = "Rows reused from a previous job"


@pytest.fixture(scope="module")
def large_directory(tmp_path_factory, mnist_5k):
    """3,000 digits in seven subdirectories, and one empty file."""
    directory = tmp_path_factory.mktemp("large")
    train_split, _test_split = mnist_5k
    for index, image in enumerate(train_split.images[:3000]):
        # An enlarged image needs the full ink preprocessing, so the job is slow enough to kill.
        scale = 3 if index % 4 == 0 else 1
        save_image(directory / f"{index % 7}/{index}.png", image.repeat(scale, 0).repeat(scale, 1))
    (directory / "3/empty.png").touch()
    return directory


@pytest.fixture(scope="module")
def score_command(large_directory, model_file):
    return f"python -m pipeline score {large_directory} --model {model_file} --top 2 --output s.csv"


@pytest.fixture(scope="module")
def expected_csv(score_command, tmp_path_factory):
    """The output of an uninterrupted job."""
    directory = tmp_path_factory.mktemp("uninterrupted")
    Project(directory).run_command(score_command)
    return (directory / "s.csv").read_bytes()


def has_partial_output(directory):
    partial_path = directory / ".s.csv.partial"
    return partial_path.exists() and partial_path.stat().st_size > 0


def is_alive(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def test_killed_job_resumes_exactly_and_leaves_no_worker(score_command, expected_csv, tmp_path):
    write_previous_output(tmp_path / "s.csv")
    rng = random.Random(0)
    workers = []
    for _ in range(3):
        (tmp_path / ".s.csv.partial").unlink(missing_ok=True)
        with Project(tmp_path).start_command(score_command) as job:
            wait_until(lambda: has_partial_output(tmp_path))
            workers += psutil.Process(job.pid).children()
            time.sleep(rng.uniform(0, 0.05))
            job.kill()
        assert (tmp_path / "s.csv").read_bytes() in (b"previous", expected_csv)
    wait_until(lambda: not any(map(is_alive, workers)))
    assert RESUME_MESSAGE in Project(tmp_path).run_command(score_command)
    assert {path.name for path in tmp_path.iterdir()} == {"s.csv", ".s.csv.sha256"}
    assert (tmp_path / "s.csv").read_bytes() == expected_csv


def test_killed_worker_loses_no_row(score_command, expected_csv, tmp_path):
    with Project(tmp_path).start_command(score_command) as job:
        wait_until(lambda: has_partial_output(tmp_path))
        psutil.Process(job.pid).children()[0].kill()
        output, _ = job.communicate()
    assert "Traceback" not in output
    assert (tmp_path / "s.csv").read_bytes() == expected_csv


def test_job_fails_on_a_full_disk_and_then_resumes(score_command, expected_csv, tmp_path):
    with Project(tmp_path).start_command(score_command) as job:
        resource.prlimit(job.pid, resource.RLIMIT_FSIZE, (200_000, 200_000))
        output, _ = job.communicate()
    assert job.returncode == 1
    assert "Traceback" not in output
    assert not (tmp_path / "s.csv").exists()
    assert RESUME_MESSAGE in Project(tmp_path).run_command(score_command)
    assert (tmp_path / "s.csv").read_bytes() == expected_csv


def test_update_rescores_after_a_file_model_or_option_changes(
    large_directory, export_result, tmp_path
):
    directory = shutil.copytree(large_directory / "0", tmp_path / "images")
    model_path = tmp_path / "m.onnx"
    output = tmp_path / "s.csv"
    image_paths = sorted(directory.iterdir())
    modified_path, renamed_path = image_paths[:2]

    def count_reused_rows(model_bytes, **options):
        model_path.write_bytes(model_bytes)
        summary = Scorer(model_path, **options).write(directory, output=output, update=True)
        return summary.reused_count

    assert count_reused_rows(export_result.fp32_bytes) == 0
    # Change the content, but neither the size nor the modification time.
    original_stat = modified_path.stat()
    modified_path.write_bytes(modified_path.read_bytes()[:-30] + bytes(30))
    os.utime(modified_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    renamed_path.rename(directory / "new.png")
    assert count_reused_rows(export_result.fp32_bytes) == len(image_paths) - 2
    rows = csv.DictReader(output.read_text().splitlines())
    assert renamed_path.name not in {os.path.basename(row["path"]) for row in rows}
    assert count_reused_rows(export_result.model_bytes) == 0
    assert count_reused_rows(export_result.model_bytes, top=2) == 0


def test_update_rescores_after_the_decoding_code_changes(model_file, image_directory, tmp_path):
    shutil.copytree(ROOT / "pipeline", tmp_path / "pipeline")
    command = f"python -m pipeline score images --model {model_file} --output s.csv --update"
    project = Project(tmp_path)
    project.run_command(command)
    assert RESUME_MESSAGE in project.run_command(command)
    with (tmp_path / "pipeline/images/decode.py").open("a") as source_file:
        source_file.write("def read_image(source, spec): return np.zeros((9, 9, 1), np.uint8)\n")
    assert RESUME_MESSAGE not in project.run_command(command)
    assert ",ok," not in (tmp_path / "s.csv").read_text()


@pytest.mark.parametrize("library_name", ["PIL", "cv2", "numpy", "onnxruntime", "pi_heif"])
def test_update_rescores_after_a_library_upgrade(
    scorer, image_directory, tmp_path, monkeypatch, library_name
):
    options = {"output": tmp_path / "s.csv", "update": True}
    scorer.write(image_directory, **options)
    assert scorer.write(image_directory, **options).reused_count == 3
    monkeypatch.setattr(f"{library_name}.__version__", "99.0")
    assert scorer.write(image_directory, **options).reused_count == 0


def test_failed_job_keeps_the_previous_output(scorer, large_directory, tmp_path):
    output = tmp_path / "s.csv"
    write_previous_output(output)
    with pytest.raises(PipelineError, match="Found no image files"):
        scorer.write(tmp_path, output=output)
    assert {path.name for path in tmp_path.iterdir()} == {"s.csv", ".s.csv.sha256"}

    paths = [large_directory / "3/empty.png", large_directory / "3/3.png"]
    with pytest.raises(JobFailed, match=f"exceeds the limit of 0.*{tmp_path}/s.failed.csv"):
        scorer.write(*paths, output=output, max_errors=0)
    assert output.read_text() == "previous"
    with (tmp_path / "s.failed.csv").open() as failed_file:
        assert [row["status"] == "error" for row in csv.DictReader(failed_file)] == [True, False]


def test_two_jobs_cannot_write_the_same_file(scorer, large_directory, tmp_path):
    with closing(sqlite3.connect(tmp_path / ".s.csv.journal")) as other_connection:
        other_connection.execute("BEGIN EXCLUSIVE")
        with pytest.raises(PipelineError, match="Another job is writing"):
            scorer.write(large_directory, output=tmp_path / "s.csv")


def test_script_needs_no_main_guard_and_reads_the_model_once(model_file, large_directory, tmp_path):
    shutil.copy(model_file, tmp_path / "m.onnx")
    (tmp_path / "script.py").write_text(
        "import multiprocessing, os, threading, time\n"
        "from pipeline import Scorer\n"
        "multiprocessing.set_start_method('spawn')\n"
        "threading.Thread(target=time.sleep, args=[99], daemon=True).start()  # as in a notebook\n"
        "scorer = Scorer('m.onnx')\n"
        "os.remove('m.onnx')\n"
        f"print(sum(score.status != 'error' for score in scorer.score('{large_directory}/0')))\n"
    )
    assert Project(tmp_path).run_command("python script.py").split() == ["429"]


def test_cluster_output_is_unchanged_when_a_worker_is_killed(score_command, expected_csv, tmp_path):
    distributed = pytest.importorskip("distributed")
    project = Project(tmp_path)
    output = project.run_command(f"{score_command} --cluster nonsense://x", fails=True)
    assert "Cannot connect to a Dask scheduler" in output

    port = find_free_port()
    address = f"tcp://127.0.0.1:{port}"
    loopback_options = "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"
    scheduler_command = f"python -m dask scheduler --port {port} {loopback_options}"
    worker_command = f"python -m dask worker {address} --no-nanny --nthreads 1 {loopback_options}"
    with ExitStack() as stack:

        def start_process(command):
            process = stack.enter_context(Project(ROOT).start_command(command))
            stack.callback(process.kill)
            return process

        start_process(scheduler_command)
        workers = [start_process(worker_command) for _ in range(2)]
        with distributed.Client(address, timeout=60) as client:
            client.wait_for_workers(len(workers), timeout=60)
        with project.start_command(f"{score_command} --cluster {address}") as job:
            wait_until(lambda: has_partial_output(tmp_path))
            workers[-1].kill()
            assert job.poll() is None
            output, _ = job.communicate()
    assert job.returncode == 0, output
    assert (tmp_path / "s.csv").read_bytes() == expected_csv


@pytest.mark.skipif(not os.environ.get("PIPELINE_TEST_INSTALLS"), reason="downloads packages")
def test_minimal_install_scores_without_training_libraries(score_command, expected_csv, tmp_path):
    source_directory = Project.create_from_working_tree(tmp_path / "source").root
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", tmp_path / "minimal"])
    python = tmp_path / "minimal/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"]
    subprocess.check_call(
        [*pip, "-c", "constraints.txt", "-r", "requirements-score.txt"], cwd=source_directory
    )
    subprocess.check_call([*pip, "--no-deps", source_directory])
    project = Project(tmp_path)
    assert "No module named torch" in project.run_command(f"{python} -m torch", fails=True)
    installed_command = score_command.replace("python -m pipeline", "minimal/bin/pipeline")
    project.run_command(f"{installed_command} --show")
    assert (tmp_path / "s.csv").read_bytes() == expected_csv
