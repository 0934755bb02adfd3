"""Released recipes, descriptors and params.yaml files load, with every documented key."""

import json

import pytest
from ruamel.yaml import YAML

from pipeline.config.descriptor import load_descriptor
from pipeline.config.params import load_params
from pipeline.config.recipe import load_recipe
from pipeline.config.recipe_input import load_recipe_input

from .helpers import extract_project

SHA256 = "0123456789abcdef" * 4
INIT = {"std": 0.1, "truncated": True, "bias": 0.1}
ACTIVATIONS = ["relu", "gelu", "silu", "sigmoid", "tanh", "linear"]
LAYERS = [
    {"layer": "conv", "filters": 4, "kernel": 5, "stride": 2, "padding": "same", "bias": False},
    {"layer": "conv", "filters": 4, "init": "identity"},
    {"layer": "whiten", "kernel": 3, "stride": 2, "padding": 1},
    {"layer": "batch_norm", "scale": False, "momentum": 0.4},
    {"layer": "residual", "layers": [{"layer": "relu"}]},
    {"layer": "max_pool", "kernel": 3, "stride": 2, "padding": 1},
    {"layer": "avg_pool", "kernel": 3, "stride": 2, "padding": 1},
    {"layer": "dense", "units": 4, "init": INIT},
    {"layer": "dropout", "rate": 0.3},
    {"layer": "module", "path": "networks.residual.Block", "arguments": {"channels": 4}},
    {"layer": "pretrained", "name": "resnet18.a1_in1k", "taps": [1, 2]},
    *({"layer": name} for name in ["flatten", "global_max_pool", *ACTIVATIONS]),
]
AUGMENTATION = {
    "shift": 1,
    "rotate": 5,
    "scale": 0.1,
    "flip": True,
    "cutout": 2,
    "light": 0.1,
    "slant": 0.1,
    "aspect": 0.1,
    "wobble": 0.5,
    "stroke_width": 0.3,
    "european": 0.2,
}
TRAINING_SETTINGS = [
    {"epochs": None, "steps": 5, "batch_size": "all", "optimiser": "adaptive"},
    {"min_steps": 5, "max_steps": 50, "optimiser": "adam", "schedule": "constant"},
    {"optimiser": "sgd", "momentum": 0.5, "weight_decay": 0.01, "backbone_lr_ratio": 0.1},
    {"optimiser": "muon", "adam_lr_ratio": 0.1, "dense_lr_ratio": 0.2, "renormalise": True},
    {"schedule": "linear", "warmup": 0.1, "label_smoothing": 0.1},
    {"schedule": "step", "drop_every": 2, "drop_to": 0.5},
    {"validate_every": 2, "most_validations": 3, "loss_goal": 0.1, "patience": 4},
    {"augment": AUGMENTATION, "sizes": [8, 16], "settle": 0.1},
]
RECIPE_SETTINGS = [
    *({"pixels": value} for value in ("standard", "centred", "unit")),
    *({"head": value} for value in ("classes", "number")),
    *({"views": value} for value in (1, 2, 6)),
    *({"init": value} for value in ("identity", INIT)),
    *({"network": [layer]} for layer in LAYERS),
    *({"training": settings} for settings in TRAINING_SETTINGS),
]
PARAMS_VALUES = {
    "data.split_seed": [1],
    "data.val_fraction": [0, 0.5],
    "data.fit": ["auto", "ink", "stretch"],
    "data.labels": ["auto", "folders", "labels.csv", r"(\d)\.bmp"],
    "data.group": [r"writer\d+"],
    "data.test_fraction": [0.2],
    "data.train_per_class": [5],
    "train.recipe": ["auto", "digits"],
    "train.epochs": [2],
    "train.lr": [0.1],
    "train.batch_size": [8, "all"],
    "train.head": ["classes", "number"],
    "train.device": ["auto", "cpu", "cuda", "mps"],
    "train.devices": [2],
    "train.machines": [2],
    "train.precision": ["auto", "32-true", "bf16-mixed", "16-mixed"],
    "train.compile": [True, False],
    "train.backbone": ["resnet18.a1_in1k"],
    "train.start_from": ["networks/residual.py"],
}


def read_yaml(path):
    return YAML(typ="safe").load(path)


def write_yaml(path, document):
    path.write_text(json.dumps(document))
    return path


def assert_contains(actual, expected):
    """Assert that `actual` has all the values of `expected`. It may add keys with defaults."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    elif isinstance(actual, dict):  # The short form of a layer is its name.
        assert actual["layer"] == expected
    else:
        assert actual == expected


def test_stored_recipes_load_with_their_values(stored_project):
    paths = sorted(stored_project.glob("recipes/*.yaml"))
    assert len(paths) >= 15
    for path in paths:
        document = read_yaml(path)
        assert_contains(load_recipe_input(path).model_dump(), document.pop("input"))
        assert_contains(load_recipe(path).model_dump(), document)


def test_stored_descriptors_load_with_their_values(stored_project):
    paths = sorted(stored_project.glob("datasets/*.yaml"))
    assert len(paths) >= 4
    for path in paths:
        document = read_yaml(path)
        document["classes"] = [str(name) for name in document["classes"]]
        assert_contains(load_descriptor(path).model_dump(), document)


def test_stored_params_load_with_their_values(stored_project, monkeypatch):
    monkeypatch.chdir(stored_project)
    assert_contains(load_params().model_dump(), read_yaml(stored_project / "params.yaml"))


def test_params_accept_every_documented_key_and_value(release, tmp_path, monkeypatch):
    extract_project(release, tmp_path)
    monkeypatch.chdir(tmp_path)
    for name, values in PARAMS_VALUES.items():
        section, key = name.split(".")
        for value in values:
            document = {"seed": 3, "data": {"source": "data/shapes"}, "train": {}}
            document[section][key] = value
            write_yaml(tmp_path / "params.yaml", document)
            assert_contains(load_params().model_dump(), document)


@pytest.mark.parametrize("settings", RECIPE_SETTINGS, ids=str)
def test_recipes_accept_every_documented_key_and_value(settings, tmp_path):
    training = {"epochs": 1, "batch_size": 8, "lr": 0.1} | settings.get("training", {})
    if "views" in settings:
        training["augment"] = {"flip": True}
    document = {"description": "A recipe", "network": ["relu"], **settings, "training": training}
    path = write_yaml(tmp_path / "recipe.yaml", document | {"input": {"size": 16, "channels": 1}})
    assert_contains(load_recipe(path).model_dump(), document)


def test_recipe_input_accepts_every_documented_ink_step(tmp_path):
    steps = ["binarise", "denoise", "deslant", "fill"]
    section = {"size": 28, "channels": 1, "fit": "ink", "ink": steps}
    path = write_yaml(tmp_path / "recipe.yaml", {"input": section})
    assert_contains(load_recipe_input(path).model_dump(), section)


def test_descriptor_accepts_a_second_checksum(tmp_path):
    archive = {"name": "images.tar.gz", "sha256": SHA256, "repacked_sha256": SHA256[::-1]}
    document = {"format": "cifar", "classes": ["cat", "dog"], "files": {"archive": archive}}
    path = write_yaml(tmp_path / "descriptor.yaml", document)
    assert_contains(load_descriptor(path).model_dump(), document)
