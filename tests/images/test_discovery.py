import pytest

from pipeline.images.discovery import MAX_DIRECTORY_DEPTH, FileWalker
from pipeline.utils.errors import PipelineError


def test_directory_depth_is_accepted_up_to_the_limit(tmp_path):
    directory = tmp_path.joinpath(*"d" * MAX_DIRECTORY_DEPTH)
    directory.mkdir(parents=True)
    (directory / "a.png").touch()
    assert list(FileWalker().walk_paths([tmp_path])) == [(str(directory / "a.png"), True)]
    (directory / "d").mkdir()
    with pytest.raises(PipelineError, match=f"limit of {MAX_DIRECTORY_DEPTH} levels"):
        list(FileWalker().walk_paths([tmp_path]))
