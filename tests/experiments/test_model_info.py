"""The commands that `pipeline info` prints."""

import shlex

import pytest
from dvc.utils.hydra import to_hydra_overrides

from pipeline.experiments.model_info import describe_model
from pipeline.formats.model_metadata import ModelMetadata
from tests.support import INK_SPEC


@pytest.mark.parametrize("value", [r"(\d)\.bmp", "data/my café", "null", "a,b", "auto", 1e-5, None])
def test_dvc_parses_a_printed_setting_to_its_original_value(value):
    metadata = ModelMetadata(["a"], INK_SPEC, {}, settings={"data.source": value})
    (command,) = (line for line in describe_model(metadata) if "dvc exp run" in line)
    setting = shlex.split(command)[-1]
    (override,) = to_hydra_overrides([setting])
    assert override.value() == value
