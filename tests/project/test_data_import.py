"""What `pipeline import` copies and refuses. test_data_safety.py covers its use of DVC."""

import json
import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from pipeline.cli import dispatch_command
from pipeline.config.validation import read_yaml
from pipeline.project import data_import, file_copy
from pipeline.project.data_import import import_directory
from pipeline.utils.errors import PipelineError
from tests.project.helpers import read_files, write_files

PARAMS_TEXT = "seed: 0\r\ndata:\r\n  source: old # comment\r\n  group: null\r\n"
CONTENTS = {"cat/1.png": b"cat 1", "dog/1.png": b"dog 1", "labels.csv": b"path,label"}
COPY = Path("data/pets")


@pytest.fixture
def source(tmp_path, monkeypatch):
    files = {"params.yaml": PARAMS_TEXT.encode(), "dvc.yaml": b""}
    monkeypatch.chdir(write_files(tmp_path / "project", files))
    monkeypatch.setattr(data_import, "record_data", lambda: "version")
    return write_files(tmp_path / "pets", CONTENTS)


def test_import_copies_independent_files_and_edits_only_data_source(source):
    write_files(source, {".hidden/1.png": b"hidden"})
    assert import_directory(source).new_count == len(CONTENTS)
    (source / "cat/1.png").write_bytes(b"edited in place")
    assert read_files(COPY) == CONTENTS
    assert Path("params.yaml").read_bytes().decode() == PARAMS_TEXT.replace("old", "data/pets")


def test_import_uses_reflinks_where_they_work(source, monkeypatch):
    cloned_files = []

    def clone_file(source_file, destination_file):
        cloned_files.append(source_file)
        shutil.copyfile(source_file, destination_file)

    monkeypatch.setattr(file_copy, "reflink", clone_file)
    import_directory(source)
    assert cloned_files == [str(source / path) for path in CONTENTS]


def test_repeat_keeps_extra_files_and_the_previous_content_of_changed_files(source):
    import_directory(source)
    (source / "dog/1.png").unlink()
    (COPY / "cat/1.png").unlink()
    write_files(COPY, {"cat/1.png": b"cat 2", "cat/extra.png": b"extra"})
    write_files(source, {"cat/new.png": b"new"})
    # The size and the modification time are equal, so only the content reveals the change.
    shutil.copystat(source / "cat/1.png", COPY / "cat/1.png")

    result = import_directory(source)
    assert (result.new_count, result.changed_count, result.unchanged_count) == (1, 1, 1)
    assert read_files(COPY) == CONTENTS | {"cat/extra.png": b"extra", "cat/new.png": b"new"}
    assert read_files(Path(result.backup_directory)) == {"pets/cat/1.png": b"cat 2"}


def test_symbolic_links_become_real_files(source, tmp_path):
    (source / "bird").symlink_to(write_files(tmp_path / "birds", {"1.png": b"bird"}))
    (source / "cat/2.png").symlink_to(source / "dog/1.png")
    (source / "cat/cycle").symlink_to(source)
    import_directory(source)
    assert read_files(COPY) == CONTENTS | {"bird/1.png": b"bird", "cat/2.png": b"dog 1"}
    assert not any(path.is_symlink() for path in COPY.rglob("*"))


def test_dry_run_prints_json_and_writes_nothing(source):
    files_before = read_files(Path())
    result = CliRunner().invoke(dispatch_command, ["import", str(source), "--dry-run", "--json"])
    assert json.loads(result.stdout)["new_count"] == len(CONTENTS)
    assert read_files(Path()) == files_before
    assert sorted(os.listdir()) == ["dvc.yaml", "params.yaml"]


@pytest.mark.parametrize("name", ["été 2027", "a: b # c", "Bob's 5\" disks"])
@pytest.mark.parametrize("data_yaml", ["\n  source:\n  fit: ink", " {source: 'a', fit: ink}"])
def test_data_source_is_valid_yaml(source, name, data_yaml):
    Path("params.yaml").write_text(f"data:{data_yaml}\n")
    import_directory(source, name)
    assert read_yaml(Path("params.yaml")) == {"data": {"source": f"data/{name}", "fit": "ink"}}


@pytest.mark.parametrize("name", ["", "..", "../x", "a/b", ".hidden", "a\nb", "${seed}", "a.dvc"])
def test_invalid_name_is_refused(source, name):
    with pytest.raises(PipelineError, match="--name"):
        import_directory(source, name)


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda source: (source / "bird").symlink_to("unmounted"), "cannot be read"),
        (lambda source: write_files(COPY, {"cat": b"file"}), "is a file"),
        (lambda source: (COPY / "cat/1.png").mkdir(parents=True), "is a directory"),
        (lambda source: [path.unlink() for path in source.rglob("*.png")], "no images"),
        (lambda source: Path("params.yaml").write_text("seed: 0"), "data.source"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(source, prepare, message):
    prepare(source)
    files_before = read_files(Path())
    with pytest.raises(PipelineError, match=message):
        import_directory(source)
    assert read_files(Path()) == files_before


def test_source_that_contains_the_destination_is_refused(source):
    with pytest.raises(PipelineError, match="contains the destination"):
        import_directory(source.parent)


def test_import_never_writes_through_a_linked_directory(source, tmp_path):
    originals = write_files(tmp_path / "originals", {"1.png": b"original"})
    COPY.mkdir(parents=True)
    (COPY / "cat").symlink_to(originals)
    with pytest.raises(PipelineError, match="data/pets/cat is a symbolic link"):
        import_directory(source)
    assert read_files(originals) == {"1.png": b"original"}
