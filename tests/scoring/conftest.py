import pytest

from pipeline import Scorer
from tests.scoring.support import create_mixed_directory


@pytest.fixture
def scorer(model_file):
    return Scorer(model_file)


@pytest.fixture
def image_directory(tmp_path, digits):
    return create_mixed_directory(tmp_path / "images", digits)
