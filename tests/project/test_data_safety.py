"""Images survive the real DVC's commands, and the hooks work in its command line."""

import json
import shutil
import subprocess
import sys

import pytest

from pipeline.experiments.model_info import describe_model
from pipeline.formats.model_metadata import ModelMetadata
from tests.project.helpers import (
    DVC_WITHOUT_HOOKS,
    create_hook_environment,
    read_files,
    write_files,
)
from tests.scratch_project import Project
from tests.support import INK_SPEC

pytestmark = pytest.mark.integration

FIRST_IMAGES = {"cat/1.png": b"cat 1", "dog/1.png": b"dog 1"}
LATER_IMAGES = {"cat/2.png": b"cat 2", "bird/1.png": b"bird 1"}
ALL_IMAGES = FIRST_IMAGES | LATER_IMAGES
GIT_IDENTITY = {
    "GIT_AUTHOR_NAME": "test",
    "GIT_AUTHOR_EMAIL": "test@localhost",
    "GIT_COMMITTER_NAME": "test",
    "GIT_COMMITTER_EMAIL": "test@localhost",
}


def import_images(project, contents, name="pets"):
    """Import `contents` and delete the originals, so that only the project can restore them."""
    originals = write_files(project.root.with_name("originals"), contents)
    command = f"python -m pipeline import ../originals --name {name} --json"
    output = project.run_command(command)
    assert read_files(originals) == contents
    shutil.rmtree(originals)
    return json.loads(output[output.index("{\n") :])


def run_recovery_commands(project, output):
    commands = [line.strip() for line in output.splitlines() if line.startswith("  pipeline")]
    assert commands
    for command in commands:
        project.run_command(f"python -m {command}")


@pytest.fixture(scope="module")
def base_project(tmp_path_factory):
    """A project with imported images and the experiment e1. Its last stage is fetch."""
    parent = Project(tmp_path_factory.mktemp("safety"))
    parent.run_command("python -m pipeline init project", **GIT_IDENTITY)
    project = Project(parent.root / "project")
    project.run_command("git config user.name test")
    project.run_command("git config user.email test@localhost")
    dvc_yaml = project.root / "dvc.yaml"
    dvc_yaml.write_text(dvc_yaml.read_text().partition("  preprocess:")[0])
    shutil.rmtree(project.root / "data")
    shutil.rmtree(project.root / ".pipeline")
    project.first_version = import_images(project, FIRST_IMAGES)["data_version"]
    project.commit_all()
    project.run_command("dvc exp run --name e1 fetch")
    return project


@pytest.fixture
def small_project(base_project, tmp_path):
    return Project(shutil.copytree(base_project.root, tmp_path / "projet été", symlinks=True))


@pytest.fixture
def hooks(tmp_path):
    return create_hook_environment(tmp_path / "hooks")


def test_imported_images_survive_apply_twice_without_a_commit(small_project):
    version = import_images(small_project, LATER_IMAGES)["data_version"]
    for _ in range(2):  # The second one drops the stash that holds data.dvc.
        small_project.run_command(f"{DVC_WITHOUT_HOOKS} exp apply e1")
        assert read_files(small_project.root / "data/pets") == FIRST_IMAGES

    run_recovery_commands(small_project, small_project.run_command("python -m pipeline backup"))
    assert read_files(small_project.root / "data/pets") == ALL_IMAGES
    small_project.run_command(f"python -m pipeline restore {version}")
    assert read_files(small_project.root / f"data/version-{version[:8]}/pets") == ALL_IMAGES


@pytest.mark.parametrize("command", ["exp apply e1", "checkout"])
def test_imported_images_survive_a_checkout_after_the_cache_is_lost(small_project, command):
    # The copied project's backup must consist of hard links again, as after an import.
    import_images(small_project, FIRST_IMAGES)
    for file in small_project.root.glob(".dvc/cache/files/md5/*/*"):
        if file.suffix != ".dir":
            file.unlink()
    (small_project.root / "data/pets/cat/1.png").unlink()
    small_project.run_command(f"{DVC_WITHOUT_HOOKS} {command}", fails=True)
    assert not (small_project.root / "data").exists()

    run_recovery_commands(small_project, small_project.run_command("python -m pipeline backup"))
    assert read_files(small_project.root / "data/pets") == FIRST_IMAGES


@pytest.mark.parametrize("command", ["python -m pipeline starter", f"{DVC_WITHOUT_HOOKS} repro"])
def test_unrecorded_images_survive_apply_after_a_pipeline_command(small_project, command):
    write_files(small_project.root / "data/pets", LATER_IMAGES)
    small_project.run_command(command)
    small_project.run_command(f"{DVC_WITHOUT_HOOKS} exp apply e1")
    assert read_files(small_project.root / "data/pets") == FIRST_IMAGES
    run_recovery_commands(small_project, small_project.run_command("python -m pipeline backup"))
    assert read_files(small_project.root / "data/pets") == ALL_IMAGES


