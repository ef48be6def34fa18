"""The certificate and its JSON form."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from pacbayes.bounds.theorems import Theorem
from pacbayes.certificate.budget import Budget
from pacbayes.certificate.learnt_stds import LearntStds, Scope
from pacbayes.certificate.risks import PlainRisk, Risk
from pacbayes.support.errors import PACBayesError
from pacbayes.support.files import json_text, read_json

FORMAT = 2
CERTIFICATE_FILE = "certificate.json"
EXPORTS = {"draw": "predictor.pt2", "prior": "prior.pt2"}
SINCE_FORMAT_2 = ("deployed", "caveats", "risk", "unit", "parts", "strata", "also")
PRIOR_SINCE_FORMAT_2 = ("family", "learn_std", "std_steps")

PriorKind = Literal["split", "random", "pretrained", "private", "fixed"]
Family = Literal["gaussian", "laplace"]
LEARNT_KINDS = ("split", "pretrained", "fixed")
Predictor = Literal["draw", "vote", "mean", "prior"]
ClaimTheorem = Literal["disintegrated", "factor_two", "disagreement", "test_set", "holdout"]
RecordedTheorem = Literal[Theorem, "betting"]
Bound = Annotated[float, Field(ge=0)]
Delta = Annotated[float, Field(gt=0, lt=1)]
Whole = Annotated[int, Field(ge=0, le=2**53)]
Count = Annotated[int, Field(ge=1, le=2**53)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
Evidence = dict[str, Any]
Counted = dict[str, Annotated[int, Field(ge=-(2**53), le=2**53)] | float | dict[Whole, Whole]]


class _Strict:
    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)


@dataclass(frozen=True, kw_only=True)
class Part(_Strict):
    """One class's bound. A claim's parts hold together, and its bound is their mean."""

    name: str
    bound: Bound


@dataclass(frozen=True, kw_only=True)
class ClaimPart(Part):
    evidence: Counted


@dataclass(frozen=True, kw_only=True)
class Stratum(_Strict):
    """``histogram`` maps a total loss to how many of the trials on these ``n`` units had it."""

    n: Whole
    histogram: dict[Whole, Whole]

    @property
    def trials(self) -> int:
        return sum(self.histogram.values())


@dataclass(frozen=True, kw_only=True)
class RandomizedPart(Part):
    n: Whole
    histogram: dict[Whole, Whole] = field(repr=False)
    strata: tuple[Stratum, ...] = field(default=(), repr=False)


@dataclass(frozen=True, kw_only=True)
class Claim(_Strict):
    """With probability 1 − ``delta``, the true risk of ``predictor`` is at most ``bound``."""

    predictor: Predictor
    theorem: ClaimTheorem
    bound: Bound
    delta: Delta
    evidence: Counted
    parts: tuple[ClaimPart, ...] = ()

    @property
    def counts(self) -> list[Evidence]:
        """The evidence of each part, or of the whole."""
        return [part.evidence for part in self.parts] or [self.evidence]


@dataclass(frozen=True, kw_only=True)
class Deployed(_Strict):
    """The one claim to quote, for the one network to ship. The choice of it is paid for."""

    predictor: Predictor
    theorem: ClaimTheorem
    file: FileName
    bound: Bound
    delta: Delta
    parts: tuple[Part, ...] = ()
    threshold: float | None = None


@dataclass(frozen=True, kw_only=True)
class Caveat(_Strict):
    """Something that weakens every claim of a certificate, and is shown wherever one is."""

    kind: str
    text: str


@dataclass(frozen=True, kw_only=True)
class PriorRecord(_Strict):
    kind: PriorKind
    seed: int
    epsilon: Annotated[float, Field(gt=0, le=1e100)] | None
    statement: str | None
    family: Family = "gaussian"
    learn_std: Scope | None = None
    std_steps: dict[str, Count] = field(default_factory=dict, hash=False)

    @property
    def learnt_stds(self) -> LearntStds:
        return LearntStds(self.learn_std, self.std_steps)


@dataclass(frozen=True, kw_only=True)
class SecondRisk(_Strict):
    """The randomised predictor's bound on another risk. It holds by itself, at the whole δ."""

    risk: Annotated[PlainRisk, Field(discriminator="name")]
    theorem: RecordedTheorem
    bound: Bound
    empirical_risk: Bound
    histogram: dict[Whole, Whole] = field(repr=False)
    digest: Digest = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class SplitRecord(_Strict):
    rows: Count
    fraction: Annotated[float, Field(ge=0, lt=1)]
    seed: Whole
    groups: Count | None = None


@dataclass(frozen=True, kw_only=True)
class Digests(_Strict):
    prior: Digest
    posterior: Digest
    draw: Digest
    noise: Digest
    split: Digest
    prior_rows: Digest
    bound_rows: Digest
    test_rows: Digest | None
    unlabelled_rows: Digest | None


