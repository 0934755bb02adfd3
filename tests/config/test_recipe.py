import pytest

from pipeline.config.recipe import load_recipe
from pipeline.models.network import Network
from pipeline.utils.errors import PipelineError
from tests.support import create_recipe


def resolve_config(name, train_image_count, **overrides):
    return create_recipe(name).resolve_for_dataset(train_image_count, **overrides).training


def test_training_length_follows_the_dataset_size():
    small = resolve_config("lenet5-bn", 170)
    assert (small.epochs, small.validate_every) == (50, 5)
    large = resolve_config("lenet5-bn", 54_000)
    assert (large.steps, large.validate_every) == (6000, 200)
    assert resolve_config("digits", 3600).steps >= 400


def test_epochs_override_replaces_the_recipe_steps():
    assert resolve_config("conv5-fc1024", 54_000).steps == 10_000
    assert resolve_config("conv5-fc1024", 54_000, epochs=2).steps == 1080


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("network: [relu, whiten]", "a whiten layer must be the first"),
        ("network: [{layer: residual, layers: [whiten]}]", "a residual block cannot contain"),
        ("network: []\nviews: 2", "requires training.augment.flip"),
        ("network: []\nviews: 4", "views: should be 1, 2 or 6"),
        ("network: []\ninit: dirac", "init: should be identity or a mapping such as"),
        ("network: []\ninit: {sd: 1}", "did you mean std"),
        ("  sizes: [28, 20]\nnetwork: []", "must end with input.size"),
        ("  sizes: [20, 28]\nnetwork: []", "20, at which layer 1 .* global_max_pool"),
        ("  flip: true\nnetwork: []", "training.flip: this key belongs at training.augment.flip"),
        ("  augment: {cutout: 28}\nnetwork: []", "cutout must be less than input.size"),
        ("  dense_lr_ratio: 0.1\nnetwork: []", "requires optimiser: muon"),
        ("network: [{layer: residual, layers: []}]", "at least 1 item"),
        ("  renormalise: true\nnetwork: []", "requires optimiser: muon"),
        ("network: [{layer: residual, layers: [max_pool]}]", "must keep the size"),
        ("network: [flatten, global_max_pool]", "flattened"),
    ],
)
def test_invalid_recipe_error_names_the_setting(tmp_path, text, message):
    path = tmp_path / "recipe.yaml"
    path.write_text(
        "input: {size: 28}\ntraining:\n  epochs: 1\n  batch_size: 8\n  lr: 0.1\n" + text
    )
    with pytest.raises(PipelineError, match=message):
        Network(load_recipe(path), (28, 28, 1), 10)
