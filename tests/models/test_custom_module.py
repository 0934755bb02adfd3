import sys

import pytest
import torch
from pytorch_lightning import LightningModule

from pipeline.export.trial_export import check_exportable
from pipeline.models.summary import summarize_layers
from pipeline.utils.errors import PipelineError
from tests.models.helpers import build_network
from tests.support import ROOT, assert_onnx_parity

FINAL_OPERATIONS = {
    "view": lambda inputs: inputs.view(inputs.size(0), -1),
    "len": lambda inputs: inputs.reshape(len(inputs), -1),
    "dropout": torch.nn.functional.dropout,
    "non-divisible pool": torch.nn.AdaptiveAvgPool2d(4),
    "squeeze": lambda inputs: inputs.mean((2, 3), keepdim=True).squeeze(),
}


class CustomConv(torch.nn.Module):
    """A convolution followed by an operation that is common in PyTorch tutorials."""

    def __init__(self, channels, operation_name):
        super().__init__()
        self.conv = torch.nn.Conv2d(channels, 10, 3)
        self.operation_name = operation_name

    def forward(self, inputs):
        return FINAL_OPERATIONS[self.operation_name](self.conv(inputs))


class ForwardOnlyModule(LightningModule):
    def forward(self, inputs):
        return inputs.flatten(1)


class ModuleWithTrainingHooks(ForwardOnlyModule):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def configure_callbacks(self):
        return []


def create_custom_layer(operation_name):
    arguments = {"operation_name": operation_name}
    return {"layer": "module", "path": f"{__name__}.CustomConv", "arguments": arguments}


@pytest.fixture(autouse=True)
def _use_empty_project_directory(tmp_path, monkeypatch):
    """In the repository root, this file would be rejected as code that DVC does not track."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def test_example_network_builds_and_exports(monkeypatch):
    monkeypatch.chdir(ROOT)
    network = build_network(
        {"layer": "module", "path": "networks.residual:Net", "arguments": {"width": 4}}
    )
    (layer,) = summarize_layers(network)
    assert layer.output.shape == (10,)
    assert layer.receptive_field is None
    assert_onnx_parity(network)


@pytest.mark.parametrize("preceding_layers", [[], [{"layer": "conv", "filters": 4}]])
def test_custom_module_can_call_view(preceding_layers):
    network = build_network(*preceding_layers, create_custom_layer("view"))
    assert summarize_layers(network)[-1].output.shape == (10,)
    check_exportable(network)
    assert_onnx_parity(network)


@pytest.mark.parametrize("operation_name", ["len", "dropout", "non-divisible pool", "squeeze"])
def test_export_check_rejects_an_unexportable_module(operation_name):
    network = build_network(create_custom_layer(operation_name))
    with pytest.raises(PipelineError, match="cannot be exported"):
        check_exportable(network)


def test_project_code_that_dvc_does_not_track_is_rejected(tmp_path):
    (tmp_path / "my_net.py").write_text("from torch.nn import ReLU as Net")
    with pytest.raises(PipelineError, match="Move it into networks/"):
        build_network({"layer": "module", "path": "my_net.Net"})


def test_lightning_module_is_rejected_if_its_hooks_would_be_ignored():
    with pytest.raises(PipelineError, match="not configure_callbacks, configure_optimizers"):
        build_network({"layer": "module", "path": f"{__name__}.ModuleWithTrainingHooks"})


def test_lightning_module_with_only_a_forward_method_is_accepted():
    network = build_network({"layer": "module", "path": f"{__name__}.ForwardOnlyModule"})
    assert network(torch.zeros(2, 28, 28, 1)).shape == (2, 10)
