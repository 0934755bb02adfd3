"""Links to directories in a data source."""

from types import SimpleNamespace

import pytest

from pipeline.project.symlinks import check_no_directory_symlinks
from pipeline.stages import fetch
from pipeline.utils.errors import PipelineError
from tests.project.helpers import write_files


@pytest.mark.parametrize("is_absolute", [False, True])
@pytest.mark.parametrize("link_path", ["bird", "cat/more"])
def test_fetch_names_a_linked_directory(tmp_path, monkeypatch, is_absolute, link_path):
    source_directory = tmp_path / ("pets" if is_absolute else "project/data/pets")
    write_files(source_directory, {"cat/1.png": b"1"})
    (source_directory / link_path).symlink_to(write_files(tmp_path / "other", {"1.png": b"2"}))
    # A temporary experiment runs in a copy of the project that lacks the link.
    monkeypatch.setenv("DVC_ROOT", str(tmp_path / "project"))
    monkeypatch.chdir(write_files(tmp_path / "experiment", {"data/pets/cat/1.png": b"1"}))
    source = str(source_directory) if is_absolute else "data/pets"
    with pytest.raises(PipelineError, match=f"pets/{link_path} is a symbolic link.*import"):
        fetch.run_stage(SimpleNamespace(data=SimpleNamespace(source=source)))


def test_only_links_that_hide_images_from_dvc_are_refused(tmp_path):
    source = write_files(tmp_path / "pets", {"cat/1.png": b"1"})
    (source / "cat/2.png").symlink_to("1.png")
    (source / "cat/cycle").symlink_to(source)
    (source / ".hidden").symlink_to(tmp_path)
    check_no_directory_symlinks("pets", tmp_path)
    (source / "parent").symlink_to(tmp_path)
    with pytest.raises(PipelineError, match="pets/parent"):
        check_no_directory_symlinks("pets", tmp_path)
