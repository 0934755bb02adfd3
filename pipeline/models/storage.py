"""Saves and loads a trained network, with the cached features of a frozen backbone."""

import hashlib
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.config.recipe import Recipe
from pipeline.formats.packed_dataset import PackedDataset
from pipeline.formats.training_record import TrainingRecord
from pipeline.models.inference import Features, InferenceOutputs, run_inference, run_module_on_cpu
from pipeline.models.network import Network
from pipeline.utils.errors import PipelineError

WEIGHTS_FILE = "weights.pt"


def save_trained_model(
    directory: Path,
    network: Network,
    record: TrainingRecord,
    features_by_split: dict[str, Features],
) -> None:
    torch.save(network.state_dict(), directory / WEIGHTS_FILE)
    record.save(directory)
    for split_name, features in features_by_split.items():
        np.save(_get_features_path(directory, split_name), features)


def load_trained_model(directory: Path, dataset: PackedDataset) -> tuple[Network, TrainingRecord]:
    """Return the network, in eval mode, and its record. It must have been trained on `dataset`."""
    record = TrainingRecord.load(directory)
    if record.provenance["data_fingerprint"] != dataset.fingerprint:
        raise PipelineError(
            "The model was trained on a different dataset than the current one. Run `dvc repro`."
        )
    recipe = Recipe.model_validate(record.recipe)
    network = Network(recipe, dataset.input.shape, len(dataset.classes))
    network.load_state_dict(torch.load(directory / WEIGHTS_FILE, weights_only=True))
    return network.eval(), record


def predict_split(
    split_name: str,
    model_directory: Path,
    dataset: PackedDataset,
    network: Network,
    device: str,
    rows: NDArray[np.intp] | slice = slice(None),
) -> InferenceOutputs:
    """Run inference on `rows` of a split, reusing a frozen backbone's cached features if saved."""
    features_path = _get_features_path(model_directory, split_name)
    if features_path.exists():
        features = np.load(features_path, mmap_mode="r")[rows]
        logits = run_module_on_cpu(network.get_feature_classifier(), features)
        return InferenceOutputs(logits=logits, single_view_logits=logits, features=features)
    # Only the features of the training split are used, and they come from the first view.
    view_count = 1 if split_name == "train" else network.views
    images = dataset.splits[split_name].images[rows]
    return run_inference(network, images, device, f"Predicting the {split_name} split", view_count)


def compute_weights_fingerprint(network: Network) -> str:
    digest = hashlib.sha256()
    for tensor in network.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


def _get_features_path(directory: Path, split_name: str) -> Path:
    return directory / f"{split_name}-features.npy"
