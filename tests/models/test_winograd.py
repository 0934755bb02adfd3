import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pipeline.models import winograd
from pipeline.training.trainer import create_initial_network
from tests.support import create_recipe


@given(st.integers(4, 35), st.integers(4, 35), st.integers(0, 2), st.integers(1, 2), st.booleans())
def test_outputs_and_gradients_match_conv2d(height, width, padding, pool_size, has_bias):
    torch.manual_seed(0)
    conv = winograd.WinogradConv(winograd.MIN_CHANNEL_COUNT, 33, 3, padding=padding, bias=has_bias)
    conv.next_pool_size = pool_size
    inputs = torch.randn(
        winograd.MIN_BATCH_SIZE, conv.in_channels, height, width, requires_grad=True
    )
    output = conv(inputs)
    reference = nn.Conv2d.forward(conv, inputs)
    assert "Convolution" in reference.grad_fn.name()
    assert "Convolution" not in output.grad_fn.name()
    assert output.shape[2:] == tuple(size // pool_size * pool_size for size in reference.shape[2:])
    reference = reference[..., : output.shape[2], : output.shape[3]]
    output_gradient = torch.randn_like(output)

    def list_output_and_gradients(result):
        return [result, *torch.autograd.grad(result, (inputs, *conv.parameters()), output_gradient)]

    pairs = zip(
        list_output_and_gradients(output), list_output_and_gradients(reference), strict=True
    )
    for actual, expected in pairs:
        assert (actual - expected).norm() < 3e-4 * expected.norm()


def test_network_output_is_close_with_winograd_disabled(synthetic_photos):
    network = create_initial_network(synthetic_photos, create_recipe("cifar-fast"))
    images = torch.tensor(synthetic_photos.splits["train"].images)
    logits = network(images)
    with winograd.disable_winograd():
        assert 0 < (logits - network(images)).norm() < 1e-3 * logits.norm()
    assert torch.equal(logits, network(images))
