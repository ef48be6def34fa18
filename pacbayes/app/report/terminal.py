"""A run's summary, its comparison and a sweep's leaderboard, in the terminal."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from pacbayes.app.report.sweep_tables import MEANS_NOTE, printed, printed_table
from pacbayes.app.sweeps.quantities import LEADING, label, quantities, settings_text
from pacbayes.app.sweeps.results import Sweep
from pacbayes.certificate import Certificate
from pacbayes.runs.comparison import ComparisonRow
from pacbayes.runs.folder import read_metrics
from pacbayes.runs.wording.advice import advice
from pacbayes.runs.wording.sentences import (
    confidence,
    refutations,
    reservations,
    statement,
    units,
)
from pacbayes.runs.wording.summary import paid_for
from pacbayes.support.errors import PACBayesError
from pacbayes.support.escapes import printable


class _EscapingConsole(Console):
    """Every string, in a table's cells too, is shown with its control characters written out."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


def console() -> Console:
    """Make a console that prints text as it is, and when piped is wide enough to lose none."""
    terminal = _EscapingConsole(markup=False, highlight=False, emoji=False)
    if not terminal.is_terminal:
        terminal.width = 10_000
    return terminal


def table(*headers: str) -> Table:
    """Make a table without borders, whose long cells wrap."""
    return Table(*(Column(name, overflow="fold") for name in headers), box=None, pad_edge=False)


def print_summary(summary: str, certificate: Certificate) -> None:
    """Print a run's summary, with its first paragraph in bold."""
    out = console()
    first, _, rest = summary.partition("\n\n")
    out.print(f"\n{first}\n", style="bold red" if certificate.contradicted else "bold")
    out.print(rest, soft_wrap=True)


def print_comparison(certificate: Certificate, rows: Sequence[ComparisonRow]) -> None:
    """Print the table of ``pacbayes compare``, and the run's caveats."""
    lines = table("method", "predictor", certificate.risk.description, "status", "note")
    for row in rows:
        lines.add_row(
            row.method, row.predictor, row.printed(certificate.risk), row.status, row.note
        )
    closing = (
        f"\nEach bound is from the same {certificate.n:,} {units(certificate)}, and holds by "
        f"itself with {confidence(certificate.delta)} confidence. Estimates guarantee nothing."
    )
    for part in (lines, closing, *reservations(certificate)):
        console().print(part)


def print_job(folder: Path, settings: Mapping[str, object], certificate: Certificate) -> None:
    """Print one line about a finished job of a sweep."""
    values = quantities(certificate, read_metrics(folder))
    numbers = [
        f"{label(name)} {printed(name, values[name], certificate.risk)}"
        for name in LEADING
        if name in values
    ]
    outcome = "contradicted by its test rows" if certificate.contradicted else ", ".join(numbers)
    # The job has succeeded, even if nobody is reading.
    with suppress(OSError):
        print(printable(f"Job {folder.name} ({settings_text(settings)}): {outcome}"), flush=True)


def print_leaderboard(sweep: Sweep) -> None:
    """List every setting, then name the run to quote.

    Raises:
        PACBayesError: if no job can be named the best, unless a contradiction is the reason.
    """
    out = console()
    header, *rows = printed_table(sweep)
    leaderboard = table("job", *header)
    for setting, row in zip(sweep.settings, rows, strict=True):
        leaderboard.add_row(",".join(job.folder.name for job in setting.jobs), *row)
    out.print("", leaderboard, "")
    if sweep.replicates:
        out.print(f"{MEANS_NOTE} The run to quote is the best setting's first replicate.\n")
    for job in sweep.jobs:
        if job.failure:
            out.print(f"Job {job.folder.name} failed: {job.failure}", soft_wrap=True)
    try:
        best = sweep.best()
    except PACBayesError as refusal:
        if not sweep.contradicted:
            raise
        out.print(*refutations(sweep.contradicted[0]), refusal, sep="\n", style="bold red")
        return
    certificate = best.certificate
    assert certificate is not None
    out.print("\n".join(statement(certificate)), style="bold")
    out.print(*advice(certificate, best.metrics, best.inputs), paid_for(certificate), sep="\n")
    out.print(f"Best run: {best.folder}", soft_wrap=True)
