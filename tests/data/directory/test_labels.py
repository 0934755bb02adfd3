"""Labels from directory layouts, patterns and tables. These tests need no image files."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.data.directory.labels import find_labels
from pipeline.data.directory.listing import DirectoryListing
from pipeline.scoring.results import Score
from pipeline.scoring.writers import ColumnLayout, write_csv
from pipeline.utils.errors import PipelineError


def label_paths(paths, label_source="auto", directory="data/set", tables=()):
    """Return "split:class" for each path."""
    listing = DirectoryListing(str(directory), paths, dict.fromkeys(tables, ""))
    labels = find_labels(listing, label_source)
    pairs = zip(labels.splits, labels.class_names, strict=True)
    return [f"{split}:{class_name}" for split, class_name in pairs]


def label_with_table(directory, content, paths=("a.png", "b.png"), label_source="auto"):
    """Write `content` to l.csv, and return "split:class" for each path."""
    (directory / "l.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return label_paths(list(paths), label_source, directory, ["l.csv"])


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("cat dog/old", ":cat :dog"),
        ("zip/set/cat zip/set/dog", ":cat :dog"),
        ("zip/cat zip/dog .", ":cat :dog :"),
        ("train/cat train/dog", ":cat :dog"),
        ("Train/cat Train/dog VALID/Cat test/dog", "train:cat train:dog val:cat test:dog"),
        ("z/training_set/a z/training_set/b z/test_set/a", "train:a train:b test:a"),
        ("train/train/a train/train/b test/test/a", "train:a train:b test:a"),
        ("train/a train/b test extra/a", "train:a train:b test: None:"),
        ("a b validation/a", "train:a train:b val:a"),
        ("a/train a/test b/train", "train:a test:a train:b"),
        ("car train", ":car :train"),
        ("valid invalid", ":valid :invalid"),
        ("flasks/x test_tubes/y", ":flasks :test_tubes"),
        ("A a Cat cat", ":A :a :Cat :cat"),
        ("train/caf\xe9 train/猫 test/cafe\u0301", "train:caf\xe9 train:猫 test:caf\xe9"),
    ],
)
def test_directory_layout_determines_splits_and_classes(directories, expected):
    paths = [f"{directory}/0.png".removeprefix("./") for directory in directories.split()]
    assert label_paths(paths) == expected.split()


@pytest.mark.parametrize(
    ("paths", "label_source", "message"),
    [
        ("cat/0.png cat/1.png", "auto", "only one class, cat"),
        ("0.png 1.png", "auto", "no labels"),
        ("train/0.png test/1.png", "auto", "no labels"),
        ("train/a/0.png train/b/0.png other/0.png", "auto", "could be a split or a class"),
        ("0.png 1.png", "folder", "matches no file name"),
        ("0.png 1.png", "../labels.csv", "is not in data/set"),
    ],
)
def test_source_without_two_classes_reports_the_cause(paths, label_source, message):
    with pytest.raises(PipelineError, match=message):
        label_paths(paths.split(), label_source)


def test_pattern_extracts_labels_from_file_names():
    digit_paths = ["7.bmp", "47.BMP", "10.bmp", "x.bmp"]
    assert label_paths(digit_paths, r"(\d)\.bmp") == [":7", ":7", ":0", ":"]
    animal_paths = ["train/cat.1.jpg", "test/dog.2.jpg"]
    assert label_paths(animal_paths, "^[a-z]+") == ["train:cat", "test:dog"]


@pytest.mark.parametrize(
    "content",
    [
        "file,label\na.png,café\nb.png,dog",
        "a.png,café\r\nb.png,dog\r\n",
        "\ufeffMy labels;\n;\nCLASS; File Name\n\ncafé ; A.PNG\ndog;.\\b.png\n;\n",
        "image\tnote\tLabel\na.png\tx, y\tcafé\nb.png\t\tdog\n".encode("utf-16"),
        "id,breed\na,café\nb,dog\nmissing,cat",
        ",path,label\n0,C:\\images\\a.png,café\n1,/elsewhere/b.png,dog\n2,a.png,CAFÉ",
    ],
)
def test_table_encoding_delimiter_and_columns_are_detected(tmp_path, content):
    assert label_with_table(tmp_path, content) == [":café", ":dog"]


@pytest.mark.parametrize(
    ("content", "paths", "message"),
    [
        ("a.png,x\nb.png,y\na.png,z", "a.png b.png", "x on line 1, but z on line 3"),
        ("f,one,two\na.png,x,y", "a.png", "no identifiable label column"),
        ("f,label\na.png,x\nb.png,y, z", "a.png b.png", "line 3: the row has more cells"),
        ('f,label\na.png,"x\nb.png,y\nc.png,z', "a.png b.png c.png", "unclosed quote"),
        ("a.png,x", "train/a.png test/a.png", "a.png matches several images"),
        ("x/a.png,y\ny/b.png,y", "x/a.png y/b.png", "Set data.labels to l.csv or to folders"),
        ("a.png,café".encode("cp1252"), "a.png", "Save it as CSV UTF-8"),
        ("f,label,split\na.png,x,tset\nb.png,y,train", "a.png b.png", "line 2: 'tset' is not a"),
        ("f,split\na.png,train\nb.png,test", "a.png b.png", "no identifiable label column"),
        ("c.png,x", "a.png", "no column of image names"),
    ],
)
def test_invalid_table_is_rejected(tmp_path, content, paths, message):
    with pytest.raises(PipelineError, match=message):
        label_with_table(tmp_path, content, paths.split())


def test_numbers_reformatted_by_a_spreadsheet_still_match(tmp_path):
    paths = ["007.png", "010.png", "100.png"]
    assert label_with_table(tmp_path, "id,label\n7,1\n10,1.0\n100,2", paths) == [":1", ":1", ":2"]


def test_nested_class_hint_suggests_a_working_pattern(caplog):
    paths = ["w1/a/0.png", "w1/b/0.png", "w2/a/0.png", "w2/b/0.png"]
    label_paths(paths)
    suggested_pattern = caplog.text.split("'")[1]
    assert label_paths(paths, suggested_pattern) == [":a", ":b", ":a", ":b"]


def test_split_column_defines_splits(tmp_path):
    content = "file,label,split\na.png,x,Train\nb.png,y,test"
    assert label_with_table(tmp_path, content) == ["train:x", "test:y"]


def test_set_column_without_split_names_is_ignored(tmp_path):
    assert label_with_table(tmp_path, "file,label,set\na.png,x,A\nb.png,y,B") == [":x", ":y"]


def test_several_tables_must_be_named_after_splits(tmp_path):
    (tmp_path / "train.csv").write_text("a.png,x")
    (tmp_path / "test.csv").write_text("b.png,y")
    (tmp_path / "sample.csv").write_text("b.png,0")
    paths = ["a.png", "b.png"]
    assert label_paths(paths, "auto", tmp_path, ["train.csv", "test.csv"]) == ["train:x", "test:y"]
    with pytest.raises(PipelineError, match="Several tables"):
        label_paths(paths, "auto", tmp_path, ["train.csv", "sample.csv"])


CLASS_NAMES = (
    st.text(st.sampled_from('=-,;" aé猫1'), min_size=1, max_size=6).map(str.strip).filter(bool)
)


@given(st.lists(CLASS_NAMES, min_size=2, max_size=6, unique=True), st.sampled_from(",;\t"))
def test_score_file_saved_by_a_spreadsheet_is_a_valid_label_table(tmp_path, classes, delimiter):
    paths = [f"day {index % 2}/={name}.png" for index, name in enumerate(classes)]
    scores = (
        Score(f"new/{path}", name, 0.5, "ok") for path, name in zip(paths, classes, strict=True)
    )
    score_file = io.BytesIO()
    write_csv(scores, ColumnLayout(classes), score_file)
    spreadsheet_file = io.StringIO()
    rows = csv.reader(score_file.getvalue().decode().splitlines())
    csv.writer(spreadsheet_file, delimiter=delimiter).writerows(rows)

    labels = label_with_table(tmp_path, spreadsheet_file.getvalue(), paths, "L.csv")
    assert labels == [f":{name}" for name in classes]
