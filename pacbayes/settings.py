"""The settings of each stage, checked when they are made. ``None`` picks a value that suits."""

import difflib
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pacbayes.bounds.budget import Budget
from pacbayes.bounds.theorems import Theorem
from pacbayes.errors import PACBayesError

PriorKind = Literal["split", "random", "pretrained", "private"]
Objective = Literal["kl", "quadratic", "lambda", "mcallester", "elbo"]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=1)]
Epochs = Annotated[int, Field(ge=0)]

LEARNT_KINDS = ("split", "pretrained")


def unknown_key(key: str, known: Iterable[str], *, prefix: str = "") -> PACBayesError:
    known = sorted(known)
    close = difflib.get_close_matches(key, known, n=1)
    hint = f"Did you mean {prefix}{close[0]}?" if close else f"Known: {', '.join(known)}."
    return PACBayesError(f"{prefix}{key} is not a setting. {hint}")


def explain(error: ValidationError, *, prefix: str, known: Iterable[str]) -> PACBayesError:
    """The first fault, on one line, under its config key."""
    fault = error.errors()[0]
    key = str(fault["loc"][0])
    if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return unknown_key(key, known, prefix=prefix)
    reason = fault["msg"].replace("Input should", "it must").removeprefix("Value error, ")
    return PACBayesError(f"{prefix}{key}={fault['input']!r} is not allowed: {reason}.")


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    prefix: ClassVar[str]

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise explain(error, prefix=self.prefix, known=type(self).model_fields) from None
        self._check()

    def _check(self) -> None:
        """Refuse combinations of values."""


class PriorSettings(Settings):
    """How the prior is made. See docs/configuration.md for each field."""

    prefix = "prior."

    kind: PriorKind = "split"
    fraction: Fraction | None = None
    relative_std: Positive | None = None
    std: Positive | None = None
    epochs: Epochs = 20
    lr: Positive | None = None
    batch_size: Annotated[int, Field(ge=2)] | None = None
    weight_decay: NonNegative = 0.05
    label_smoothing: Fraction = 0.1
    validation_fraction: Fraction | None = None
    epsilon: Positive | None = None
    statement: Annotated[str, Field(min_length=1)] | None = None

    def _check(self) -> None:
        if self.kind == "split" and self.fraction == 0:
            raise PACBayesError(
                "prior.fraction=0 leaves a split prior no rows. For a data-free prior, use "
                "prior=random."
            )
        if self.epsilon is not None and self.kind != "private":
            raise PACBayesError(f"prior.epsilon belongs to prior=private, not prior={self.kind}.")

    @property
    def learnt(self) -> bool:
        return self.kind in LEARNT_KINDS

    def split_fraction(self, rows: int, *, needs_statistics: bool = False) -> float:
        """The share of ``rows`` that n leaves out."""
        if self.fraction or (self.fraction == 0 and not needs_statistics):
            return self.fraction
        if self.fraction is None and self.learnt:
            return 0.5
        # Enough rows to tell a column's kind and scale.
        return min(0.25, max(0.02, 200 / max(rows, 1))) if needs_statistics else 0.0


class PosteriorSettings(Settings):
    """How the posterior is trained. Tuning it costs only a share of the sampling's δ."""

    prefix = "posterior."

    objective: Objective = "kl"
    epochs: Epochs | None = None
    lr: NonNegative | None = None
    momentum: Fraction = 0.9
    batch_size: Count = 250
    surrogate: Literal["zero_one", "cross_entropy"] | None = None
    sampling: Literal["per_row", "per_batch"] | None = None
    complexity_floor: NonNegative | None = None


class CertificateSettings(Settings):
    """What is claimed, and how much sampling backs it."""

    prefix = "certificate."

    delta: Annotated[float, Field(gt=0, lt=1)] = 0.05
    theorem: Theorem | None = None
    trials: Count | None = None
    slack: Annotated[float, Field(gt=0, lt=1)] | None = None
    priors_tried: Count = 1
    runs_tried: Count | None = None

    @property
    def budget(self) -> Budget:
        # Whoever tried K priors certified at least K times, unless they say otherwise.
        runs = self.runs_tried or self.priors_tried
        return Budget(delta=self.delta, priors_tried=self.priors_tried, runs_tried=runs)
