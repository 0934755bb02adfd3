"""Parsing of params.yaml, and its error messages."""

import pytest

from pipeline.config.params import load_params
from pipeline.utils.errors import PipelineError
from tests.support import ROOT

VALID_PARAMS = "seed: 0\ndata:\n  source: datasets/mnist.yaml\ntrain:\n  lr: 1e-3\n"


@pytest.fixture
def parse_params(tmp_path, monkeypatch):
    """A function that loads its string or bytes argument as params.yaml."""
    monkeypatch.chdir(ROOT)

    def write_and_load(content):
        path = tmp_path / "params.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_params(path)

    return write_and_load


def test_exponent_notation_is_parsed_as_a_number_as_in_dvc(parse_params):
    assert parse_params(VALID_PARAMS).train.lr == 0.001


def test_choices_are_case_insensitive(parse_params):
    train = parse_params(f"{VALID_PARAMS}  recipe: LeNet5-BN\n  device: CPU").train
    assert train.recipe == "lenet5-bn"
    assert train.device == "cpu"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_are_accepted(parse_params, encoding):
    content = VALID_PARAMS.replace("\n", "\r\n").encode(encoding)
    assert parse_params(content) == parse_params(VALID_PARAMS)


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "message"),
    [
        ("lr: 1e-3", "epoch: 3", "train.epoch: unknown key; did you mean epochs?"),
        ("seed: 0", "seed: 0\nepochs: 1", "epochs: this key belongs at train.epochs"),
        ("seed: 0", "seed: 0\nsed: 1", "sed: unknown key; did you mean seed?"),
        ("lr: 1e-3", "lr: fast", "train.lr: should be a valid number, not 'fast'"),
        ("lr: 1e-3", "lr: -1", "train.lr: should be greater than 0"),
        ("lr: 1e-3", "lr: .nan", "train.lr: should be a finite number"),
        ("lr: 1e-3", "epochs: true", "train.epochs: should be a valid integer"),
        ("lr: 1e-3", "recipe: digit-fast", "did you mean digits-fast?"),
        ("lr: 1e-3", "device: cuba", "did you mean cuda?"),
        ("lr: 1e-3", "head: class", "did you mean classes?"),
        ("mnist.yaml", "mnist.yml", "did you mean datasets/mnist.yaml?"),
        ("mnist.yaml", "mnist.yaml\n  fit: pad", "data.fit: 'pad' is not known"),
        ("datasets/mnist.yaml", "recipes", "should be a directory inside data/"),
        ("datasets/mnist.yaml", str(ROOT / "recipes"), "should be a directory inside data/"),
        ("seed: 0\n", "", "seed: this key is missing"),
        ("  lr", "\tlr", "line 5"),
        ("seed: 0", "seed: 0\nseed: 1", "duplicate key"),
    ],
)
def test_invalid_value_gives_a_one_line_error(parse_params, valid_text, invalid_text, message):
    with pytest.raises(PipelineError) as error:
        parse_params(VALID_PARAMS.replace(valid_text, invalid_text))
    assert message in str(error.value)
    assert "\n" not in str(error.value)
