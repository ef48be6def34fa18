"""How δ is shared among the steps of a claim, and among the priors and runs of a search."""

from dataclasses import dataclass

from pacbayes.bounds.checks import check_count, check_delta

# Part of certificate format 1. More trials make up for a small share, which the theorem cannot do.
SAMPLING_SHARE = 0.1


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

    @property
    def test_rows(self) -> float:
        return self.delta / self.runs_tried