def test_hook_backs_up_unrecorded_images_before_apply(small_project, hooks):
    edited_images = LATER_IMAGES | {"dog/1.png": b"edited"}
    write_files(small_project.root / "data/pets", edited_images)
    run_recovery_commands(small_project, small_project.run_command("dvc exp apply e1", **hooks))
    assert read_files(small_project.root / "data/pets") == FIRST_IMAGES | edited_images


@pytest.mark.parametrize("lost_paths", [["data"], ["data.dvc"], ["data", ".dvc/cache"]])
def test_import_works_in_an_incomplete_project(small_project, lost_paths):
    small_project.run_command(f"rm -rf .pipeline {' '.join(lost_paths)}")
    import_images(small_project, LATER_IMAGES, name="more")
    shutil.rmtree(small_project.root / "data")
    small_project.run_command("python -m pipeline restore")
    assert read_files(small_project.root / "data/more") == LATER_IMAGES
    expected_images = {} if ".dvc/cache" in lost_paths else FIRST_IMAGES
    assert read_files(small_project.root / "data/pets") == expected_images


def test_commands_from_info_use_the_old_images_and_delete_none(base_project, small_project):
    write_files(small_project.root / "data/pets", LATER_IMAGES)
    source_run = {"dvc_experiment": "e1", "data_dvc": base_project.first_version}
    metadata = ModelMetadata(["a"], INK_SPEC, source_run, settings={"data.source": "data/pets"})
    branch, restore, run = (line for line in describe_model(metadata) if line.startswith("  "))
    for command in (branch, f"python -m {restore}", run):
        small_project.run_command(command)
    assert read_files(small_project.root / "data/pets") == ALL_IMAGES
    listing = small_project.read_artifact_json("fetched/source.json")["listing"]
    assert listing["paths"] == list(FIRST_IMAGES)


@pytest.mark.parametrize("command", ["dvc repro fetch", "dvc exp run --temp fetch"])
def test_hook_refuses_a_linked_directory_added_after_fetch(small_project, hooks, command):
    birds = write_files(small_project.root.with_name("birds"), {"1.png": b"bird 1"})
    (small_project.root / "data/pets/bird").symlink_to(birds)
    output = small_project.run_command(command, fails=True, **hooks)
    assert "data/pets/bird is a symbolic link" in output

    small_project.run_command("python -m pipeline import data/pets --name pets-copy")
    assert "Found 3 images" in small_project.run_command(command, **hooks)
    assert read_files(birds) == {"1.png": b"bird 1"}


def test_queued_experiment_runs_in_a_path_with_accents(small_project, hooks):
    small_project.run_command("git config user.name José")
    small_project.run_command("dvc exp run --queue --name queued -S seed=1 fetch", **hooks)
    small_project.run_command("dvc exp run --run-all", **hooks)
    assert "queued" in small_project.run_command("git for-each-ref refs/exps")


def test_status_reports_the_installed_stage_only_after_an_upgrade(small_project, hooks):
    small_project.run_command("dvc repro installed")
    assert "up to date" in small_project.run_command("dvc status installed", **hooks)
    (small_project.root / "artifacts/installed.txt").write_text("an earlier release")
    small_project.run_command("dvc commit --force installed")
    assert "always changed" in small_project.run_command("dvc status installed", **hooks)


def test_run_cache_ignores_the_temporary_file_of_another_worker(small_project, hooks):
    small_project.run_command("dvc repro fetch")
    temp_files = [entry / ".x.tmp" for entry in small_project.root.glob(".dvc/cache/runs/*/*")]
    for temp_file in temp_files:
        temp_file.write_text("cmd: [")  # The other worker has written only a part.
    (small_project.root / "dvc.lock").unlink()
    assert "Stage 'fetch' is cached" in small_project.run_command("dvc repro fetch", **hooks)
    assert all(temp_file.exists() for temp_file in temp_files)


def test_hook_rejects_nested_aliases_before_dvc_expands_them(small_project, hooks):
    lines = ["level0: &level0 [0]"]
    for level in range(1, 8):
        aliases = ", ".join([f"*level{level - 1}"] * 9)
        lines.append(f"level{level}: &level{level} [{aliases}]")
    (small_project.root / "params.yaml").write_text("\n".join(lines))
    with small_project.start_command("dvc repro", **hooks) as process:
        try:
            output, _ = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode != 0
    assert "50,000" in output


def test_hooks_are_not_imported_by_other_programs(hooks):
    script = "import sys; print({'dvc', 'pipeline'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], env=hooks).strip() == b"set()"
