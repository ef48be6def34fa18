"""The certifier: it counts losses and recomputes KL, outside any Trainer."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor

from pacbayes.certificate.budget import CertificateSettings
from pacbayes.certificate.claims import DERIVED, Ingredients, second_risk
from pacbayes.certificate.contradiction import contradictions
from pacbayes.certificate.digests import arrays_digest
from pacbayes.certificate.learnt_stds import LearntStds
from pacbayes.certificate.parts import LEAST_UNITS, Terms, Trials
from pacbayes.certificate.record import (
    Caveat,
    Certificate,
    ClaimTheorem,
    Digests,
    Predictor,
    PriorRecord,
    SecondRisk,
)
from pacbayes.certificate.risks import ClassError, Risk, miss_limit
from pacbayes.certificate.weights import Weights
from pacbayes.certifier.assumptions import (
    assumptions,
    check_held_out,
    check_second_outputs,
    unknown_labels,
)
from pacbayes.certifier.duplicates import Repeats
from pacbayes.certifier.independence import checked_logits
from pacbayes.certifier.losses import predictions, whole_losses
from pacbayes.certifier.networks import as_arrays
from pacbayes.certifier.noise import Gaussians, Noise
from pacbayes.certifier.populations import populations
from pacbayes.certifier.prior import Prior
from pacbayes.certifier.rows import Inputs, Rows, inputs_digest, resident
from pacbayes.certifier.sampler import Sampler
from pacbayes.certifier.split import Split
from pacbayes.certifier.threshold import Threshold, find_threshold, misses_allowed
from pacbayes.certifier.trials import MonteCarlo, count_disagreements
from pacbayes.support.devices import environment
from pacbayes.support.errors import PACBayesError
from pacbayes.support.ranks import from_first_rank, gather
from pacbayes.support.runtime import Runtime, Stopwatch
from pacbayes.training.pilot import plan_trials

log = logging.getLogger(__name__)

Counts = list[dict[str, Any]]
"""What was counted for one claim, for each part of the risk."""


def weights_of(prior: Prior, gaussians: Gaussians, draw: Mapping[str, Tensor]) -> Weights:
    chosen = LearntStds(prior.learn_std, dict(gaussians.std_steps))
    return Weights(prior.arrays(), gaussians.arrays(), as_arrays(draw=draw), prior.family, chosen)


class Certifier:
    """One posterior on one split, with every assumption that can be checked checked."""

    def __init__(
        self,
        prior: Prior,
        gaussians: Gaussians,
        split: Split,
        *,
        seed: int,
        runtime: Runtime,
        draw: Mapping[str, Tensor] | None = None,
    ) -> None:
        prior.check(split)
        if gaussians.family != prior.family:
            raise PACBayesError(f"The prior is {prior.family}, and the posterior is not.")
        self.prior, self.gaussians, self.split, self.risk = prior, gaussians, split, prior.risk
        self.seed, self.runtime = int(seed), runtime
        self.noise = Noise.of(prior, gaussians, self.seed)
        self.draw = draw or self.noise.weights(gaussians, "draw")
        self.weights = weights_of(prior, gaussians, self.draw)
        if len(set(gather((self.noise.key, split.bound_digest)))) > 1:
            raise PACBayesError("The ranks hold different weights or rows. Give them the same.")
        self.sampler = Sampler(prior.cut, gaussians, runtime.device)
        self.features = self._features(split.bound_rows)
        self.draw_logits = checked_logits(prior, self.draw, self.sampler, split, self.features)
        self.parts = self.parts_of(self.risk)

    def parts_of(self, risk: Risk) -> list[MonteCarlo]:
        return [
            MonteCarlo(self.sampler, self.noise, risk, self.features, population)
            for population in populations(risk, self.features)
        ]

    def certify(
        self,
        settings: CertificateSettings,
        test: Rows | None = None,
        unlabelled: Inputs | None = None,
        *,
        caveats: Sequence[Caveat] = (),
        watch: Stopwatch | None = None,
    ) -> Certificate:
        """``caveats`` are those that reading the data raised."""
        prior, split, terms = self.prior, self.split, self.terms(settings, self.risk)
        check_held_out(self.risk, split, test, unlabelled)
        check_second_outputs(prior, split, settings.also)
        with (watch or Stopwatch()).time("certify"):
            counted = [self._run_trials(part, terms, settings) for part in self.parts]
            also = self._second_risk(settings)
        ingredients = Ingredients(terms, counted)
        test, unlabelled, doubts = self.screen(test, unlabelled)
        claims = tuple(
            ingredients.claim(*found) for found in self.evidence(terms, test, unlabelled)
        )
        deployed = ingredients.deployed(claims)
        doubts = [*contradictions(terms, claims, deployed), *doubts]
        for caveat in doubts:
            log.warning(caveat.text)
        prior.check_seal()
        return Certificate(
            **{field: getattr(ingredients, field) for field in DERIVED},
            deployed=deployed,
            caveats=(*doubts, *caveats),
            risk=self.risk,
            unit="group" if terms.grouped else "row",
            delta=settings.delta,
            theorem=terms.theorem,
            n=split.n,
            kl=terms.kl,
            block_size=terms.block_size,
            gaussian_parameters=self.weights.count,
            priors_tried=terms.budget.priors_tried,
            runs_tried=terms.budget.runs_tried,
            seed=self.seed,
            prior=PriorRecord(
                kind=prior.kind,
                seed=prior.seed,
                epsilon=prior.epsilon,
                statement=prior.statement,
                family=prior.family,
                learn_std=prior.learn_std,
                std_steps=dict(self.weights.learnt_stds.steps),
            ),
            split=split.record,
            claims=claims,
            also=also,
            digests=self.digests(test, unlabelled),
            assumptions=assumptions(
                prior,
                terms,
                held_out=test is not None or unlabelled is not None,
                cached=self.runtime.feature_cache is not None,
            ),
            versions=environment(self.runtime.device),
        )

    def terms(self, settings: CertificateSettings, risk: Risk) -> Terms:
        terms = Terms(
            risk=risk,
            grouped=self.split.groups is not None,
            prior_kind=self.prior.kind,
            epsilon=self.prior.epsilon,
            theorem=settings.theorem or ("catoni" if self.prior.learnt else "kl"),
            kl=self.weights.kl,
            block_size=self.sampler.block_size,
            budget=settings.budget,
        )
        return (
            replace(terms, theorem="betting") if terms.can_bet and not settings.theorem else terms
        )

    def screen(
        self, test: Rows | None, unlabelled: Inputs | None
    ) -> tuple[Rows | None, Inputs | None, list[Caveat]]:
        """The held-out rows, unless they turn out to be training rows, and the rows' caveats."""
        repeats = Repeats(self.split)
        doubts = list(repeats.caveats())
        if test is not None:
            doubts += unknown_labels(self.risk, test, self.draw_logits.shape[1])
            if leak := repeats.leak(test.inputs, test.groups, "test"):
                test, doubts = None, [*doubts, leak]
        if unlabelled is not None and (leak := repeats.leak(unlabelled, None, "unlabelled")):
            unlabelled, doubts = None, [*doubts, leak]
        return test, unlabelled, doubts

    def evidence(
        self, terms: Terms, test: Rows | None, unlabelled: Inputs | None
    ) -> Iterator[tuple[Predictor, ClaimTheorem, Counts]]:
        """The counts behind each further claim whose conditions hold."""
        sampler, ratio = self.sampler, {"log_ratio": self.weights.log_ratio}
        counts = self._counts(self.draw_logits, self.features)
        yield "draw", "disintegrated", [part | ratio for part in counts]
        if terms.allows("factor_two"):
            yield "vote", "factor_two", [{}]
            if self.prior.cut.head_only:
                yield "mean", "factor_two", [{}]
        if unlabelled is None and test is not None:
            unlabelled = test.inputs
        if unlabelled is not None and terms.allows("disagreement"):
            features = self.prior.cut.features(unlabelled, self.runtime)
            guesses = predictions(sampler.logits(self.gaussians.means, features))
            differ = count_disagreements(sampler, features, guesses, self.noise)
            yield "mean", "disagreement", [differ]
        rows = None if test is None else self._features(test)
        if rows is not None:
            yield "draw", "test_set", self._counts(sampler.logits(self.draw, rows.inputs), rows)
            logits = sampler.logits(self.gaussians.means, rows.inputs)
            yield "mean", "test_set", self._counts(logits, rows)
        if terms.allows("holdout"):
            counts, threshold = self._holdout(terms)
            yield "prior", "holdout", counts
            if rows is not None and "prior" in terms.tested:
                logits = sampler.logits(self.prior.means, rows.inputs)
                yield (
                    "prior",
                    "test_set",
                    self._counts(threshold(logits) if threshold else logits, rows),
                )

    def digests(self, test: Rows | None, unlabelled: Inputs | None) -> Digests:
        return Digests(
            prior=self.prior.digest,
            posterior=self.gaussians.digest(),
            draw=arrays_digest(self.weights.draw),
            noise=self.noise.key,
            split=self.split.digest,
            prior_rows=self.split.prior_digest,
            bound_rows=self.split.bound_digest,
            test_rows=None if test is None else test.digest(),
            unlabelled_rows=None if unlabelled is None else inputs_digest(unlabelled),
        )

    @cached_property
    def mean_errs(self) -> Tensor:
        """The bound rows on which the mean network errs. Ranks that round apart must agree."""
        logits = self.sampler.logits(self.gaussians.means, self.features.inputs)
        return from_first_rank(whole_losses(self.risk, logits, self.features.labels) > 0)

    def _run_trials(self, part: MonteCarlo, terms: Terms, settings: CertificateSettings) -> Trials:
        n = len(part.population)
        if n < LEAST_UNITS:
            return Trials(n, {})
        given = settings.trials and max(settings.trials // len(self.parts), 1)
        strata = part.strata(self.mean_errs) if terms.can_stratify else []
        if not all(len(stratum.population) for stratum in strata):
            strata = []
        plan = plan_trials(part, strata, terms, trials=given, slack=settings.slack)
        chosen = zip(strata if len(plan) > 1 else [part], plan, strict=True)
        return Trials.of([own.stratum(trials, runtime=self.runtime) for own, trials in chosen])

    def _second_risk(self, settings: CertificateSettings) -> SecondRisk | None:
        if (risk := settings.also) is None:
            return None
        terms, (part,) = self.terms(settings, risk), self.parts_of(risk)
        (count,) = plan_trials(part, [], terms, trials=settings.trials, slack=settings.slack)
        trials = Trials.of([part.stratum(count, runtime=self.runtime)])
        return second_risk(terms, risk, terms.theorem, trials, noise=self.noise.key)

    def _holdout(self, terms: Terms) -> tuple[Counts, Threshold | None]:
        logits = self.sampler.logits(self.prior.means, self.features.inputs)
        if not miss_limit(self.risk):
            return self._counts(logits, self.features), None
        assert isinstance(self.risk, ClassError)
        positive = self.risk.positive_label
        positives = logits[self.features.labels == positive]
        misses = misses_allowed(self.risk, len(positives), terms.budget)
        value = find_threshold(self.risk, positives, misses)
        threshold = Threshold(self.risk, value)
        counts = self._counts(threshold(logits), self.features)
        assert counts[positive]["errors"] <= misses
        counts[positive] |= {"errors": misses, "threshold": value}
        return counts, threshold

    def _features(self, rows: Rows) -> Rows:
        features = self.prior.cut.features(rows.inputs, self.runtime)
        return replace(rows, inputs=resident(features, self.runtime.device))

    def _counts(self, outputs: Tensor, rows: Rows) -> Counts:
        losses = whole_losses(self.risk, outputs, rows.labels)
        return [part.counts(self.risk, losses) for part in populations(self.risk, rows)]
