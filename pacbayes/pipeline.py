"""The whole job: split, prior, posterior, certificate, measurements."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from pacbayes.bounds.theorems import Theorem
from pacbayes.data.datasets import as_inputs, as_rows
from pacbayes.data.duplicates import Repeats
from pacbayes.data.rows import Inputs, Rows, check_like
from pacbayes.data.split import Split
from pacbayes.digests import digest
from pacbayes.errors import PACBayesError
from pacbayes.evaluation.certifier import Certifier
from pacbayes.evaluation.measurements import flatness, majority_class_error, measure_errors
from pacbayes.evaluation.predictors import Predictors
from pacbayes.priors.initial import Factory
from pacbayes.priors.posterior import Posterior
from pacbayes.result import Result
from pacbayes.runtime import Runtime, Stopwatch, join_ranks, world_size
from pacbayes.settings import CertificateSettings, PosteriorSettings, PriorKind, PriorSettings
from pacbayes.training.learn import learn_prior
from pacbayes.training.loop import check_trainer_settings, train
from pacbayes.training.posterior_module import PACBayesModule
from pacbayes.training.prior_module import Augment


def fit(
    make_network: Factory,
    train_set: Any,
    test_set: Any = None,
    *,
    prior: PriorKind | PriorSettings = "split",
    posterior: PosteriorSettings | None = None,
    gaussian: str | Sequence[str] | None = None,
    augment: Augment | None = None,
    delta: float = 0.05,
    theorem: Theorem | None = None,
    trials: int | None = None,
    priors_tried: int = 1,
    runs_tried: int | None = None,
    unlabelled: Any = None,
    seed: int = 0,
    split_seed: int = 0,
    trainer: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Result:
    """Train ``make_network()`` with Gaussian weights, and certify its error on unseen rows.

    Datasets yield ``(x, integer label)``. docs/python.md describes each argument.
    """
    if not isinstance(posterior, PosteriorSettings | None):
        raise PACBayesError(f"posterior={posterior!r} must be a pb.PosteriorSettings(…).")
    for name, value in (("seed", seed), ("split_seed", split_seed)):
        if not isinstance(value, Integral):
            raise PACBayesError(f"{name}={value!r} must be a whole number.")
    plan = Plan(
        prior=prior if isinstance(prior, PriorSettings) else PriorSettings(kind=prior),
        posterior=posterior or PosteriorSettings(),
        certificate=CertificateSettings(
            delta=delta,
            theorem=theorem,
            trials=trials,
            priors_tried=priors_tried,
            runs_tried=runs_tried,
        ),
        gaussian=gaussian,
        augment=augment,
        seed=int(seed),
    )
    rows = as_rows(train_set)
    return run(
        make_network,
        Split(rows, fraction=plan.prior.split_fraction(len(rows)), seed=split_seed),
        None if test_set is None else as_rows(test_set),
        None if unlabelled is None else as_inputs(unlabelled),
        plan,
        Runtime(trainer=trainer or {}, progress=progress),
    )


@dataclass(frozen=True, kw_only=True)
class Plan:
    prior: PriorSettings
    posterior: PosteriorSettings
    certificate: CertificateSettings
    gaussian: str | Sequence[str] | None = None
    augment: Augment | None = None
    seed: int = 0


def run(
    make_network: Factory,
    split: Split,
    test: Rows | None,
    unlabelled: Inputs | None,
    plan: Plan,
    runtime: Runtime,
) -> Result:
    watch = Stopwatch()
    _join(runtime)
    _check_rows(split, test, unlabelled)
    with watch.time("prior"):
        prior = learn_prior(
            *(make_network, split, plan.prior),
            gaussian=plan.gaussian,
            augment=plan.augment,
            seed=plan.seed,
            runtime=runtime,
        )
    with watch.time("posterior"):
        posterior = Posterior(prior)
        delta = plan.certificate.budget.bound
        module = PACBayesModule(
            posterior, split, plan.posterior, delta=delta, seed=plan.seed, runtime=runtime
        )
        # A posterior that learnt from other rows may have met what are now the test rows.
        train(module, runtime, key=digest(prior.digest, split.bound_digest))
    with watch.time("certify"):
        certifier = Certifier(prior, posterior.snapshot(), split, seed=plan.seed, runtime=runtime)
    certificate = certifier.certify(plan.certificate, test, unlabelled, watch=watch)

    predictors = Predictors(
        prior, certifier.gaussians, certifier.noise, draw=certifier.draw, runtime=runtime
    )
    with runtime.stage("Measuring", 2) as advance:
        test_error = {} if test is None else measure_errors(predictors, test)
        advance(1)
        profile = flatness(predictors, test or split.bound_rows)
    prior.stages.forget_features()
    holdout = certificate.claim("prior", "holdout")
    metrics = {
        "test_error": test_error,
        "test_rows": len(test or ()),
        "holdout_bound": holdout.bound if holdout else None,
        "majority_class_error": majority_class_error(split.bound_rows),
        "flatness": {"rows": "test" if test else "bound", **profile},
        "kl_by_tensor": certifier.weights.kl_by_tensor(),
        "tensors": prior.fates,
        "curves": prior.curves + module.curves,
        "seconds": watch.seconds(),
    }
    return Result(posterior, certificate, metrics)


def _join(runtime: Runtime) -> None:
    check_trainer_settings(runtime.trainer)
    join_ranks(runtime.device)
    wanted = runtime.trainer.get("devices", 1) * runtime.trainer.get("num_nodes", 1)
    if wanted not in (1, world_size()):
        raise PACBayesError(
            f"The trainer asks for {wanted} processes, but {world_size()} were started. Launch "
            "the script with torchrun."
        )


def _check_rows(split: Split, test: Rows | None, unlabelled: Inputs | None) -> None:
    """Refuse now what would otherwise fail after training."""
    example = split.bound_rows.inputs[:1]
    if test is not None:
        check_like(test.inputs, example, "test")
    if unlabelled is not None:
        check_like(unlabelled, example, "unlabelled")
    Repeats(split.prior_rows.inputs, split.bound_rows.inputs).warn()
