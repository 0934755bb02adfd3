"""The scorer replaces only its own unmodified output."""

from pathlib import Path

import pytest

from pipeline.scoring.scorer import JobFailed
from pipeline.utils.errors import PipelineError
from pipeline.utils.overwrite import OverwriteError
from tests.scoring.support import write_previous_output

DESTINATIONS = [
    ("output", "s.csv"),
    ("output", "s.jsonl"),
    ("output", "s.parquet"),
    ("output", "params.yaml"),
    ("sheet", "s.html"),
]


@pytest.fixture
def image_path(image_directory):
    return image_directory / "b-two.png"


@pytest.mark.parametrize("is_edited_output", [False, True])
@pytest.mark.parametrize(("parameter", "file_name"), DESTINATIONS)
def test_other_content_is_refused_before_any_input_is_read(
    scorer, image_path, tmp_path, parameter, file_name, is_edited_output
):
    path = tmp_path / file_name
    options = {parameter: path}
    if is_edited_output:
        scorer.write(image_path, **options)
    with path.open("ab") as file:
        file.write(b"user content")
    expected_content = path.read_bytes()
    inputs = iter([image_path])
    with pytest.raises(OverwriteError, match=f"{file_name}.*--force"):
        scorer.write(inputs, **options)
    assert path.read_bytes() == expected_content
    assert list(inputs) == [image_path]

    scorer.write(image_path, force=True, **options)
    assert b"user content" not in path.read_bytes()


@pytest.mark.parametrize(("parameter", "file_name"), DESTINATIONS)
def test_empty_file_and_unmodified_output_are_replaced(
    scorer, image_path, tmp_path, parameter, file_name
):
    path = tmp_path / file_name
    path.touch()
    scorer.write(image_path, **{parameter: path})
    first_content = path.read_bytes()
    scorer.write(image_path.with_name("c-blank.jpg"), **{parameter: path})
    assert path.read_bytes() != first_content


@pytest.mark.parametrize("edited_name", ["s.csv", "s.html"])
def test_file_written_during_the_job_is_kept(scorer, image_path, tmp_path, edited_name):
    def generate_inputs():
        yield image_path
        (tmp_path / edited_name).write_text("user content")

    options = {"output": tmp_path / "s.csv", "sheet": tmp_path / "s.html"}
    with pytest.raises(OverwriteError, match=edited_name):
        scorer.write(generate_inputs(), **options)
    assert (tmp_path / edited_name).read_text() == "user content"
    assert not list(tmp_path.glob("*.partial"))
    if edited_name == "s.csv":
        assert scorer.write(image_path, force=True, **options).reused_count == 1
    else:
        assert image_path.name in (tmp_path / "s.csv").read_text()


def test_failed_job_replaces_only_its_own_failed_output(scorer, image_directory, tmp_path):
    output = tmp_path / "s.csv"
    failed_output = tmp_path / "s.failed.csv"
    unreadable_path = image_directory / "d-empty.png"
    write_previous_output(output)
    failed_output.write_text("user content")
    with pytest.raises(JobFailed, match=r"did not write the rows.*s\.failed\.csv.*--force"):
        scorer.write(unreadable_path, output=output)
    assert failed_output.read_text() == "user content"
    for force in (True, False):
        with pytest.raises(JobFailed, match="wrote the rows to"):
            scorer.write(unreadable_path, output=output, force=force)
    assert "d-empty.png" in failed_output.read_text()
    assert output.read_text() == "previous"


@pytest.mark.parametrize("is_after_rename", [False, True])
@pytest.mark.parametrize("target_name", [".s.csv.sha256", "s.csv"])
def test_job_can_be_repeated_after_an_interruption_at_any_rename(
    scorer, image_path, tmp_path, monkeypatch, target_name, is_after_rename
):
    output = tmp_path / "s.csv"
    write_previous_output(output)
    replace_file = Path.replace

    def replace_and_interrupt(source, target):
        if target.name != target_name or is_after_rename:
            replace_file(source, target)
        if target.name == target_name:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            scorer.write(image_path, output=output)
    assert scorer.write(image_path, output=output).reused_count == 1
    assert image_path.name in output.read_text()


def test_rows_and_preview_page_cannot_share_a_path(scorer, image_path, tmp_path):
    with pytest.raises(PipelineError, match="cannot both"):
        scorer.write(image_path, output=tmp_path / "s", sheet=tmp_path / "s")
