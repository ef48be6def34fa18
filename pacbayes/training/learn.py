"""Making a prior of any kind, and sealing it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pacbayes.data.rows import Rows
from pacbayes.data.split import Split
from pacbayes.digests import digest
from pacbayes.errors import PACBayesError
from pacbayes.nn.checks import find_problems, refuse, where_state_is
from pacbayes.nn.conversion import HEAD, choose_gaussian, eval_copy, scale_of, tensors
from pacbayes.nn.parameter import check_std
from pacbayes.nn.probes import jittered, learns_nothing, same_logits, signature
from pacbayes.nn.stages import Stages
from pacbayes.priors.initial import Factory, build, trained_tensors
from pacbayes.priors.prior import Prior, rows_seen
from pacbayes.priors.private import DEFAULT_EPSILON, set_private_head
from pacbayes.runtime import QUIET, Curves, Runtime, world_size
from pacbayes.settings import PriorKind, PriorSettings
from pacbayes.training.cache import network_key, software_key, train_once
from pacbayes.training.loop import train
from pacbayes.training.prior_module import Augment, PriorModule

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
            'trained on these rows (if they never saw them, declare prior="pretrained", or give '
            "prior.statement)"
        )
    classes = int(torch.cat([split.prior_rows.labels, split.bound_rows.labels]).max()) + 1
    refuse(problems + find_problems(jittered(network, names), names, probe, classes=classes))

    curves: Curves = []
    # Where only the body is trained, the stem's features are computed once for every stage.
    cut = Stages(network, names, example)
    stages = (
        cut if kind != "split" or (cut.head_only and learns_nothing(cut.stem, example)) else None
    )
    if settings.learnt and len(rows) and settings.epochs:
        if stages is not None:
            for name, parameter in network.named_parameters():
                parameter.requires_grad_(name in names)
        # A checkpoint outlives an upgrade; a cached prior stands in for training, so it may not.
        key = cache_key = ""
        if runtime.prior_cache or runtime.checkpoints:
            key = digest(network_key(network), rows_digest, names, world_size())
            shaping = (settings.model_dump(), repr(augment), seed, repr(runtime.trainer))
            cache_key = digest(key, software_key(network), shaping)

        def fit() -> Curves:
            untrained = eval_copy(network)
            history = _train(network, stages, rows, settings, augment, seed, runtime, key)
            _check_storable(network, untrained, example, runtime)
            return history

        curves = train_once(network, fit, cache_key, runtime)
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


def _train(
    network: nn.Module,
    stages: Stages | None,
    rows: Rows,
    settings: PriorSettings,
    augment: Augment | None,
    seed: int,
    runtime: Runtime,
    key: str,
) -> Curves:
    """Fit the whole network, or the body of ``stages``. ``rows`` are all that this can reach."""
    validation = settings.validation_fraction
    if validation is None:
        # Labels of tables are noisy, and a network soon memorises them.
        validation = 0.15 if rows.inputs[:1].ndim < 4 and len(rows) >= 200 else 0.0
    stem = None
    if stages is not None and augment is None:
        rows = Rows(stages.features(rows.inputs, runtime), rows.labels)
    elif stages is not None:
        stem = eval_copy(stages.stem)
    module = PriorModule(
        network if stages is None else stages.body,
        rows,
        settings,
        validation_fraction=validation,
        stem=stem,
        augment=augment,
        seed=seed,
    )
    train(module, runtime, key=key)
    return module.curves


def _check_storable(
    network: nn.Module, untrained: nn.Module, example: Tensor, runtime: Runtime
) -> None:
    """What training learnt must lie in the tensors, which are all that is sealed and saved."""
    rebuilt = eval_copy(untrained, tensors(network))
    if not same_logits(signature(rebuilt, example), signature(network, example)):
        # Resumed from these, the network would come back without its state, and pass.
        for path in runtime.checkpoints.glob("prior-*.ckpt") if runtime.checkpoints else ():
            path.unlink(missing_ok=True)
        refuse(
            [
                f"training left state outside its parameters and buffers"
                f"{where_state_is(network, rebuilt)} (use register_buffer)"
            ]
        )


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
