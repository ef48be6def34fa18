"""A committee's batches, its dropout, and when its training stops."""

import math

import pytest
import torch

import pacbayes as pb
from pacbayes.certifier.rows import Rows
from pacbayes.models.committee import Committee
from pacbayes.models.standard import mlp
from pacbayes.training.committee_module import CommitteeModule
from pacbayes.training.trainer import train


@pytest.mark.parametrize("rows", [1, 6, 7])
def test_each_row_of_a_training_batch_goes_through_one_member(rows):
    torch.manual_seed(0)
    committee = Committee(5, members=3, width=4, depth=1, dropout=0)
    torch.nn.init.normal_(committee.biases[0])
    x = torch.randn(rows, 5)
    expected = torch.zeros(rows, 3, 4)
    block_size = math.ceil(rows / 3)
    for row in range(rows):
        member = row // block_size
        bias = committee.biases[0].view(3, 4)[member]
        expected[row, member] = (x[row] @ committee.weights[0][member] + bias).relu()
    torch.testing.assert_close(committee(x), expected.flatten(1))


def test_dropout_drops_its_share_of_each_members_units_and_keeps_their_mean():
    torch.manual_seed(0)
    committee = Committee(1, members=2, width=50, depth=1, dropout=0.2)
    torch.nn.init.ones_(committee.weights[0])
    features = committee(torch.ones(2000, 1)).detach()
    for block in (features[:1000, :50], features[1000:, 50:]):
        assert (block == 0).float().mean() == pytest.approx(0.2, abs=0.01)
        assert block.mean() == pytest.approx(1, abs=0.01)
        assert len(block.unique(dim=0)) > 990  # The rows of a member do not share a mask.


def module_on_random_labels(groups=None, stops_early=True, risk=None):
    torch.manual_seed(0)
    rows = Rows(torch.randn(400, 20), torch.randint(2, (400,)), groups=groups)
    network = mlp((20,), 2, width=64, depth=1, members=4)
    return CommitteeModule(network, rows, pb.PriorSettings(), risk=risk, stops_early=stops_early)


@pytest.mark.parametrize(
    "options",
    [{"stops_early": False}, {"groups": torch.arange(400) // 2}, {"risk": pb.risks.TopK(k=1)}],
    ids=["fixed epochs", "subjects", "another risk"],
)
def test_the_warm_up_is_short_only_where_a_late_epoch_is_kept(options):
    assert module_on_random_labels().warm_up == 0.03
    assert module_on_random_labels(**options).warm_up == 0.2


def test_a_committee_that_can_only_memorise_stops_soon():
    module = module_on_random_labels()
    train(module)
    assert module.epochs == 200
    assert len(module.curves) < 25


@pytest.mark.parametrize(
    ("best_epoch", "later_loss", "later_epochs", "stops"),
    [
        (10, 0.27, 8, True),
        (10, 0.27, 7, False),
        (10, 0.262, 30, False),
        (40, 0.27, 19, False),  # A slow learner is given longer to leave a plateau.
        (40, 0.27, 20, True),
    ],
)
def test_only_a_lasting_and_clear_rise_is_overfitting(best_epoch, later_loss, later_epochs, stops):
    module = module_on_random_labels()
    losses = [0.7] * (best_epoch - 1) + [0.26] + [later_loss] * later_epochs
    module.curves = [{"prior/validation_loss": loss} for loss in losses]
    assert module._has_overfitted() is stops
