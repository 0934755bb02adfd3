"""The backup of data/, with and without hard links."""

import errno
import os
import random
import shutil
from pathlib import Path

import pytest

from pipeline.project.data_backup import back_up_data, list_archives, try_back_up_data
from tests.project.helpers import read_files, write_files

DATA = Path("data")


@pytest.fixture(autouse=True, params=["hard links", "no hard links"])
def file_system(request, tmp_path, monkeypatch):
    def refuse_link(*_arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.chdir(tmp_path)
    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", refuse_link)
    return request.param


def test_deleted_files_are_archived_and_reported(caplog):
    write_files(DATA, {"pets/cat/1.png": b"1", "pets/cat/2.png": b"2"})
    assert back_up_data() is None
    (DATA / "pets/cat/2.png").unlink()
    try_back_up_data()
    (archive,) = list_archives()
    assert read_files(archive) == {"pets/cat/2.png": b"2"}
    assert f"pipeline import {os.path.relpath(archive)}/pets" in caplog.text


def test_backup_shares_disk_space_again_after_a_file_is_rewritten(file_system):
    file = write_files(DATA, {"1.png": b"1"}) / "1.png"
    back_up_data()
    file.unlink()
    file.write_bytes(b"1")
    assert back_up_data() is None
    assert file.stat().st_nlink == (2 if file_system == "hard links" else 1)


@pytest.mark.parametrize("seed", range(5))
def test_every_backed_up_version_is_stored_exactly_once(seed):
    generator = random.Random(seed)
    seen_versions = set()
    for _ in range(12):
        shutil.rmtree(DATA, ignore_errors=True)
        # `b` alternates between a file and a directory.
        paths = ["a/1.png", "a/2.png", "c/d/3.png", generator.choice(["b", "b/4.png"])]
        selected_paths = generator.sample(paths, generator.randint(0, len(paths)))
        contents = {path: b"x" * generator.randint(1, 3) for path in selected_paths}
        write_files(DATA, contents)
        seen_versions.update(contents.items())
        back_up_data()
        directories = [DATA, *list_archives()]
        versions = [item for directory in directories for item in read_files(directory).items()]
        assert sorted(versions) == sorted(seen_versions)


def test_unwritable_backup_is_only_a_warning(caplog):
    Path(".pipeline").write_text("a file")
    try_back_up_data()
    assert "The backup of data/ was not updated" in caplog.text
