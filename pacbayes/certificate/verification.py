"""Checking a run's folder from its record and weights alone."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, is_dataclass, replace
from pathlib import Path
from typing import Any

from pacbayes.certificate.claims import DERIVED, Ingredients, second_risk
from pacbayes.certificate.contradiction import contradictions
from pacbayes.certificate.digests import (
    arrays_digest,
    bytes_digest,
    noise_digest,
    prior_digest,
    split_digest,
)
from pacbayes.certificate.parts import Terms, Trials
from pacbayes.certificate.record import Certificate
from pacbayes.certificate.risks import ClassError, Cost
from pacbayes.certificate.split import prior_count
from pacbayes.certificate.weights import WEIGHT_FILES, Weights, group
from pacbayes.support.errors import PACBayesError
from pacbayes.support.files import read_file

NEEDS_RECOUNT = (
    "the counts of errors, which need the data (--recount checks them)",
    "that the draw is the first one, and that the network suits the trials and claims (likewise)",
)
NEVER_CHECKED = (
    "that the prior came from the rows it names: it is not trained again",
    "what the .pt2 files compute: loading them would execute a pickle",
    "the certificate's assumptions, above all that the rows are an i.i.d. sample",
    "that the theorem, the format and the counts of priors and runs were fixed beforehand",
    "the wording of those assumptions, of the caveats and of the user's statement",
)


@dataclass(frozen=True)
class Verification:
    """What ``verify`` or ``recount`` found. A mismatch raises instead.

    Attributes:
        certificate: the record. Do not quote it if ``certificate.contradicted``.
        checked: what was found to be right, in phrases.
        not_checked: what was not looked at.
    """

    certificate: Certificate
    checked: tuple[str, ...]
    not_checked: tuple[str, ...]


class Mismatches(list[str]):
    def compare(self, field: str, recorded: Any, expected: Any, source: str) -> None:
        """Name each innermost field that differs."""
        ours, theirs = _members(recorded), _members(expected)
        if ours is not None and theirs is not None:
            for key in dict.fromkeys((*ours, *theirs)):
                self.compare(field + key, ours.get(key), theirs.get(key), source)
        elif not _same(recorded, expected):
            self.append(
                f"{field} is {_brief(recorded)}, but {_brief(expected)} follows from {source}"
            )

    @contextmanager
    def computing(self, field: str, source: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, ArithmeticError) as error:
            self.append(f"{field} cannot be computed from {source}: {error}")

    def refuse(self, what: object) -> None:
        if self:
            raise PACBayesError(f"{what} does not verify:\n  " + "\n  ".join(self[:20]))


def verify(run: str | Path | Certificate, *, exports: bool = True) -> Verification:
    """Recompute every claim of a run from its counts and weights, without torch or the data.

    Args:
        run: a run's folder; or a ``Certificate``, of which only the arithmetic can be checked.
        exports: whether to check the digests of the ``.pt2`` files, on which no claim rests.

    Returns:
        The certificate, with what was checked and what was not.

    Raises:
        PACBayesError: on any mismatch, naming the field.
    """
    certificate = run if isinstance(run, Certificate) else Certificate.read(run)
    found = Mismatches()
    _check_record(certificate, found)
    checked = [
        "the bound and each further claim, recomputed from the recorded counts",
        "the sharing of δ, and n against the split's recipe",
    ]
    unchecked: tuple[str, ...] = (*NEEDS_RECOUNT, *NEVER_CHECKED)
    if isinstance(run, Certificate):
        found.refuse("The certificate")
        unchecked = ("the weights, and so KL", *unchecked)
        return Verification(_with_contradiction(certificate), tuple(checked), unchecked)
    path = Path(run).expanduser()
    folder = path if path.is_dir() else path.parent
    names = [name for name in certificate.files if exports or not name.endswith(".pt2")]
    if _check_files(certificate, folder, names, found):
        _check_weights(certificate, Weights.read(folder, certificate.prior), found)
    found.refuse(folder)
    checked += [
        f"the digests of {', '.join(names)}",
        "KL and the drawn network's density ratio, recomputed from the weights",
    ]
    return Verification(_with_contradiction(certificate), tuple(checked), unchecked)


def _with_contradiction(certificate: Certificate) -> Certificate:
    """Format 1 records no caveats, so relabelling a run as format 1 must not shed this one."""
    if certificate.format > 1:
        return certificate
    terms = Ingredients.of(certificate).terms
    refuted = contradictions(terms, certificate.claims, certificate.deployed)
    return replace(certificate, caveats=tuple(refuted))


def _check_record(certificate: Certificate, found: Mismatches) -> None:
    split, digests = certificate.split, certificate.digests
    units = split.groups or split.rows
    n = units - prior_count(rows=units, fraction=split.fraction)
    found.compare("n", certificate.n, n, "split.rows, split.groups, split.fraction")
    found.compare("unit", certificate.unit, "group" if split.groups else "row", "split.groups")
    recipe = split_digest(**asdict(split))
    found.compare("digests.split", digests.split, recipe, "split.rows, split.fraction, split.seed")
    noise = _noise(certificate)
    source = "seed, prior.seed, digests.prior, digests.posterior"
    found.compare("digests.noise", digests.noise, noise, source)
    if (certificate.prior.kind == "private") != (certificate.prior.epsilon is not None):
        found.append("prior.epsilon must be given exactly when prior.kind is private")
    if units > split.rows:
        found.append(f"split.groups is {units}, more than split.rows")
    if isinstance(certificate.risk, ClassError | Cost) and len(certificate.risk.classes) < 2:
        found.append("risk.classes must name at least two classes")
    if certificate.format == 1 and (
        certificate.risk.name != "error"
        or split.groups
        or certificate.prior.kind == "fixed"
        or certificate.prior.family != "gaussian"
        or certificate.prior.learn_std
        or certificate.claim("prior", "test_set")
    ):
        found.append("format is 1, which has no such risk, unit, prior or claims")
    if certificate.prior.family != "gaussian" and certificate.block_size == 1:
        found.append("block_size is 1, but only Gaussian weights allow a draw for each row")
    # A subject may have rows of several classes.
    sizes = [part.n for part in certificate.parts]
    if sizes and not (max(sizes) <= n <= sum(sizes) if split.groups else sum(sizes) == n):
        found.append(f"parts: their sizes {sizes} do not make up n = {n}")
    with found.computing("parts or strata", "risk, unit, block_size, n"):
        ingredients = Ingredients.of(certificate)
        _check_claim_list(certificate, ingredients.terms, found)
        _check_arithmetic(certificate, ingredients, found)


def _check_claim_list(certificate: Certificate, terms: Terms, found: Mismatches) -> None:
    digests = certificate.digests
    for index, claim in enumerate(certificate.claims):
        unlabelled = claim.theorem == "disagreement" and digests.unlabelled_rows
        if claim.theorem in ("test_set", "disagreement") and not (digests.test_rows or unlabelled):
            found.append(f"claims[{index}] needs held-out rows, but digests.test_rows is null")
        if certificate.claim(claim.predictor, claim.theorem) is not claim:
            found.append(f"claims[{index}] repeats an earlier claim")
    # Leaving one out would hide a contradiction.
    for predictor in terms.tested if digests.test_rows else ():
        if not certificate.claim(predictor, "test_set"):
            found.append(f"claims lacks the test_set claim of {predictor}")


def _check_arithmetic(
    certificate: Certificate, ingredients: Ingredients, found: Mismatches
) -> None:
    for field, source in DERIVED.items():
        with found.computing(field, source):
            found.compare(field, getattr(certificate, field), getattr(ingredients, field), source)
    for index, claim in enumerate(certificate.claims):
        path, counted = f"claims[{index}]", ", ".join(claim.counts[0])
        source = f"its evidence ({counted}) and the main record"
        with found.computing(path, source):
            expected = ingredients.claim(claim.predictor, claim.theorem, claim.counts)
            found.compare(path, claim, expected, source)
    if also := certificate.also:
        with found.computing("also", source := "its risk, its histogram and the main record"):
            trials, noise = Trials(certificate.n, also.histogram), certificate.digests.noise
            second = second_risk(ingredients.terms, also.risk, also.theorem, trials, noise=noise)
            found.compare("also", also, second, source)
    if found:
        return
    deployed = ingredients.deployed(certificate.claims)
    found.compare("deployed", certificate.deployed, deployed, "the claims, at their shares of δ")
    if certificate.format > 1:
        refuted = any(contradictions(ingredients.terms, certificate.claims, deployed))
        found.compare("caveats: contradicted", certificate.contradicted, refuted, "the test rows")


def _noise(certificate: Certificate) -> str:
    digests, seeds = certificate.digests, (certificate.prior.seed, certificate.seed)
    return noise_digest(prior=digests.prior, posterior=digests.posterior, seeds=seeds)


def _check_files(
    certificate: Certificate, folder: Path, names: list[str], found: Mismatches
) -> bool:
    faults = len(found)
    for name in dict.fromkeys((*WEIGHT_FILES, *names)):
        if (folder / name).is_file():
            actual = bytes_digest(read_file(folder / name))
            found.compare(f"files.{name}", certificate.files.get(name), actual, "the file's bytes")
        else:
            found.append(f"files.{name}: the file is missing")
    return len(found) == faults


def _check_weights(certificate: Certificate, weights: Weights, found: Mismatches) -> None:
    digests, prior = certificate.digests, certificate.prior
    sealed = prior_digest(
        tensors=arrays_digest(weights.prior),
        split=digests.split,
        rows=digests.bound_rows if prior.kind == "private" else digests.prior_rows,
        kind=prior.kind,
        epsilon=prior.epsilon,
        risk=certificate.risk,
        family=prior.family,
        learn_std=prior.learn_std,
    )
    source = (
        "the weights, risk, prior.kind, prior.epsilon, prior.family, prior.learn_std and the "
        "digests of the split and rows"
    )
    found.compare("digests.prior", digests.prior, sealed, source)
    for field, recorded, expected in (
        ("digests.posterior", digests.posterior, arrays_digest(weights.gaussians)),
        ("digests.draw", digests.draw, arrays_digest(weights.draw)),
        ("gaussian_parameters", certificate.gaussian_parameters, weights.count),
        ("kl", certificate.kl, weights.kl),
    ):
        found.compare(field, recorded, expected, "the weights")
    shapes = sorted(mean.ndim for mean in group(weights.posterior, "mean").values())
    one_linear_layer = shapes in ([2], [1, 2]) and certificate.block_size == 1
    for index, claim in enumerate(certificate.claims):
        for counts in claim.counts if claim.theorem == "disintegrated" else ():
            field = f"claims[{index}].evidence.log_ratio"
            found.compare(field, counts.get("log_ratio"), weights.log_ratio, "the weights")
        if (claim.predictor, claim.theorem) == ("mean", "factor_two") and not one_linear_layer:
            found.append(f"claims[{index}] needs the head to be the only Gaussian layer")


def _members(value: Any) -> dict[str, Any] | None:
    if isinstance(value, tuple):
        return {f"[{index}]": member for index, member in enumerate(value)}
    fields = vars(value) if is_dataclass(value) else value
    return {f".{key}": v for key, v in fields.items()} if isinstance(fields, dict) else None


def _same(recorded: Any, expected: Any) -> bool:
    """Equal, but for the last digits in which mathematics libraries differ."""
    if isinstance(expected, float) and isinstance(recorded, int | float):
        return math.isclose(recorded, expected, rel_tol=1e-10, abs_tol=0)
    return bool(recorded == expected)


def _brief(value: Any) -> str:
    return f"{value[:12]}…" if isinstance(value, str) else repr(value)
