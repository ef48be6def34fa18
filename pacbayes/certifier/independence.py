"""Checking, on the bound rows themselves, that no row's logits depend on another row."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pacbayes.certifier.checks import find_problems, refuse
from pacbayes.certifier.losses import class_count
from pacbayes.certifier.networks import eval_copy, same_logits
from pacbayes.certifier.prior import Prior
from pacbayes.certifier.rows import Rows
from pacbayes.certifier.sampler import Sampler
from pacbayes.certifier.split import Split
from pacbayes.support.devices import full_precision

PROBE_ROWS, PROBE_BATCHES = 15, 4
DEPENDS = (
    "a row gets other logits among all the bound rows, or in a trial's batch, than among a few, so "
    "it mixes the rows of large batches, remembers earlier rows, or computes something else when "
    "its layers run one by one"
)


def checked_logits(
    prior: Prior, draw: Mapping[str, Tensor], sampler: Sampler, split: Split, features: Rows
) -> Tensor:
    """The logits of ``draw`` on the bound rows, whose stem gives ``features``, or a refusal."""
    network, inputs = eval_copy(prior.network, draw), split.bound_rows.inputs
    classes = class_count(prior.risk, split)
    refuse(find_problems(network, list(draw), inputs[:PROBE_ROWS], classes=classes))
    logits = sampler.logits(draw, features.inputs)
    # Those were scored half by half and in large batches, by copies that have now met every row.
    generator = torch.Generator().manual_seed(0)
    batches = torch.randperm(len(inputs), generator=generator).split(PROBE_ROWS)[:PROBE_BATCHES]
    with full_precision():
        afresh = torch.cat([eval_copy(network)(inputs[index]) for index in batches])
    if not same_logits(logits[torch.cat(batches)], afresh):
        refuse([DEPENDS])

    # Trials have a batch size of their own. Per-row ones on stored features run only known layers.
    if sampler.block_size > 1 or not isinstance(features.inputs, Tensor):
        size = sampler.block_size * sampler.trials_a_call(features.inputs)
        index = torch.randint(len(inputs), (size,), generator=generator)
        if not same_logits(sampler.batch_logits(draw, features.inputs[index]), logits[index]):
            refuse([DEPENDS])
    return logits
