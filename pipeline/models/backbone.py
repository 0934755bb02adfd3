"""Pretrained timm backbones: the feature extractor module and the download of its weights."""

import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from pipeline.config.layer_specs import PretrainedSpec
from pipeline.config.validation import suggest_choice
from pipeline.utils.errors import PipelineError, redact_credentials

logger = logging.getLogger(__name__)

WEIGHTS_FILE = "model.safetensors"  # not a pickle, so loading it cannot execute code
METADATA_TIMEOUT_SECONDS = 30


class _IncompatibleKeys(NamedTuple):
    missing: set[str]  # in the model, but not in the weights file
    unexpected: set[str]  # in the weights file, but not in the model


class Backbone(nn.Module):
    """Maps images to the timm model's features, plus the spatial mean of each stage in `taps`."""

    def __init__(
        self, spec: PretrainedSpec, input_shape: Sequence[int], weights_path: Path | None
    ) -> None:
        import timm  # slow to import, and most recipes do not need it

        super().__init__()
        config = _get_pretrained_config(spec.name)
        self.stage_indices = spec.taps
        self.mean = config.mean
        self.std = config.std
        config_overlay = {"file": str(weights_path), "custom_load": False} if weights_path else None
        with _record_incompatible_keys() as incompatible_keys:
            self.network: Any = timm.create_model(
                spec.name,
                pretrained=weights_path is not None,
                pretrained_cfg_overlay=config_overlay,
                num_classes=0,
                in_chans=input_shape[0],
                img_size=input_shape[-1] if config.fixed_input_size else None,
                exportable=True,
            )
        _check_loaded_keys(self.network, spec.name, incompatible_keys)
        if self.stage_indices and not _supports_intermediate_outputs(self.network):
            raise ValueError(f"{spec.name} does not expose intermediate stages; remove `taps`")

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.stage_indices:
            features: Tensor = self.network(inputs)
            return features
        final_output, stage_outputs = self.network.forward_intermediates(
            inputs, indices=self.stage_indices, norm=True
        )
        stage_means = [stage_output.mean((2, 3)) for stage_output in stage_outputs]
        return torch.cat([self.network.forward_head(final_output), *stage_means], dim=1)


def fetch_pretrained_weights(model_name: str) -> Path:
    """Return the weights file in the local Hugging Face cache, downloading it on a cache miss."""
    import huggingface_hub as hub

    config = _get_pretrained_config(model_name)
    if not config.hf_hub_id:
        raise PipelineError(
            f"timm publishes no weights for {model_name}. Set train.start_from to a weights file."
        )
    repository, _, revision = config.hf_hub_id.partition("@")
    hub_file = {"repo_id": repository, "filename": WEIGHTS_FILE, "revision": revision or None}
    cached_path = hub.try_to_load_from_cache(**hub_file)
    if isinstance(cached_path, str):
        return Path(cached_path)

    url = redact_credentials(f"{hub.constants.ENDPOINT}/{repository}")
    license_name = config.license or "see that page"
    logger.info(
        f"Downloading the weights of {model_name} from {url} (license: {license_name}). "
        "They are cached for later runs."
    )
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        # Offline, this request fails immediately, whereas the download retries for 30 seconds.
        hub.get_hf_file_metadata(hub.hf_hub_url(**hub_file), timeout=METADATA_TIMEOUT_SECONDS)
        return Path(hub.hf_hub_download(**hub_file))
    except Exception as error:  # the hub client and its HTTP library have no narrower base class
        error_message = redact_credentials(str(error.__cause__ or error))
        first_line = error_message.strip().partition("\n")[0]
        raise PipelineError(
            f"The weights of {model_name} could not be downloaded: {first_line}\n"
            "Set train.recipe to cifar-fast, which trains from scratch. Alternatively, copy "
            f"{WEIGHTS_FILE} from {url} into networks/ and set train.start_from to its path."
        ) from error


@contextmanager
def _record_incompatible_keys() -> Iterator[_IncompatibleKeys]:
    """Record the result of `load_state_dict` on any module that is created in this context.

    For a model without a classifier, timm loads with strict=False and discards that result. The
    file's own keys are no substitute, because timm first converts them for each architecture.
    """
    keys = _IncompatibleKeys(missing=set(), unexpected=set())
    load_hooks: dict[nn.Module, Any] = {}

    def record_keys(module: nn.Module, result: Any) -> None:
        keys.missing.update(result.missing_keys)
        keys.unexpected.update(result.unexpected_keys)

    def add_load_hook(parent: nn.Module, name: str, child: nn.Module) -> None:
        if parent not in load_hooks:
            load_hooks[parent] = parent.register_load_state_dict_post_hook(record_keys)
            cleanup.enter_context(load_hooks[parent])

    # timm's warning lists every unexpected key.
    logging.getLogger("timm.models._builder").setLevel(logging.ERROR)
    with ExitStack() as cleanup, register_module_module_registration_hook(add_load_hook):
        yield keys


def _check_loaded_keys(network: Any, model_name: str, keys: _IncompatibleKeys) -> None:
    """Raise ValueError unless the weights file matches `network`, apart from its classifier."""
    model_keys = network.state_dict().keys()
    if keys.missing:
        example = f", and has {min(keys.unexpected)} instead" if keys.unexpected else ""
        raise ValueError(
            f"it lacks {len(keys.missing)} of the {len(model_keys)} tensors of {model_name}, such "
            f"as {min(keys.missing)}{example}. Save the state_dict of the timm model itself, or "
            "set train.backbone to the file's model."
        )
    # A deeper variant, such as resnet34 for resnet18, has every key and additional blocks.
    classifiers = network.pretrained_cfg.get("classifier") or ()
    classifier_names = [classifiers] if isinstance(classifiers, str) else classifiers
    body_names = set(map(_get_root_name, model_keys)) - set(map(_get_root_name, classifier_names))
    surplus_keys = [key for key in keys.unexpected if _get_root_name(key) in body_names]
    if surplus_keys:
        raise ValueError(
            f"it has {len(surplus_keys)} tensors that {model_name} lacks, such as "
            f"{min(surplus_keys)}. Set train.backbone to the file's model."
        )


def _get_root_name(key: str) -> str:
    return key.partition(".")[0]


def _get_pretrained_config(model_name: str) -> Any:
    import timm

    try:
        config = timm.get_pretrained_cfg(model_name) if timm.is_model(model_name) else None
    except RuntimeError:  # the pretrained tag, which follows the dot, is unknown
        config = None
    if config is None:
        # Keep only a spelling suggestion: the list of all models is too long to print.
        suggestion = suggest_choice(model_name, timm.list_pretrained()).partition("choose from")[0]
        hint = suggestion or "see timm.list_pretrained()"
        raise PipelineError(f"timm has no model named {model_name}; {hint}")
    return config


def _supports_intermediate_outputs(model: nn.Module) -> bool:
    method = getattr(model, "forward_intermediates", None)
    return method is not None and "norm" in inspect.signature(method).parameters
