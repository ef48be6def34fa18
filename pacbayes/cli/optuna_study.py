"""Adaptive search with Hydra's Optuna sweeper: what it may try, and how it is continued."""

from collections.abc import Sequence
from pathlib import Path

import optuna
from hydra.core.override_parser.types import Override, ValueType
from hydra_plugins.hydra_optuna_sweeper._impl import create_optuna_distribution_from_override
from omegaconf import DictConfig
from optuna import distributions
from sqlalchemy.exc import SQLAlchemyError

from pacbayes.certificate.digests import digest
from pacbayes.cli.overrides import assignment, for_plugins, one_line
from pacbayes.support.errors import PACBayesError

STUDY_FILE = "optuna.db"


def check(sweeper: DictConfig) -> None:
    """Refuse a search whose priors cannot be listed beforehand, or that has another aim."""
    for key in ("search_space", "custom_search_space"):
        if sweeper[key]:
            raise PACBayesError(
                f"The priors in hydra.sweeper.{key} cannot be counted beforehand. Declare the "
                "search on the command line or in hydra.sweeper.params."
            )
    if (direction := getattr(sweeper.direction, "name", sweeper.direction)) != "minimize":
        raise PACBayesError(
            f"hydra.sweeper.direction={direction} is not allowed: the search minimises one "
            "number, the bound. Leave it out."
        )
    for key in ("n_trials", "n_jobs"):
        if sweeper[key] < 1:
            raise PACBayesError(f"hydra.sweeper.{key}={sweeper[key]} must be at least 1.")


def grid(axis: Override) -> Sequence[object] | None:
    """The values that Optuna can give, or None for a continuum. Its range includes the end."""
    if axis.value_type == ValueType.GLOB_CHOICE_SWEEP:
        raise PACBayesError(f"Optuna cannot read {axis.input_line}. List the values.")
    try:
        # Private, but the count must be of what the sweeper really does.
        space = create_optuna_distribution_from_override(axis)
    except (ValueError, AssertionError) as error:
        raise PACBayesError(f"Optuna cannot read {axis.input_line}: {error}") from error
    if isinstance(space, distributions.CategoricalDistribution):
        return space.choices
    if isinstance(space, distributions.DiscreteUniformDistribution):
        return range(round((space.high - space.low) / space.q) + 1)
    return range(space.low, space.high + 1, space.step) if hasattr(space, "step") else None


def open_study(sweeper: DictConfig, folder: Path, *, started: int) -> list[str]:
    """Tie a stored study to the sweep in ``folder``, and return the overrides that select it.

    Its certificates paid for ``n_trials`` runs in all, so no other sweep may add to it.
    """
    storage = sweeper.storage or f"sqlite:///{for_plugins(folder / STUDY_FILE)}"
    name = sweeper.study_name or f"pacbayes-{digest(str(folder))[:8]}"
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        study = optuna.create_study(storage, study_name=name, load_if_exists=True)
    except (SQLAlchemyError, ImportError) as error:
        raise PACBayesError(f"Cannot open hydra.sweeper.storage: {one_line(error)}") from error
    owner = study.user_attrs.get("sweep")
    completed = sum(trial.value is not None for trial in study.trials)
    if (study.trials and owner != str(folder)) or completed > started:
        elsewhere = owner and owner != str(folder)
        resume = f", or resume it with hydra.sweep.dir={owner}" if elsewhere else ""
        raise PACBayesError(
            f"The study {name} already holds {len(study.trials)} trials, whose bounds did not pay "
            f"for more. Choose another hydra.sweeper.study_name{resume}."
        )
    study.set_user_attr("sweep", str(folder))
    chosen = [assignment("hydra.sweeper.study_name", name)]
    return chosen if sweeper.storage else [*chosen, assignment("hydra.sweeper.storage", storage)]


def remaining_trials(sweeper: DictConfig, *, started: int) -> list[str]:
    """Overrides that run only the trials that are left, in folders of their own."""
    overrides = [f"hydra.sweeper.n_trials={sweeper.n_trials - started}"]
    if started:
        overrides.append(assignment("hydra.sweep.subdir", f"{started}+${{hydra.job.num}}"))
    if "seed" in sweeper.sampler:
        # A resumed search with the same seed would propose its first trials again.
        overrides.append(f"hydra.sweeper.sampler.seed={(sweeper.sampler.seed or 0) + started}")
    return overrides
