"""The true risk of a run's predictors, on a distribution where it is an integral.

Weights are drawn whole and put into the plain network. Nothing is shared with the certifier's
sampler, so a fault there cannot move a bound and its truth together.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn

from pacbayes.certificate.weights import group, rotated
from pacbayes.data.synthetic import MarginDistribution
from pacbayes.runs.result import Result
from pacbayes.support.devices import full_precision
from pacbayes.support.runtime import derive_seed

POINTS = 2**14
POINTS_PER_DRAW = 64
VOTERS = 31


def true_risks(
    result: Result, distribution: MarginDistribution, *, points: int = POINTS
) -> dict[str, float]:
    """The true risk of the randomised predictor, and of the mean, drawn and prior networks."""
    names = ("randomized", "mean", "draw", "prior")
    return {name: true_risk(result, distribution, name, points=points) for name in names}


def true_risk(
    result: Result, distribution: MarginDistribution, predictor: str, *, points: int = POINTS
) -> float:
    """The true risk of one of those predictors, or of the ``vote``.

    To the error of the integral, ``randomized`` adds that of a mean over
    ``points / POINTS_PER_DRAW`` draws. ``VOTERS`` draws stand in for the exact vote.
    """
    outputs = outputs_of(result, predictor)
    return distribution.true_risk(lambda inputs: outputs(inputs).argmax(dim=1), points=points)


def outputs_of(
    result: Result, predictor: str, *, points_per_draw: int = POINTS_PER_DRAW
) -> Callable[[Tensor], Tensor]:
    """A predictor as a function of a batch. The vote's outputs are its counts of votes."""
    if predictor not in ("randomized", "vote"):
        return partial(_outputs, result.network(predictor))
    seed = derive_seed("truth", result.certificate.digests.noise)
    generator = torch.Generator().manual_seed(seed)
    draws = _draws(result, generator)

    def randomized(inputs: Tensor) -> Tensor:
        # Points may come in order of x. Shuffled, each draw is scored over the whole range.
        order = torch.randperm(len(inputs), generator=generator)
        blocks = inputs[order].split(points_per_draw)
        return torch.cat([next(draws)(block) for block in blocks])[order.argsort()]

    def vote(inputs: Tensor) -> Tensor:
        ballots = torch.stack([_outputs(network, inputs) for network in islice(draws, VOTERS)])
        return (ballots == ballots.amax(dim=2, keepdim=True)).sum(dim=0)

    return full_precision()(randomized if predictor == "randomized" else vote)


def _draws(result: Result, generator: torch.Generator) -> Iterator[nn.Module]:
    """One plain network, again and again, each time holding fresh weights from the posterior."""
    network = result.network("mean")
    means, stds = (group(result.certified.posterior, part) for part in ("mean", "std"))
    bases = {name: torch.tensor(basis).float() for name, basis in result.certified.bases.items()}
    gaussians = [
        (
            network.get_parameter(name),
            torch.tensor(means[name]),
            torch.tensor(stds[name]),
            bases.get(name),
        )
        for name in sorted(means)
    ]
    while True:
        for weights, mean, std, basis in gaussians:
            if result.certificate.prior.family == "gaussian":
                weights.normal_(generator=generator)
            else:
                signs = torch.randint(2, weights.shape, generator=generator) - 0.5
                weights.exponential_(2**0.5, generator=generator).copysign_(signs)
            noise = weights * std
            weights.copy_(mean + (noise if basis is None else rotated(noise, basis.T)))
        yield network


@full_precision()
def _outputs(network: nn.Module, inputs: Tensor) -> Tensor:
    return network(inputs.clone())  # A network may edit its input in place.
