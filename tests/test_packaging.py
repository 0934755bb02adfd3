"""The declared dependencies and Python versions."""

import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def read_requirements(file_name):
    lines = (line.partition("#")[0].strip() for line in (ROOT / file_name).read_text().splitlines())
    return [Requirement(line) for line in lines if line]


def test_heic_decoder_is_the_distribution_without_a_gpl_encoder():
    dependencies = list(map(Requirement, PROJECT["dependencies"]))
    scoring_requirements = read_requirements("requirements-score.txt")
    assert set(scoring_requirements) <= set(dependencies)
    for requirements in (dependencies, scoring_requirements, read_requirements("constraints.txt")):
        assert [item.name for item in requirements if "heif" in item.name] == ["pi-heif"]


@pytest.mark.parametrize(("platform", "version"), [("darwin", "5.0.0.93"), ("linux", "5.1.0.95")])
def test_opencv_constraint_has_a_wheel_for_the_platform(platform, version):
    (constraint,) = [
        item
        for item in read_requirements("constraints.txt")
        if "opencv" in item.name and item.marker.evaluate({"sys_platform": platform})
    ]
    assert version in constraint.specifier


@pytest.mark.parametrize("minor_version", [10, 11, 14, 15])
def test_make_and_pip_accept_the_same_python_versions(tmp_path, minor_version):
    is_supported = 11 <= minor_version <= 14
    assert (f"3.{minor_version}.0" in SpecifierSet(PROJECT["requires-python"])) == is_supported
    fake_python = tmp_path / "python.py"
    fake_python.write_text(
        "import sys\n"
        f"sys.version_info = (3, {minor_version}, 0)\n"
        "if sys.argv[1] == '-c': exec(sys.argv[2])\n"
    )
    python_variable = f"PYTHON={sys.executable} {fake_python}"
    command = ["make", "--silent", "-f", ROOT / "Makefile", ".venv/bin/pip", python_variable]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode == 0) == is_supported
    assert ("Python 3.11 to 3.14 is required" in result.stderr) != is_supported
