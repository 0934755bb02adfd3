"""Creating a project with `pipeline init`, from a checkout and from an installed package."""

import os
import site
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.config.validation import read_yaml
from tests.scratch_project import Project, list_executed_stages
from tests.support import ROOT

pytestmark = pytest.mark.integration

STAGE_NAMES = ["fetch", "preprocess", "train", "evaluate", "export"]
STARTER_IMAGE_COUNT = 220


def test_init_overwrites_nothing_and_keeps_images_out_of_git(tmp_path):
    existing_files = {"params.yaml": "custom", ".gitignore": "notes\n", "data/cats/1.jpg": "image"}
    for name, text in existing_files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    project = Project(tmp_path)
    for _ in range(2):
        assert "Skipped params.yaml" in project.run_command("python -m pipeline init .")
    assert {name: (tmp_path / name).read_text() for name in existing_files} == existing_files
    assert "1.jpg" not in project.run_command("git status --porcelain --untracked-files=all")

    generated_stages = read_yaml(tmp_path / "dvc.yaml")["stages"]
    template_stages = read_yaml(ROOT / "dvc.yaml")["stages"]
    for name in STAGE_NAMES:
        assert generated_stages[name]["outs"] == template_stages[name]["outs"]
        template_deps = template_stages[name]["deps"]
        data_deps = [path for path in template_deps if not path.startswith("pipeline/")]
        assert generated_stages[name]["deps"] == [*data_deps, "artifacts/installed.txt"]


def test_init_writes_default_params_from_a_modified_checkout(tmp_path):
    checkout = Project.create_from_working_tree(tmp_path / "checkout")
    checkout.set_params(source="data/custom", labels="'# (a)' # a comment", lr=0.1)
    (checkout.root / "data.dvc").write_text("outs: []")
    checkout.run_command("python -m pipeline init ../new")
    params = read_yaml(tmp_path / "new/params.yaml")
    assert params["data"]["source"] == "datasets/mnist-5k.yaml"
    assert params["data"]["labels"] == "auto"
    assert set(params["train"].values()) == {"auto", None, 1}
    assert len(list(tmp_path.glob("new/data/starter-digits/*/*.bmp"))) == STARTER_IMAGE_COUNT


def create_virtual_environment(directory):
    """Create an environment that sees this environment's libraries, but not the checkout."""
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", directory])
    # Python does not process the .pth files, such as the editable install's, of a directory that
    # another .pth file adds.
    site_packages = next(directory.glob("lib/*/site-packages"))
    (site_packages / "libraries.pth").write_text(site.getsitepackages()[0])


def install_package(checkout, venv_directory, install_method):
    if install_method == "git":
        requirement = f"git+{checkout.root.as_uri()}"
    else:
        wheel_directory = checkout.root.with_name("wheels")
        checkout.run_command(
            f"python -m pip wheel --quiet --no-deps --wheel-dir {wheel_directory} ."
        )
        requirement = next(wheel_directory.glob("*.whl"))
    checkout.run_command(
        f"python -m pip --python {venv_directory}/bin/python install "
        f"--quiet --no-deps --ignore-installed {requirement}"
    )


@pytest.mark.skipif(not os.environ.get("PIPELINE_TEST_INSTALLS"), reason="downloads packages")
@pytest.mark.parametrize("install_method", ["wheel", "git"])
def test_installed_package_creates_a_relocatable_project(install_method, tmp_path):
    checkout = Project.create_from_working_tree(tmp_path / "checkout")
    venv_directory = tmp_path / "venv"
    create_virtual_environment(venv_directory)
    install_package(checkout, venv_directory, install_method)
    environment = {"PATH": f"{venv_directory}/bin{os.pathsep}{Project.PATH}"}
    import_command = 'python -c "import pipeline; print(pipeline.__file__)"'
    package_file = Project(tmp_path).run_command(import_command, **environment).strip()
    assert Path(package_file).is_relative_to(venv_directory)

    Project(tmp_path).run_command("pipeline init 'mon projet été'", **environment)
    project = Project(tmp_path / "mon projet été")
    project.set_params(epochs=2)
    output = project.run_command("dvc repro", **environment)
    assert list_executed_stages(output) == ["installed", *STAGE_NAMES]

    moved_project = Project(project.root.rename(tmp_path / "moved"))
    output = moved_project.run_command("dvc repro", **environment)
    assert list_executed_stages(output) == ["installed"]
    status_output = moved_project.run_command("python -m dvc status", **environment)
    assert "up to date" in status_output  # This needs the wheel's .pth file.
    moved_project.run_command("pipeline score data --output scores.csv --log", **environment)
    score_lines = (moved_project.root / "scores.csv").read_text().splitlines()
    assert len(score_lines) == 1 + STARTER_IMAGE_COUNT  # The first line is the header.
    assert not project.root.exists()

    with (checkout.root / "pipeline/cli/__init__.py").open("a") as file:
        file.write("# This line simulates a later release.\n")
    checkout.commit_all()
    install_package(checkout, venv_directory, install_method)
    output = moved_project.run_command("dvc repro fetch", **environment)
    assert list_executed_stages(output) == ["installed", "fetch"]
