"""Making a prior: a learner is handed the permitted rows alone, and its result is sealed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pacbayes.certificate.learnt_stds import Scope
from pacbayes.certificate.record import Family, PriorKind
from pacbayes.certificate.risks import CrossEntropy, Risk, miss_limit
from pacbayes.certifier.assumptions import GIVES_PROBABILITIES, check_combination
from pacbayes.certifier.checks import find_problems, refuse, stored_copy
from pacbayes.certifier.cut import Cut
from pacbayes.certifier.losses import class_count, settle_risk
from pacbayes.certifier.networks import (
    HEAD,
    choose_gaussian,
    eval_copy,
    gives_probabilities,
    is_constant,
    jittered,
    scale_of,
    tensors,
)
from pacbayes.certifier.noise import check_std
from pacbayes.certifier.prior import DEFAULT_EPSILON, Prior, rows_seen, set_private_head
from pacbayes.certifier.rows import Rows
from pacbayes.certifier.split import Split
from pacbayes.support.devices import check_memory, full_precision
from pacbayes.support.errors import PACBayesError
from pacbayes.support.runtime import QUIET, Runtime, seeded

RELATIVE_STD = {"split": 0.02, "pretrained": 0.05, "random": 0.5, "private": 1.0, "fixed": 0.05}
PRETRAINED_STATEMENT = "The network's initial weights never saw these rows."
PROBE_ROWS = 7

Builder = Callable[[Tensor, int], tuple[nn.Module, Mapping[str, Tensor]]]
"""From a batch of zeros and a seed to a plain network, and the stds that it declares."""
Learner = Callable[[nn.Module, Rows], object]
"""Trains the network in place, or returns a trained one with the same tensors."""


@dataclass(frozen=True, kw_only=True)
class PriorRecipe:
    """All that shapes a prior, besides its network and its learner."""

    kind: PriorKind
    risk: Risk
    gaussian: Sequence[str] | None = None
    std: float | None = None
    relative_std: float | None = None
    epsilon: float | None = None
    statement: str | None = None
    family: Family = "gaussian"
    learn_std: Scope | None = None
    keep_head: bool = False
    seed: int = 0


def seal_prior(
    build: Builder, learner: Learner, split: Split, recipe: PriorRecipe, runtime: Runtime = QUIET
) -> Prior:
    """The only way from rows to a prior. Neither callable is ever given a bound row."""
    kind, seed, risk = recipe.kind, recipe.seed, settle_risk(recipe.risk, split)
    check_combination(risk, kind, split)
    if kind == "split" and not len(split.prior_rows):
        raise PACBayesError("A split prior needs prior rows. Give the Split a fraction above 0.")
    if recipe.std is not None:
        check_std(torch.tensor(recipe.std, dtype=torch.float64), "every weight (prior.std)")
    statement = recipe.statement or (
        PRETRAINED_STATEMENT if kind in ("pretrained", "fixed") else None
    )
    rows, rows_digest = rows_seen(kind, split)
    first = split.bound_rows.inputs[:1]
    example = first.new_zeros((2, *first.shape[1:]))

    built, declared = build(example.clone(), seed)
    network = eval_copy(built)
    head_only = recipe.gaussian is None and kind in ("pretrained", "private", "fixed")
    names, problems = choose_gaussian(network, [HEAD] if head_only else recipe.gaussian)
    check_memory(sum(network.get_parameter(name).numel() for name in names))
    if statement is None:
        problems += _signs_of_training(network, build(example.clone(), seed + 1)[0])
    refuse(problems + _problems_on_rows(network, names, split, risk))

    if kind not in ("private", "fixed") and len(rows):
        # The learner gets a copy, and only tensors come back: it keeps no hold on the prior.
        student = eval_copy(network)
        if kind == "pretrained":
            for name, parameter in student.named_parameters():
                parameter.requires_grad_(name in names)
        with seeded("learner", seed):
            returned = learner(student, rows)
        trained = returned if isinstance(returned, nn.Module) else student
        network = stored_copy(network, trained.cpu(), example)

    cut = Cut(network, names, example)
    epsilon = (recipe.epsilon or DEFAULT_EPSILON) if kind == "private" else None
    if epsilon is not None:
        set_private_head(cut, rows, epsilon, seed, runtime)
    stds = {name: _std(network, name, recipe, declared) for name in names}
    if kind == "random" and cut.linear_head and not recipe.keep_head:
        # A random head's opinions are noise, which the posterior would have to pay to undo.
        for parameter in cut.body[cut.head_index].parameters():
            nn.init.zeros_(parameter)
    return Prior(
        kind=kind,
        risk=risk,
        network=network,
        stds=stds,
        cut=cut,
        example=example,
        seed=seed,
        split_digest=split.digest,
        rows_digest=rows_digest,
        epsilon=epsilon,
        statement=statement,
        family=recipe.family,
        learn_std=recipe.learn_std,
    )


def _signs_of_training(network: nn.Module, reseeded: nn.Module) -> list[str]:
    """Weights and running statistics that are neither constant nor changed by another seed."""
    others = tensors(reseeded)
    same = [
        name
        for name, tensor in tensors(network).items()
        if isinstance(tensor, nn.Parameter) or name.endswith(("running_mean", "running_var"))
        if not is_constant(tensor) and name in others and torch.equal(tensor, others[name])
    ]
    problem = (
        f"{', '.join(same[:3])} came out the same under two seeds, so they may have been trained "
        "on these rows (if they never saw them, say so in prior.statement, or declare "
        'prior="pretrained" to freeze all but the head; if the factory calls manual_seed, remove '
        "that)"
    )
    return [problem] if same else []


def _problems_on_rows(
    network: nn.Module, gaussian: Sequence[str], split: Split, risk: Risk
) -> list[str]:
    """These bound rows can only get the network refused, and only throw-away copies meet them."""
    probe = split.bound_rows.inputs[:PROBE_ROWS].clone()
    classes = class_count(risk, split)
    problems = find_problems(jittered(network, gaussian), gaussian, probe, classes=classes)
    if miss_limit(risk) and not problems:
        with full_precision():
            outputs = eval_copy(network)(probe).shape[1]
        if outputs != 2:
            return [f"it gives {outputs} logits, and the threshold of risk.max_miss needs two"]
    if isinstance(risk, CrossEntropy) and not problems and gives_probabilities(network, probe):
        return [GIVES_PROBABILITIES]
    return problems


def _std(
    network: nn.Module, name: str, recipe: PriorRecipe, declared: Mapping[str, Tensor]
) -> Tensor:
    if recipe.std is not None:
        std = torch.tensor(recipe.std, dtype=torch.float32)
    elif name in declared and recipe.relative_std is None:
        std = declared[name].clone()
    else:
        std = scale_of(network, name) * (recipe.relative_std or RELATIVE_STD[recipe.kind])
    if not std.isfinite().all():
        raise PACBayesError(f"Training the prior diverged: {name} is not finite. Lower prior.lr.")
    check_std(std, name)
    return std
