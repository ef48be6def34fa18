"""Making a prior of any kind, and sealing it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pacbayes.data.split import Split
from pacbayes.errors import PACBayesError
from pacbayes.nn.checks import find_problems, refuse
from pacbayes.nn.conversion import HEAD, choose_gaussian, scale_of
from pacbayes.nn.parameter import check_std
from pacbayes.nn.probes import jittered, learns_nothing
from pacbayes.nn.stages import Stages
from pacbayes.priors.initial import Factory, build, trained_tensors
from pacbayes.priors.prior import Prior, rows_seen
from pacbayes.priors.private import DEFAULT_EPSILON, set_private_head
from pacbayes.runtime import QUIET, Curves, Runtime
from pacbayes.settings import PriorKind, PriorSettings
from pacbayes.training.prior_module import Augment
from pacbayes.training.prior_training import PriorTraining

RELATIVE_STD = {"split": 0.02, "pretrained": 0.05, "random": 0.5, "private": 1.0}
PRETRAINED_STATEMENT = "The network's initial weights never saw these rows."
PROBE_ROWS = 7


def learn_prior(
    make_network: Factory,
    split: Split,
    prior: PriorKind | PriorSettings = "split",
    *,
    gaussian: str | Sequence[str] | None = None,
    augment: Augment | None = None,
    seed: int = 0,
    runtime: Runtime = QUIET,
) -> Prior:
    """Build the network, fit it as ``prior`` says, and seal it to ``split``.

    ``gaussian`` chooses parameters by name, or ``"head"``. ``augment`` maps a batch of inputs to a
    randomly changed one, and is used in this training alone.
    """
    settings = prior if isinstance(prior, PriorSettings) else PriorSettings(kind=prior)
    _check_fit(settings, split, augment)
    kind = settings.kind
    statement = settings.statement or (PRETRAINED_STATEMENT if kind == "pretrained" else None)
    if gaussian is None and kind in ("pretrained", "private"):
        gaussian = HEAD

    # These rows can only get the network refused, and only a throw-away copy runs on them.
    probe = split.bound_rows.inputs[:PROBE_ROWS].clone()
    example = probe.new_zeros((2, *probe.shape[1:]))
    rows, rows_digest = rows_seen(kind, split)
    network, declared = build(make_network, example, seed=seed)
    names, problems = choose_gaussian(
        network, [gaussian] if isinstance(gaussian, str) else gaussian
    )
    if statement is None and (trained := trained_tensors(make_network, example, seed=seed)):
        problems.append(
            f"{', '.join(trained[:3])} came out the same under two seeds, so they may have been "
            "trained on these rows (if they never saw them, say so in prior.statement, or declare "
            'prior="pretrained" to freeze all but the head; if the factory calls manual_seed, '
            "remove that)"
        )
    classes = int(torch.cat([split.prior_rows.labels, split.bound_rows.labels]).max()) + 1
    refuse(problems + find_problems(jittered(network, names), names, probe, classes=classes))

    curves: Curves = []
    # Where only the body is trained, the stem's features are computed once for every stage.
    cut = Stages(network, names, example)
    fixed_stem = kind != "split" or (cut.head_only and learns_nothing(cut.stem, example))
    stages = cut if fixed_stem else None
    if settings.learnt and len(rows) and settings.epochs:
        training = PriorTraining(network, stages, rows, settings, augment, seed, runtime)
        curves = training.run(names, rows_digest, example)
    network.eval()
    # A stem that was trained is cut afterwards, so that no stale feature outlives training.
    stages = stages or Stages(network, names, example)
    epsilon = (settings.epsilon or DEFAULT_EPSILON) if kind == "private" else None
    if epsilon is not None:
        set_private_head(stages, rows, epsilon, seed, runtime)
    stds = {name: _std(network, name, settings, declared) for name in names}
    if kind == "random" and stages.linear_head:
        # A random head's opinions are noise, which the posterior would have to pay to undo.
        for parameter in stages.body[-1].parameters():
            nn.init.zeros_(parameter)
    return Prior(
        kind=kind,
        network=network,
        stds=stds,
        stages=stages,
        example=example,
        seed=seed,
        split_digest=split.digest,
        rows_digest=rows_digest,
        epsilon=epsilon,
        statement=statement,
        curves=curves,
    )


def _check_fit(settings: PriorSettings, split: Split, augment: Augment | None) -> None:
    if settings.fraction and settings.fraction != split.fraction:
        raise PACBayesError(
            f"prior.fraction={settings.fraction}, but the Split has fraction={split.fraction}."
        )
    if settings.kind == "split" and not len(split.prior_rows):
        raise PACBayesError("A split prior needs prior rows. Give the Split a fraction above 0.")
    if augment is not None and not (settings.learnt and len(split.prior_rows)):
        raise PACBayesError(
            f"augment applies to a prior's training, and this {settings.kind} prior has none."
        )
    if settings.std is not None:
        check_std(torch.tensor(settings.std, dtype=torch.float64), "every weight (prior.std)")


def _std(
    network: nn.Module, name: str, settings: PriorSettings, declared: dict[str, Tensor]
) -> Tensor:
    if settings.std is not None:
        std = torch.tensor(settings.std, dtype=torch.float32)
    elif name in declared and settings.relative_std is None:
        std = declared[name]
    else:
        std = scale_of(network, name) * (settings.relative_std or RELATIVE_STD[settings.kind])
    if not std.isfinite().all():
        raise PACBayesError(f"Training the prior diverged: {name} is not finite. Lower prior.lr.")
    check_std(std, name)
    return std
