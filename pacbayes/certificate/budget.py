"""How δ is shared: among a claim's steps, a search's priors and runs, and learnt stds."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from pacbayes.bounds.checks import check_count, check_delta
from pacbayes.bounds.theorems import Theorem
from pacbayes.risks import SecondRisk, as_risk
from pacbayes.support.errors import PACBayesError
from pacbayes.support.settings import Count, Settings

# Part of the format. More trials make up for a small share, which the theorem cannot do.
SAMPLING_SHARE = 0.1

Scope = Literal["network", "layer"]
SEALED_STEP, STEPS_PER_NAT, LAST_STEP = 150, 50, 750


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Each property is what one step may spend so that its claim holds at ``delta``.

    A claim then holds for all the runs of the search at once, and so for the best of them.
    """

    delta: float
    priors_tried: int = 1
    runs_tried: int = 1

    def __post_init__(self) -> None:
        check_delta(self.delta)
        check_count("priors_tried", self.priors_tried, least=1)
        check_count("runs_tried", self.runs_tried, least=1)

    @property
    def bound(self) -> float:
        """The theorem holds for all posteriors at once, so only priors pay."""
        return self.delta * (1 - SAMPLING_SHARE) / self.priors_tried

    @property
    def sampling(self) -> float:
        """A Monte Carlo step: the trials, or the count of disagreements."""
        return self.delta * SAMPLING_SHARE / self.runs_tried

    @property
    def bound_beside_disagreement(self) -> float:
        """The theorem's share in a claim that has two Monte Carlo steps."""
        return self.delta * (1 - 2 * SAMPLING_SHARE) / self.priors_tried

    @property
    def draw(self) -> float:
        """Every run draws anew, and may have picked its prior by looking at earlier runs."""
        return self.delta / (self.priors_tried * self.runs_tried)

    @property
    def holdout(self) -> float:
        return self.delta / self.priors_tried

    def picking(self, kept: int, rounds: int) -> float:
        """Every run picks anew. The last round has half of its δ, and the others share the rest."""
        share = 1 / 2 if kept == rounds else 1 / (2 * rounds)
        return share * self.delta / max(self.priors_tried, self.runs_tried)

    @property
    def test_rows(self) -> float:
        return self.delta / self.runs_tried


class CertificateSettings(Settings):
    """What is claimed, and how much sampling backs it."""

    prefix = "certificate."

    delta: Annotated[float, Field(gt=0, lt=1)] = 0.05
    theorem: Theorem | None = None
    trials: Count | None = None
    slack: Annotated[float, Field(gt=0, lt=1)] | None = None
    priors_tried: Count = 1
    runs_tried: Count | None = None
    also: SecondRisk | None = None
    tuned: Annotated[str, Field(min_length=1)] | None = None

    @field_validator("also", mode="before")
    @classmethod
    def _as_risk(cls, given: Any) -> Any:
        if given is not None and not isinstance(given := as_risk(given), SecondRisk):
            raise ValueError("it must be error, top_k or cross_entropy")
        return given

    @property
    def budget(self) -> Budget:
        # Whoever tried K priors certified at least K times, unless they say otherwise.
        runs = self.runs_tried or self.priors_tried
        return Budget(delta=self.delta, priors_tried=self.priors_tried, runs_tried=runs)


def check_declared(*, priors_tried: bool, runs_tried: bool) -> None:
    """A job of a search that another program runs cannot count it, so both counts must be given."""
    if os.environ.get("WANDB_SWEEP_ID") and not (priors_tried and runs_tried):
        raise PACBayesError(
            "This job is one of a wandb sweep (WANDB_SWEEP_ID is set), whose best bound holds only "
            "if every job pays for all of them. Add certificate.priors_tried=K (every prior that "
            "the sweep could reach) and certificate.runs_tried=N (its run_cap) to the sweep's "
            "command, or in Python pass priors_tried and runs_tried."
        )


def declared_settings(
    priors_tried: int | None, runs_tried: int | None, **others: Any
) -> CertificateSettings:
    """The settings of a call from Python, in which a count that was not given is None."""
    check_declared(priors_tried=priors_tried is not None, runs_tried=runs_tried is not None)
    priors = 1 if priors_tried is None else priors_tried
    return CertificateSettings(priors_tried=priors, runs_tried=runs_tried, **others)


def owner(name: str, scope: Scope) -> str:
    """What chooses the step of the tensor ``name``: its layer, or the whole network."""
    return "network" if scope == "network" else name.rpartition(".")[0] or name


@dataclass(frozen=True)
class LearntStds:
    """The prior stds that a posterior chose, and their price (Dziugaite and Roy 2017).

    Step j = 1, 2, … multiplies the sealed stds by exp((SEALED_STEP − j)/STEPS_PER_NAT), and has the
    share 6/(π²j²) of δ. With no ``scope`` the stds are the sealed ones.
    """

    scope: Scope | None = None
    steps: Mapping[str, int] = field(default_factory=dict)

    def check(self, names: list[str]) -> None:
        owners = {owner(name, self.scope) for name in names} if self.scope else set()
        whole = all(type(j) is int and 1 <= j <= LAST_STEP for j in self.steps.values())
        if set(self.steps) != owners or not whole:
            raise PACBayesError(
                f"prior.std_steps is {dict(self.steps)}, but with prior.learn_std={self.scope} it "
                f"must give each of {sorted(owners)} a step from 1 to {LAST_STEP}."
            )

    def factor(self, name: str) -> float:
        step = self.steps[owner(name, self.scope)] if self.scope else SEALED_STEP
        return math.exp((SEALED_STEP - step) / STEPS_PER_NAT)

    @property
    def nats(self) -> float:
        """What the choice adds to KL, and to a draw's log density ratio."""
        return math.fsum(math.log((math.pi * step) ** 2 / 6) for step in self.steps.values())
