"""A run's summary and a sweep's leaderboard, in the terminal."""

from rich.console import Console
from rich.table import Column, Table

from pacbayes.certificate import Certificate
from pacbayes.support.files import csv_text
from pacbayes.sweeps.folder import Sweep
from pacbayes.wording.advice import advice
from pacbayes.wording.sentences import certified, measured, statement
from pacbayes.wording.summary import paid_for


def console() -> Console:
    """Prints text as it is, and when piped is wide enough to lose none."""
    terminal = Console(markup=False, highlight=False, emoji=False)
    if not terminal.is_terminal:
        terminal.width = 10_000
    return terminal


def table(*headers: str) -> Table:
    return Table(*(Column(name, overflow="fold") for name in headers), box=None, pad_edge=False)


def print_summary(summary: str, certificate: Certificate) -> None:
    """The first paragraph is the one not to be missed."""
    out, (first, _, rest) = console(), summary.partition("\n\n")
    out.print(f"\n{first}\n", style="bold red" if certificate.contradicted else "bold")
    out.print(rest, soft_wrap=True)


def leaderboard_csv(sweep: Sweep) -> str:
    fields = ("bound", "delta", "empirical_risk", "kl", "n", "priors_tried", "runs_tried")
    rows = []
    for job in sweep.jobs:
        c, settings = job.certificate, [job.settings.get(key) for key in sweep.keys]
        numbers = [c and getattr(c, field) for field in fields]
        deployed = (c.deployed.bound, c.deployed.file, _caveats(c)) if c else (None, None, None)
        rows.append((job.folder.name, *settings, *numbers, job.test_error, job.failure, *deployed))
    last = ("test_error", "failure", "deployed_bound", "deployed_file", "caveats")
    return csv_text(("job", *sweep.keys, *fields, *last), rows)


def _caveats(certificate: Certificate) -> str:
    return " ".join(dict.fromkeys(caveat.kind for caveat in certificate.caveats))


def print_leaderboard(sweep: Sweep) -> None:
    """List every job, then name the best one, or raise the reason why there is none."""
    out = console()
    columns = ("randomised", "deployed", "empirical risk", "KL", "test error", "")
    rows = table("job", *sweep.keys, *columns)
    for job in sweep.jobs:
        cells = ["failed"]
        if c := job.certificate:
            bounds = [certified(bound, c.risk) for bound in (c.bound, c.deployed.bound)]
            tested = "" if job.test_error is None else measured(job.test_error, c.risk)
            risk = measured(c.empirical_risk, c.risk)
            cells = [*bounds, risk, f"{c.kl:,.2f}", tested, _caveats(c)]
        rows.add_row(job.folder.name, *(str(job.settings.get(k)) for k in sweep.keys), *cells)
    out.print("", rows, "")
    for job in sweep.jobs:
        if job.failure:
            out.print(f"Job {job.folder.name} failed: {job.failure}", soft_wrap=True)
    best = sweep.best()
    c = best.certificate
    assert c is not None
    out.print("\n".join(statement(c)), style="bold red" if c.contradicted else "bold")
    out.print(*advice(c, best.metrics, best.inputs), paid_for(c), sep="\n")
    out.print(f"Best run: {best.folder}", soft_wrap=True)