@dataclass(frozen=True, kw_only=True)
class Certificate(_Strict):
    """With probability 1 − ``delta``, the randomised predictor's true risk is at most ``bound``.

    ``deployed`` is the claim about the network to ship. docs/certificate.md describes each field.
    """

    format: int = FORMAT
    deployed: Deployed
    caveats: tuple[Caveat, ...]
    risk: Annotated[Risk, Field(discriminator="name")]
    unit: Literal["row", "group"]
    predictor: Literal["randomized"] = "randomized"
    bound: Bound
    parts: tuple[RandomizedPart, ...]
    delta: Delta
    theorem: RecordedTheorem
    n: Annotated[int, Field(ge=2, le=2**53)]
    kl: Annotated[float, Field(ge=0)]
    empirical_risk: Bound
    empirical_risk_upper: Bound
    trials: Count
    block_size: Count
    histogram: dict[Whole, Whole] = field(repr=False)
    strata: tuple[Stratum, ...] = field(default=(), repr=False)
    gaussian_parameters: Count
    delta_bound: Delta
    delta_sampling: Delta
    priors_tried: Count
    runs_tried: Count
    catoni_grid: tuple[float, ...] = field(repr=False)
    seed: int
    prior: PriorRecord
    split: SplitRecord
    claims: tuple[Claim, ...] = field(repr=False)
    also: SecondRisk | None = field(default=None, repr=False)
    digests: Digests = field(repr=False)
    assumptions: tuple[str, ...] = field(repr=False)
    versions: dict[str, str] = field(repr=False)
    files: dict[FileName, Digest] = field(default_factory=dict, repr=False, compare=False)

    @property
    def budget(self) -> Budget:
        """How ``delta`` is shared among the theorem, the sampling and the declared search."""
        return Budget(delta=self.delta, priors_tried=self.priors_tried, runs_tried=self.runs_tried)

    @property
    def sampling_slack(self) -> float:
        """What estimating the empirical risk from trials adds to it."""
        return self.empirical_risk_upper - self.empirical_risk

    @property
    def contradicted(self) -> bool:
        """Whether the test rows refute a claim. If so, quote none."""
        return any(caveat.kind == "contradicted" for caveat in self.caveats)

    def claim(self, predictor: str, theorem: str) -> Claim | None:
        """Find a claim about a fixed network.

        Args:
            predictor: ``"draw"``, ``"vote"``, ``"mean"`` or ``"prior"``.
            theorem: ``"disintegrated"``, ``"factor_two"``, ``"disagreement"``, ``"test_set"`` or
                ``"holdout"``.

        Returns:
            The claim, or ``None`` if it was not issued.
        """
        key = (predictor, theorem)
        return next((c for c in self.claims if (c.predictor, c.theorem) == key), None)

    def to_json(self) -> str:
        """The text of ``certificate.json``."""
        content: dict[str, Any] = asdict(self) | {"risk": self.risk.model_dump()}
        if self.also:
            content["also"]["risk"] = self.also.risk.model_dump()
        if self.format == 1:  # Written back as it was read.
            for key in SINCE_FORMAT_2:
                del content[key]
            for key in PRIOR_SINCE_FORMAT_2:
                del content["prior"][key]
            del content["split"]["groups"]
            for claim in content["claims"]:
                del claim["parts"]
        return json_text(content)

    @classmethod
    def read(cls, path: str | Path) -> "Certificate":
        """Parse a certificate of any format. This does not verify it.

        Args:
            path: ``certificate.json``, or the run's folder that holds it.
        """
        path = Path(path).expanduser()
        if path.is_dir():
            path = path / CERTIFICATE_FILE
            if not path.exists():
                raise PACBayesError(
                    f"{path.parent} holds no {CERTIFICATE_FILE}: not a finished run."
                )
        return _parse(read_json(path), path)


def _parse(content: Any, path: Path) -> Certificate:
    if not isinstance(content, dict) or type(content.get("format")) is not int:
        raise PACBayesError(f"{path} is not a certificate: it has no whole number as its format.")
    if content["format"] > FORMAT:
        raise PACBayesError(
            f"{path} has format {content['format']}, newer than the format {FORMAT} that this "
            "version reads. Upgrade pacbayes."
        )
    if content["format"] < 1:
        raise PACBayesError(f"{path} has format {content['format']}, which has never existed.")
    if content["format"] == 1:
        content = _format_2_fields(content, path) | content
    try:
        return TypeAdapter(Certificate).validate_json(json.dumps(content), strict=True)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise PACBayesError(f"{path} has a bad field, {where}: {fault['msg']}.") from None


def _format_2_fields(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """What format 1 implied: the error on independent rows, with the drawn network deployed."""
    if added := [key for key in SINCE_FORMAT_2 if key in content]:
        raise PACBayesError(f"{path} has format 1, and so cannot have the field {added[0]}.")
    try:
        draw = next(claim for claim in content["claims"] if claim["theorem"] == "disintegrated")
        deployed = {key: draw[key] for key in ("predictor", "theorem", "bound", "delta")}
    except (KeyError, TypeError, StopIteration):
        raise PACBayesError(f"{path} has a bad field, claims: the draw's is missing.") from None
    implied = {"caveats": [], "risk": {"name": "error"}, "unit": "row", "parts": []}
    return implied | {"deployed": deployed | {"file": EXPORTS["draw"]}}
