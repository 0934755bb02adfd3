import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline.training.adaptive_descent import AdaptiveDescent
from pipeline.training.muon import NEWTON_SCHULZ_COEFFICIENTS, orthogonalize_gradients
from pipeline.training.optimizers import build_schedule
from tests.support import create_recipe


def minimize_square(lr):
    """Take two adaptive steps on w² from w = 1. Return the final learning rate and weight."""
    weight = torch.ones(1, requires_grad=True)
    optimizer = AdaptiveDescent([weight], lr=lr, momentum=0.9)

    def compute_loss():
        weight.grad = 2 * weight.detach()
        return weight.detach().square()

    for _ in range(2):
        optimizer.step(compute_loss)
    return optimizer.param_groups[0]["lr"], weight.item()


def test_adaptive_descent_raises_the_learning_rate_after_an_improvement():
    lr, _ = minimize_square(lr=0.1)
    assert lr == pytest.approx(0.105)


def test_adaptive_descent_rejects_an_update_that_raises_the_loss():
    lr, weight = minimize_square(lr=2)
    assert lr == pytest.approx(1.4)
    assert weight == pytest.approx(1 - 1.4 * 2)


def test_step_schedule_drops_every_eight_epochs():
    optimizer = torch.optim.SGD([torch.ones(1)], 1)
    config = create_recipe("cifar-quick").training
    (compute_lr_factor,) = build_schedule(optimizer, config, 400, steps_per_epoch=10).lr_lambdas
    factors = [compute_lr_factor(step) for step in (0, 79, 80, 160)]
    assert factors == pytest.approx([1, 1, 0.1, 0.01])


@given(st.lists(st.tuples(st.sampled_from([2, 5, 40]), st.integers(1, 4)), min_size=1, max_size=4))
def test_muon_update_matches_newton_schulz_on_singular_values(shapes):
    torch.manual_seed(0)
    gradients = [torch.randn(filters, channels, 3, 3) for filters, channels in shapes]
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for gradient, update in zip(gradients, orthogonalize_gradients(gradients), strict=True):
        left, values, right = torch.linalg.svd(gradient.flatten(1) / gradient.norm(), False)
        for _ in range(3):
            values = a * values + b * values**3 + c * values**5
        assert torch.allclose(update.flatten(1), left * values @ right, atol=1e-3)
