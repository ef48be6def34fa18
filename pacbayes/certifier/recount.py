"""Checking a run's counts against its data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pacbayes.certificate import Certificate, Claim, Verification
from pacbayes.certificate.claims import Ingredients
from pacbayes.certificate.parts import LEAST_UNITS, Trials
from pacbayes.certificate.risks import Risk
from pacbayes.certificate.verification import NEVER_CHECKED, Mismatches
from pacbayes.certifier.assumptions import check_second_outputs
from pacbayes.certifier.certifier import Certifier
from pacbayes.certifier.losses import whole_losses
from pacbayes.certifier.noise import Gaussians
from pacbayes.certifier.prior import Prior
from pacbayes.certifier.rows import Inputs, Rows
from pacbayes.certifier.split import Split
from pacbayes.certifier.threshold import Threshold
from pacbayes.certifier.trials import MonteCarlo
from pacbayes.support.devices import environment
from pacbayes.support.errors import PACBayesError
from pacbayes.support.runtime import Runtime

SIGMAS = 4.0
"""Two honest counts differ by more standard errors than this about once in 16,000."""
ROUNDING = 1e-4
"""How far other hardware may move an output, as a share of it or of the row's two highest."""
LEAST_ROW_TRIALS, LEAST_BLOCK_TRIALS = 100_000, 2_000


def recount_claims(
    before: Verification,
    prior: Prior,
    gaussians: Gaussians,
    draw: Mapping[str, Tensor],
    *,
    split: Split,
    test: Rows | None,
    unlabelled: Inputs | None,
    runtime: Runtime,
) -> Verification:
    """Count every loss of a verified run again, and replay its trials. Raises on any mismatch."""
    record = before.certificate
    digests, found = record.digests, Mismatches()
    if (digests.test_rows and test is None) or (digests.unlabelled_rows and unlabelled is None):
        raise PACBayesError("This run has claims on test or unlabelled rows. Pass those rows too.")
    test = test if digests.test_rows else None
    unlabelled = unlabelled if digests.unlabelled_rows else None

    certifier = Certifier(prior, gaussians, split, seed=record.seed, runtime=runtime, draw=draw)
    found.compare("digests", digests, certifier.digests(test, unlabelled), "this data")
    found.compare("block_size", record.block_size, certifier.sampler.block_size, "the network")
    found.compare("split", record.split, split.record, "this data")
    recorded = {caveat.kind for caveat in record.caveats}
    for caveat in certifier.screen(test, unlabelled)[2]:
        if record.format == 1:  # It has no place for them.
            record = replace(record, caveats=(*record.caveats, caveat))
        elif caveat.kind not in recorded:
            found.append(f"caveats lacks {caveat.kind}: {caveat.text}")
    found.refuse("The run")

    replay = _Replay(record, certifier, found)
    replay.check_draw()
    for trials, part in zip(Ingredients.of(record).counted, certifier.parts, strict=True):
        replay.check_trials(trials, part)
    if also := record.also:
        check_second_outputs(prior, split, also.risk)
        replay.check_trials(Trials(record.n, also.histogram), *certifier.parts_of(also.risk))
    replay.check_claims(test, unlabelled)
    found.refuse("The run")
    checked = (*before.checked, "the rows' digests, and the prior's seal on them", *replay.checked)
    return Verification(record, tuple(dict.fromkeys(checked)), (*replay.unchecked, *NEVER_CHECKED))


def certified_split(record: Certificate, train_set: Any, groups: Any = None) -> Split:
    """The split of ``train_set`` that ``record`` speaks of. Refuses any other rows."""
    split = Split(train_set, fraction=record.split.fraction, seed=record.split.seed, groups=groups)
    if record.split.groups and not split.groups:
        raise PACBayesError("This run was split by subject. Pass its groups too.")
    found, digests = Mismatches(), record.digests
    found.compare("digests.prior_rows", digests.prior_rows, split.prior_digest, "these rows")
    found.compare("digests.bound_rows", digests.bound_rows, split.bound_digest, "these rows")
    if found:
        raise PACBayesError(f"This is not the data that was certified: {'; '.join(found)}.")
    return split


