"""The sealed prior, and the one mechanism that may build it from bound rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from pacbayes.certificate.digests import arrays_digest, digest, prior_digest
from pacbayes.certificate.learnt_stds import Scope
from pacbayes.certificate.record import LEARNT_KINDS, Family, PriorKind
from pacbayes.certificate.risks import Risk
from pacbayes.certifier.cut import Cut
from pacbayes.certifier.networks import as_arrays, tensors
from pacbayes.certifier.rows import Rows, chunks
from pacbayes.certifier.split import Split
from pacbayes.support.errors import PACBayesError
from pacbayes.support.runtime import Runtime


def rows_seen(kind: PriorKind, split: Split) -> tuple[Rows, str]:
    """The rows that may shape a prior, and their digest. A private prior sees the bound rows."""
    split.check()
    if kind == "private":
        return split.bound_rows, split.bound_digest
    return split.prior_rows, split.prior_digest


@dataclass(frozen=True, eq=False, kw_only=True)
class Prior:
    """A frozen network whose Gaussian parameters, the keys of ``stds``, hold the prior's means.

    ``example`` is a batch of zeros shaped like the inputs. ``seed`` is the one under which the
    network was built. ``digest`` seals the tensors, their law, the risk, the split and the rows
    seen.
    """

    kind: PriorKind
    risk: Risk
    network: nn.Module = field(repr=False)
    stds: Mapping[str, Tensor] = field(repr=False)
    cut: Cut = field(repr=False)
    example: Tensor = field(repr=False)
    seed: int
    split_digest: str
    rows_digest: str
    epsilon: float | None = None
    statement: str | None = None
    family: Family = "gaussian"
    learn_std: Scope | None = None
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        self.network.eval()
        self.network.requires_grad_(False).zero_grad()
        if self.family != "gaussian":
            object.__setattr__(self, "cut", self.cut.in_blocks())
        object.__setattr__(self, "digest", self._current_digest())

    @property
    def learnt(self) -> bool:
        return self.kind in LEARNT_KINDS

    @property
    def means(self) -> dict[str, Tensor]:
        return {name: self.network.get_parameter(name).detach() for name in self.stds}

    @property
    def roles(self) -> dict[str, str]:
        """Every tensor of the network: ``gaussian`` and counted in KL, or ``frozen``."""
        return {n: "gaussian" if n in self.stds else "frozen" for n in tensors(self.network)}

    fates = roles  # The name under which it was released.

    def arrays(self) -> dict[str, np.ndarray]:
        return as_arrays(network=tensors(self.network), std=self.stds)

    def check_seal(self) -> None:
        # Mode is not weights: a caller's train() must neither change nor spoil the certificate.
        for module in (self.network, self.cut.stem, self.cut.body):
            module.eval()
        if self._current_digest() != self.digest:
            raise PACBayesError(
                "The prior's tensors changed after it was sealed, so it may have seen the bound "
                "rows. Learn a new prior, and train only the Posterior."
            )

    def check(self, split: Split) -> None:
        """Refuse unless this is the prior that was sealed, and ``split`` the one it came from."""
        self.check_seal()
        if split.digest != self.split_digest:
            raise PACBayesError(
                f"This prior belongs to split {self.split_digest[:4]}, not {split.digest[:4]}, so "
                "it may have seen the bound rows. Pass the original split or learn a new prior."
            )
        if rows_seen(self.kind, split)[1] != self.rows_digest:
            raise PACBayesError(
                "The rows were reshuffled or edited after the prior was learnt, so it may have "
                "seen the bound rows. Restore their order or learn a new prior."
            )

    def _current_digest(self) -> str:
        return prior_digest(
            tensors=arrays_digest(self.arrays()),
            split=self.split_digest,
            rows=self.rows_digest,
            kind=self.kind,
            epsilon=self.epsilon,
            risk=self.risk,
            family=self.family,
            learn_std=self.learn_std,
        )


# It costs about ε²/2 = 0.005 nats a row.
DEFAULT_EPSILON = 0.1


def set_private_head(cut: Cut, rows: Rows, epsilon: float, seed: int, runtime: Runtime) -> None:
    head = cut.body[0]
    if not (cut.head_only and isinstance(head, nn.Linear)):
        raise PACBayesError(
            "prior=private needs a linear head on fixed features: use model=linear or "
            "model=scattering, or make only the last linear layer Gaussian."
        )
    features = Rows(cut.features(rows.inputs, runtime), rows.labels)
    sums = noisy_class_sums(features, classes=head.out_features, epsilon=epsilon, seed=seed)
    with torch.no_grad():
        head.weight.copy_(_head_weights(sums))
        if head.bias is not None:
            head.bias.zero_()


def noisy_class_sums(features: Rows, *, classes: int, epsilon: float, seed: int) -> np.ndarray:
    """Per-class sums of rows clipped to norm 1, released with ε-differential privacy.

    Replacing one row moves the sums by at most 2 in total norm, whether or not its class changes,
    so noise with density ∝ exp(−ε‖z‖/2) on each sum is enough.
    """
    width = features.inputs[:1].shape[1]
    sums = torch.zeros(classes, width, dtype=torch.float64)
    done = 0
    for batch in chunks(features.inputs):
        rows = batch.double()
        clipped = rows / rows.norm(dim=1, keepdim=True).clamp(min=1)
        sums.index_add_(0, features.labels[done : done + len(rows)], clipped)
        done += len(rows)
    generator = np.random.default_rng(int(digest("private prior", seed), 16))
    direction = generator.standard_normal((classes, width))
    direction /= np.linalg.norm(direction, axis=1, keepdims=True)
    length = generator.gamma(width, 2 / epsilon, size=(classes, 1))
    return sums.numpy() + direction * length


def _head_weights(noisy_sums: np.ndarray) -> Tensor:
    """Class directions, from the noisy sums alone. The true class counts would leak."""
    directions = noisy_sums / np.linalg.norm(noisy_sums, axis=1, keepdims=True)
    return torch.from_numpy(directions - directions.mean(axis=0)).float()
