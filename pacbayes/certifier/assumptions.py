"""What a certificate assumes: the combinations that are refused, and the sentences for the rest."""

from collections.abc import Iterator

import torch

from pacbayes.certificate.budget import CertificateSettings
from pacbayes.certificate.parts import Terms
from pacbayes.certificate.record import LEARNT_KINDS, Caveat, PriorKind
from pacbayes.certificate.risks import ClassError, CrossEntropy, Risk, class_names, miss_limit
from pacbayes.certifier.checks import refuse
from pacbayes.certifier.losses import check_labels, settle_risk
from pacbayes.certifier.networks import eval_copy, gives_probabilities
from pacbayes.certifier.prior import Prior
from pacbayes.certifier.rows import Inputs, Rows, check_like
from pacbayes.certifier.split import Split
from pacbayes.certifier.threshold import misses_allowed
from pacbayes.support.errors import PACBayesError

GIVES_PROBABILITIES = (
    "it gives probabilities, and a softmax of those would understate the cross-entropy (leave out "
    "its last softmax, or make it a LogSoftmax)"
)


def check_combination(risk: Risk, kind: PriorKind, split: Split) -> None:
    """Refuse a risk, a prior and a unit that no theorem covers together."""
    grouped = split.groups is not None
    if miss_limit(risk) and grouped:
        raise PACBayesError(
            "risk.max_miss cannot be combined with groups: its threshold needs independent rows. "
            "Leave it out for a bound on each class, or keep one row for each subject."
        )
    if miss_limit(risk) and kind not in LEARNT_KINDS:
        raise PACBayesError(
            f"risk.max_miss sets a threshold on a network that was learnt from other rows, and "
            f"prior={kind} has none. Use prior=split or prior=pretrained."
        )
    if kind == "private" and (grouped or risk.regression):
        raise PACBayesError(
            "prior=private sums the rows of each class and hides one row, so it cannot be combined "
            f"with {'groups' if grouped else f'risk={risk.name}'}. Use prior=split or prior=random."
        )


def check_second_risk(first: Risk, split: Split, also: Risk | None) -> None:
    if also is None:
        return
    if first.regression or also == first:
        raise PACBayesError(
            f"certificate.also={also.name} cannot go with risk={first.name}: it takes a "
            "classifier, and another risk than its own. Leave it out."
        )
    settle_risk(also, split, key="certificate.also")


def check_second_outputs(prior: Prior, split: Split, also: Risk | None) -> None:
    """``check_second_risk``, and what only the network can show."""
    check_second_risk(prior.risk, split, also)
    probe = split.bound_rows.inputs[:7].clone()
    if isinstance(also, CrossEntropy) and gives_probabilities(eval_copy(prior.network), probe):
        refuse([GIVES_PROBABILITIES])


def check_held_out(risk: Risk, split: Split, test: Rows | None, unlabelled: Inputs | None) -> None:
    example = split.bound_rows.inputs[:1]
    if unlabelled is not None:
        check_like(unlabelled, example, "unlabelled")
        if risk.name != "error" or split.groups is not None:
            raise PACBayesError(
                "Unlabelled rows serve the disagreement claim, which holds only for risk=error "
                "without groups. Leave them out."
            )
    if test is None:
        return
    check_like(test.inputs, example, "test")
    check_labels(risk, test.labels)
    if (test.groups is None) != (split.groups is None):
        raise PACBayesError("Give groups for both the training and the test rows, or for neither.")
    halves = [
        half.groups for half in (split.prior_rows, split.bound_rows) if half.groups is not None
    ]
    if (
        test.groups is not None
        and (seen := torch.isin(test.groups.unique(), torch.cat(halves))).any()
    ):
        raise PACBayesError(
            f"{int(seen.sum())} subject(s) have both training and test rows, so those test rows "
            "are not of new subjects. Move each subject to one side."
        )


def check_enough_positives(risk: Risk, split: Split, settings: CertificateSettings) -> None:
    """Refuse before training a limit on misses that the bound rows cannot support."""
    if isinstance(risk, ClassError) and risk.max_miss:
        positives = int((split.bound_rows.labels == risk.positive_label).sum())
        misses_allowed(risk, positives, settings.budget)


def unknown_labels(risk: Risk, test: Rows, outputs: int) -> Iterator[Caveat]:
    classes = len(class_names(risk)) or outputs
    if not risk.regression and (beyond := int((test.labels >= classes).sum())):
        fate = "are in no class's claim" if class_names(risk) else "count as errors"
        yield Caveat(
            kind="unknown_labels",
            text=f"{beyond} test row(s) have a label beyond the network's {classes} classes, and "
            f"{fate}.",
        )


def assumptions(prior: Prior, terms: Terms, *, held_out: bool, cached: bool) -> tuple[str, ...]:
    budget = terms.budget
    sentences = (
        "The subjects are independent draws from one distribution, and new subjects come from it "
        "too. Each subject weighs the same, however many rows it has."
        if terms.grouped
        else "The rows are independent draws from one distribution, and new inputs come from it "
        "too.",
        "The network's code, its fixed constants, the risk and the prior's settings were chosen "
        "without looking at the bound rows, but for the search counted next.",
        f"The result was picked from at most {budget.priors_tried} prior(s) and "
        f"{budget.runs_tried} certification(s), counts that were fixed beforehand.",
        "The list of classes, the shape of a row, and a file's dialect and column names are taken "
        "as known beforehand, though they were read from all rows.",
        "No step before this run, such as a fitted scaler or a choice of columns, learnt from the "
        "bound rows, and any code given for the prior's training read only the rows handed to it.",
        prior.statement and f"The user states: {prior.statement}",
        prior.epsilon
        and f"The prior is {prior.epsilon:g}-differentially private while its seed is unknown. The "
        "seed is published here, which keeps the bound but gives no actual privacy.",
        cached
        and "Any features that an earlier run kept on disk are those of this network's frozen "
        "layers. One row of each batch was computed again, and a recount computes them all.",
        held_out
        and "The test and unlabelled rows come from the same distribution, and nothing was tuned "
        "on them. Only the test_set and disagreement claims need this.",
    )
    return tuple(sentence for sentence in sentences if isinstance(sentence, str))