class _Replay:
    """Counts must match exactly, unless the run was made with other software or hardware."""

    def __init__(self, record: Certificate, certifier: Certifier, found: Mismatches) -> None:
        self.record, self.certifier, self.found = record, certifier, found
        self.terms = Ingredients.of(record).terms
        self.checked: list[str] = []
        self.unchecked: list[str] = []
        self.changes = ", ".join(
            f"{key} was {record.versions.get(key)} and is {value}"
            for key, value in environment(certifier.runtime.device).items()
            if record.versions.get(key) != value
        )

    def check_draw(self) -> None:
        certifier = self.certifier
        again = certifier.noise.weights(certifier.gaussians, "draw")
        if all(torch.allclose(again[name], t, 1e-9, 1e-30) for name, t in certifier.draw.items()):
            self.checked.append("that the drawn network is the first draw, not a chosen one")
        elif self.record.versions.get("torch") != torch.__version__:
            self.unchecked.append(f"that the drawn network is the first draw ({self.changes})")
        else:
            self.found.append("draw.safetensors is not the draw that digests.noise gives")

    def check_trials(self, recorded: Trials, part: MonteCarlo) -> None:
        self.found.compare("parts: n", recorded.n, len(part.population), "these rows")
        if recorded.n < LEAST_UNITS or recorded.n != len(part.population):
            return
        runs = part.strata(self.certifier.mean_errs) if recorded.strata else [part]
        exact, faults = True, len(self.found)
        for index, (old, run) in enumerate(zip(recorded.pieces, runs, strict=True)):
            path, size = f"strata[{index}]." if recorded.strata else "", len(run.population)
            if old.n != size and not (self.changes and abs(old.n - size) <= self._near_ties(part)):
                self.found.compare(f"{path}n", old.n, size, "the mean network's errors")
                continue
            new = run.stratum(old.trials, runtime=self.certifier.runtime) if size else None
            exact &= new == old
            most = replace(self.terms, risk=part.risk).most_a_trial
            if new and not (self.changes and _compatible(old.histogram, new.histogram, most)):
                source = "replaying the trials"
                self.found.compare(f"{path}histogram", old.histogram, new.histogram, source)
        if exact:
            count = self.record.trials if part.risk == self.record.risk else old.trials
            self.checked.append(f"all {count:,} trials, replayed exactly")
        elif len(self.found) == faults:
            self.checked.append(
                f"the trials, statistically: their noise or a near-tie differs, as {self.changes}"
            )
            self._check_limit(recorded, runs)

    def _near_ties(self, part: MonteCarlo) -> int:
        """How many of its rows other rounding could move from one stratum to the other."""
        certifier, rows = self.certifier, part.features.take(part.population.positions)
        outputs = certifier.sampler.logits(certifier.gaussians.means, rows.inputs)
        return _room_for_rounding(certifier.risk, outputs, _wobble(outputs), rows.labels)

    def _check_limit(self, recorded: Trials, runs: Sequence[MonteCarlo]) -> None:
        """Few trials are compatible with almost anything, so test their limit against many.

        Strata always get this test: one of them may have few trials, or another size than here.
        """
        terms = replace(self.terms, risk=runs[0].risk)
        most, limit = terms.most_a_trial, terms.upper_limit(recorded)
        trials = LEAST_ROW_TRIALS if self.record.block_size == 1 else LEAST_BLOCK_TRIALS
        if not recorded.strata and sum(recorded.histogram.values()) >= trials:
            return
        risk = variance = 0.0
        for run in runs:
            if weight := len(run.population) / (recorded.n * trials * most):
                total, spread = _total(run.run(trials, "recount"))
                risk, variance = risk + weight * total, variance + weight**2 * spread
        if risk - SIGMAS * math.sqrt(variance) > limit * (1 + 1e-12):
            self.found.append(
                f"empirical_risk_upper is {limit:.4f}, but fresh trials give a risk of {risk:.4f}"
            )

    def check_claims(self, test: Rows | None, unlabelled: Inputs | None) -> None:
        recounted = {(p, t): c for p, t, c in self.certifier.evidence(self.terms, test, unlabelled)}
        for index, claim in enumerate(self.record.claims):
            path, parts = f"claims[{index}]", recounted.get((claim.predictor, claim.theorem))
            if parts is None:
                self.found.append(f"{path}: the conditions of {claim.theorem} do not hold")
            for recorded, counts in zip(claim.counts, parts or (), strict=False):
                for key, value in counts.items():
                    old = recorded[key]
                    if (
                        old != value
                        and self.changes
                        and self._excused(claim, key, old, value, test)
                    ):
                        self.checked.append(
                            f"{path}.evidence.{key}, statistically: it differs a little here, from "
                            f"other noise or near-ties, as {self.changes}"
                        )
                    else:
                        self.found.compare(f"{path}.evidence.{key}", old, value, "recounting")
        self.checked.append("the errors and disagreements of every fixed network, recounted")

    def _excused(self, claim: Claim, key: str, old: Any, new: Any, test: Rows | None) -> bool:
        """Whether other noise or other rounding explains a difference."""
        if key == "disagreements":
            return _compatible_counts(old, new)
        if key not in ("errors", "losses", "threshold"):
            return False
        certifier = self.certifier
        rows = test if test and claim.theorem == "test_set" else certifier.split.bound_rows
        means = {"mean": certifier.gaussians.means, "prior": certifier.prior.means}
        features = certifier.prior.cut.features(rows.inputs, certifier.runtime)
        outputs = certifier.sampler.logits(means.get(claim.predictor, certifier.draw), features)
        if key == "threshold":
            return abs(old - new) <= ROUNDING * float(outputs.abs().max())
        wobble = _wobble(outputs)
        if claim.predictor == "prior" and self.record.deployed.threshold is not None:
            outputs = Threshold(certifier.risk, self.record.deployed.threshold)(outputs)
        room = _room_for_rounding(certifier.risk, outputs, wobble, rows.labels)
        if key == "errors":
            return abs(old - new) <= room
        if sum(old.values()) != sum(new.values()):
            return False
        ranked = (np.repeat(sorted(h), [h[loss] for loss in sorted(h)]) for h in (old, new))
        gap = int(np.abs(np.subtract(*ranked)).sum())
        return gap <= room * (self.terms.levels // certifier.risk.levels)


def _wobble(outputs: Tensor) -> Tensor:
    """The row's largest size would be the wrong scale: a masked class would tie all the others."""
    leaders = outputs.topk(min(2, outputs.shape[1]), dim=1).values
    return ROUNDING * outputs.abs().maximum(leaders.abs().amax(dim=1, keepdim=True))


def _room_for_rounding(risk: Risk, outputs: Tensor, wobble: Tensor, labels: Tensor) -> int:
    """By how much the rows' whole losses move, in all, if any one output moves by ``wobble``."""
    losses, moved = whole_losses(risk, outputs, labels), torch.zeros(len(labels), dtype=torch.int64)
    for step in (*torch.eye(outputs.shape[1]), *-torch.eye(outputs.shape[1])):
        moved = moved.maximum((whole_losses(risk, outputs + step * wobble, labels) - losses).abs())
    return int(moved.sum())


def _compatible_counts(recorded: int, replayed: int) -> bool:
    return abs(recorded - replayed) <= SIGMAS * math.sqrt(recorded + replayed + 1)


def _compatible(recorded: Mapping[int, int], replayed: Mapping[int, int], most: int) -> bool:
    """A two-sample test of the total loss, of which one trial has at most ``most``."""
    (claimed, spread), (total, variance) = _total(recorded), _total(replayed)
    if claimed < total:  # A forged variance must not excuse a count that tightens the bound.
        spread = min(spread, variance)
    return abs(claimed - total) <= SIGMAS * math.sqrt(spread + variance + 2 * most)


def _total(histogram: Mapping[int, int]) -> tuple[int, float]:
    """The trials' total loss, and an estimate of its variance."""
    total = sum(loss * count for loss, count in histogram.items())
    mean = total / sum(histogram.values())
    return total, sum(count * (loss - mean) ** 2 for loss, count in histogram.items())
