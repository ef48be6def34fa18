"""What the commands that read a saved run have in common."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pacbayes.certificate import Certificate
from pacbayes.runs.folder import SWEEP_FILE
from pacbayes.support.errors import PACBayesError

if TYPE_CHECKING:
    from pacbayes.runs.result import Result


def refuse_sweep(folder: Path) -> None:
    """Refuse a sweep's folder where one run is needed, and name the sweep's best run."""
    if (folder / SWEEP_FILE).exists():
        from pacbayes.app.sweeps.results import read_sweep

        best = read_sweep(folder).best().folder
        raise PACBayesError(f"{folder} is a sweep. Name one of its runs; the best is {best}.")


def require_network(folder: Path) -> None:
    """Refuse anything but a run that holds its network. One of an outside model does not."""
    refuse_sweep(folder)
    if Certificate.read(folder).deployed.file is None:
        raise PACBayesError(
            f"{folder} does not hold its model. In Python, pb.load(folder, model) predicts with it."
        )


def load_with_network(options: Namespace) -> "Result":
    """Load the run that the command names, which must hold its network."""
    from pacbayes.app.reopen import load
    from pacbayes.runs.result import Result

    require_network(options.run)
    result = load(options.run, options.factory)
    assert isinstance(result, Result)
    return result


def notation_flags(options: Namespace) -> dict[str, Any]:
    """Return the flags that say how the input file is written, as arguments for its reader."""
    return {
        "sheet": options.sheet,
        "encoding": options.encoding,
        "decimal": options.decimal,
        "day_first": None if options.day_first is None else options.day_first == "true",
    }
