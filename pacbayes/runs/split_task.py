"""A job's rows, divided."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pacbayes.certificate.record import Caveat
from pacbayes.certifier.rows import Inputs, Rows, inputs_digest
from pacbayes.certifier.split import Split
from pacbayes.data.datasets import as_inputs, as_rows
from pacbayes.data.packing import numbered_pairs
from pacbayes.data.task import Task
from pacbayes.support.errors import PACBayesError
from pacbayes.training.settings import PriorSettings


@dataclass(frozen=True)
class SplitTask:
    """A task whose training rows are held by ``split`` alone. ``inputs`` is ``inputs.json``."""

    split: Split
    test: Rows | None
    unlabelled: Inputs | None
    inputs: dict[str, Any]
    caveats: tuple[Caveat, ...] = ()

    def for_model(self, model: Mapping[str, Any]) -> "SplitTask":
        """The task, with what ``load`` needs to build that ``model`` group's network again."""
        stored = {key: value for key, value in model.items() if key != "weights"}
        if callable(make := stored.get("factory")):
            stored["factory"] = f"{make.__module__}.{getattr(make, '__qualname__', 'NAME')}"
        return replace(self, inputs={**self.inputs, "model": stored})

    def digests(self) -> dict[str, str | None]:
        """The rows' digests, under the names that a certificate gives them."""
        return {
            "prior_rows": self.split.prior_digest,
            "bound_rows": self.split.bound_digest,
            "test_rows": None if self.test is None else self.test.digest(),
            "unlabelled_rows": None if self.unlabelled is None else inputs_digest(self.unlabelled),
        }


def split_task(
    train_set: Any,
    test_set: Any = None,
    unlabelled: Any = None,
    *,
    prior: PriorSettings,
    seed: int | None,
    groups: Any = None,
    test_groups: Any = None,
    regression: bool = False,
) -> SplitTask:
    """Divide a Dataset, or a reader's ``Task``, which brings its own held-out rows."""
    if isinstance(train_set, SplitTask | Task) and not (test_set is None and unlabelled is None):
        raise PACBayesError("A Task holds its own test and unlabelled rows. Pass no others.")
    if isinstance(train_set, SplitTask):
        return train_set
    inputs: dict[str, Any] = {}
    caveats: tuple[Caveat, ...] = ()
    if isinstance(task := train_set, Task):
        if groups is not None or seed not in (None, task.split_seed):
            raise PACBayesError("A Task holds its own groups and split seed. Pass no others.")
        train_set, test_set, unlabelled = task.train, task.test, task.unlabelled
        inputs = {**task.description, "classes": list(task.classes)}
        seed, caveats = task.split_seed, task.caveats
    else:
        train_set, test_set, unlabelled, inputs = numbered_pairs(train_set, test_set, unlabelled)
    rows = as_rows(train_set, groups)
    # A data-free prior takes a table's scaling, or a label's, from a few rows.
    scaled = inputs.get("kind") == "table" or (
        regression and prior.kind == "random" and prior.fraction is None
    )
    fraction = prior.split_fraction(len(rows), needs_statistics=scaled)
    if isinstance(task, Task) and task.encoder_fraction not in (None, fraction):
        raise PACBayesError(
            f"This Task's encoder was fitted at prior.fraction={task.encoder_fraction}, so at "
            f"{fraction} it may have seen bound rows. Read the table with the same prior settings."
        )
    return SplitTask(
        Split(rows, fraction=fraction, seed=seed),
        None if test_set is None else as_rows(test_set, test_groups),
        None if unlabelled is None else as_inputs(unlabelled),
        inputs,
        caveats,
    )
