"""Atomic replacement of a directory."""

from pathlib import Path

import pytest

from pipeline.utils.files import write_directory_atomically


def write_file_in_directory(target, file_name):
    with write_directory_atomically(target) as directory:
        (directory / file_name).touch()


def list_tree(root):
    return sorted(path.relative_to(root).as_posix() for path in root.rglob("*"))


def test_directory_is_replaced_and_leaves_no_temporary_path(tmp_path):
    write_file_in_directory(tmp_path / "target", "old")
    write_file_in_directory(tmp_path / "target", "new")
    assert list_tree(tmp_path) == ["target", "target/new"]


@pytest.mark.parametrize("exception_type", [OSError, KeyboardInterrupt])
def test_previous_directory_survives_a_failed_rename(tmp_path, monkeypatch, exception_type):
    write_file_in_directory(tmp_path / "target", "old")
    rename_path = Path.rename

    def fail_on_new_directory(source, target):
        if (source / "new").exists():
            raise exception_type
        rename_path(source, target)

    monkeypatch.setattr(Path, "rename", fail_on_new_directory)
    monkeypatch.setattr(Path, "replace", fail_on_new_directory)
    with pytest.raises(exception_type):
        write_file_in_directory(tmp_path / "target", "new")
    assert list_tree(tmp_path) == ["target", "target/old"]
