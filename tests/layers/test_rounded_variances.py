"""Training may round a large layer's variances to bfloat16. The oracle is plain float64 algebra."""

import pytest
import torch

from pacbayes.layers import fast_sampler
from pacbayes.layers.fast_sampler import linear_moments


def random_layer(size, scale=1.0):
    """Inputs, means, variances and a basis. As after training, the variances differ widely."""
    generator = torch.Generator().manual_seed(size)
    x, means, log_stds, matrix = torch.randn(4, size, size, generator=generator)
    variances = (scale * log_stds.exp()) ** 2
    return x.relu(), means, variances, torch.linalg.qr(matrix).Q


def moments_and_gradients(moments, x, means, variances, basis):
    leaves = [tensor.clone().requires_grad_() for tensor in (x, variances)]
    mean, std = moments(leaves[0], means, leaves[1], basis)
    slopes = torch.randn(std.shape, generator=torch.Generator().manual_seed(1))
    return mean, std, *torch.autograd.grad((slopes * std).sum(), leaves)


def ours(x, means, variances, basis):
    return linear_moments(x, [means], [variances], basis)


def oracle(x, means, variances, basis):
    x, means, variances, basis = (each.double() for each in (x, means, variances, basis))
    return x @ means.T, ((x @ basis) ** 2 @ variances.T).sqrt()


@pytest.mark.parametrize("scale", [1.0, 1e-8])
def test_a_large_layers_stds_and_their_gradients_stay_within_a_percent(monkeypatch, scale):
    monkeypatch.setattr(fast_sampler, "HAS_AMX", True)
    layer = random_layer(300, scale)
    mean, std, *gradients = moments_and_gradients(ours, *layer)
    _, true_std, *true_gradients = moments_and_gradients(oracle, *layer)

    assert torch.equal(mean, torch.nn.functional.linear(*layer[:2]))
    assert std.dtype == torch.float32 and torch.equal(std, std.bfloat16().float())
    errors = std / true_std - 1
    assert errors.square().mean().sqrt() < 0.01
    assert errors.mean().abs() < 1e-3
    for gradient, true in zip(gradients, true_gradients, strict=True):
        assert (gradient - true).norm() < 0.01 * true.norm()


@pytest.mark.parametrize(
    ("has_amx", "size", "rows"), [(True, 100, 100), (True, 800, 32), (False, 300, 300)]
)
def test_nothing_is_rounded_where_that_would_not_be_faster(monkeypatch, has_amx, size, rows):
    monkeypatch.setattr(fast_sampler, "HAS_AMX", has_amx)
    x, *parameters = random_layer(size)
    layer = x[:rows], *parameters
    torch.testing.assert_close(ours(*layer)[1].double(), oracle(*layer)[1], rtol=1e-5, atol=0)


def test_a_row_of_zeros_has_a_finite_gradient_when_rounded(monkeypatch):
    monkeypatch.setattr(fast_sampler, "HAS_AMX", True)
    x, *parameters = random_layer(300)
    x[0] = 0
    assert all(each.isfinite().all() for each in moments_and_gradients(ours, x, *parameters))
