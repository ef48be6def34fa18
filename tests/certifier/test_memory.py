import pytest
from torch import nn

import pacbayes as pb
from pacbayes.support import devices as memory
from tests.support import quick_fit


def test_what_cannot_fit_is_refused_before_the_prior_trains(tmp_path, monkeypatch):
    def wide():
        return nn.Sequential(nn.Linear(4, 2000), nn.ReLU(), nn.Linear(2000, 2))

    (tmp_path / "limit").write_text("1000000\n")
    monkeypatch.setattr(memory, "CONTAINER_LIMITS", [tmp_path / "absent", tmp_path / "limit"])
    prior = pb.PriorSettings(learner=lambda *_: pytest.fail("trained"))
    with pytest.raises(pb.PACBayesError, match=r"14,002 Gaussian weights need .*gaussian=head"):
        quick_fit(wide, prior=prior)
    assert quick_fit(wide, gaussian="head").certificate.gaussian_parameters == 4002


def test_no_machine_holds_a_trillion_weights():
    with pytest.raises(pb.PACBayesError, match=r"140000\.0 GB"):
        memory.check_memory(10**12)
