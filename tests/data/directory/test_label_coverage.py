"""Tables, patterns and directories that label only a part of the images."""

import pytest

from pipeline.config.params import DataParams
from pipeline.data.directory.label_coverage import MIN_LABELED_FRACTION
from pipeline.data.directory.labels import find_labels
from pipeline.data.directory.listing import DirectoryListing
from pipeline.utils.errors import PipelineError


def list_paths(*directories, count=10):
    return [f"{name}/{name[-3:]}{index}.png" for name in directories for index in range(count)]


def create_listing(directory, paths, **contents):
    """Return a listing with one table, NAME.csv, for each keyword argument."""
    for name, content in contents.items():
        (directory / f"{name}.csv").write_text(content)
    return DirectoryListing(str(directory), paths, {f"{name}.csv": "" for name in contents})


def test_following_the_advice_for_a_table_of_corrections_keeps_every_image(tmp_path, caplog):
    content = "file,label,split\ncat0.png,Dog,test\ndog0.png,cat,val"
    listing = create_listing(tmp_path, list_paths("cat", "dog"), fixes=content)
    with pytest.raises(PipelineError, match=r"Set data\.labels to fixes\.csv .* keep their"):
        find_labels(listing)

    labels = find_labels(listing, "fixes.csv")
    assert labels.class_names == ["dog", *["cat"] * 10, *["dog"] * 9]
    assert set(labels.splits) == {""}
    assert "fixes.csv labels 2 of 20 images" in caplog.text


def test_table_can_label_the_test_directory_beside_training_class_directories(tmp_path):
    paths = [*list_paths("train/cat", "train/dog"), "test/a.png", "test/b.png"]
    listing = create_listing(tmp_path, paths, answers="a.png,cat\nb.png,dog")
    labels = find_labels(listing, "answers.csv")
    assert labels.class_names == [*["cat"] * 10, *["dog"] * 10, "cat", "dog"]


def test_partial_table_is_not_merged_with_directories_that_are_not_classes(tmp_path):
    listing = create_listing(tmp_path, list_paths("may", "jun"), l="may0.png,cat\njun0.png,dog")
    with pytest.raises(PipelineError, match="labels only 2 of 20 images") as error:
        find_labels(listing)
    assert "data.labels to l.csv" not in str(error.value)
    with pytest.raises(PipelineError, match="Only 2 of 20 images"):
        find_labels(listing, "l.csv")


@pytest.mark.parametrize(
    ("directory", "label_source"),
    [("", "auto"), ("", "l.csv"), ("", "^(cat|dog)"), ("{}/", "auto"), ("{}/", "folders")],
)
def test_labeling_a_small_part_is_rejected_unless_requested(tmp_path, directory, label_source):
    paths = [f"{directory.format(name)}{name}.png" for name in ("cat", "dog")]
    paths += [f"{index}.png" for index in range(18)]
    listing = create_listing(tmp_path, paths, l="cat.png,cat\ndog.png,dog")
    with pytest.raises(PipelineError, match=r"Only 2 of 20 images .* 0\.png has none"):
        find_labels(listing, label_source)
    labels = find_labels(listing, label_source, min_labeled_fraction=0)
    assert labels.class_names == ["cat", "dog", *[""] * 18]


def test_table_that_labels_most_images_excludes_the_others(tmp_path):
    paths = list_paths("cat", "dog", count=2)
    listing = create_listing(tmp_path, paths, l="cat0.png,dog\ncat1.png,cat\ndog0.png,dog")
    with pytest.raises(PipelineError, match="3 of 4 images have a label and are used"):
        find_labels(listing)
    assert find_labels(listing, "l.csv").class_names == ["dog", "cat", "dog", ""]


def test_unlabeled_test_directory_does_not_count(tmp_path):
    paths = ["train/a.png", "train/b.png", *list_paths("test")]
    listing = create_listing(tmp_path, paths, train="a.png,cat\nb.png,dog")
    assert find_labels(listing).classes == ["cat", "dog"]


def test_error_for_several_tables_states_their_sizes(tmp_path):
    paths = ["a.png", "b.png", "c.png"]
    listing = create_listing(tmp_path, paths, one="a.png,x\nb.png,y", two="c.png,x")
    with pytest.raises(PipelineError, match=r"one\.csv \(2\), two\.csv \(1\)\. Merge them"):
        find_labels(listing)


def test_unrelated_table_does_not_replace_the_labeling_hint(tmp_path):
    listing = create_listing(tmp_path, ["a.png", "b.png"], prices="item,price\ntea,2")
    with pytest.raises(PipelineError, match=r"Found no labels .* one subdirectory per class"):
        find_labels(listing)


def test_params_and_library_have_the_same_default():
    assert DataParams.model_fields["min_labeled_fraction"].default == MIN_LABELED_FRACTION
