"""The table that ends a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from pacbayes.bounds.checks import format_up
from pacbayes.certificate import Certificate
from pacbayes.reporting.wording import (
    PREDICTORS,
    THEOREMS,
    confidence,
    deployment,
    headline,
    vacuity,
)


def console() -> Console:
    """Prints text as it is, and when piped is wide enough to lose none."""
    terminal = Console(markup=False, highlight=False, emoji=False)
    if not terminal.is_terminal:
        terminal.width = 10_000
    return terminal


def table(*headers: str) -> Table:
    columns = (Column(header, overflow="fold") for header in headers)
    return Table(*columns, box=None, show_header=any(headers), pad_edge=False)


def print_summary(certificate: Certificate, metrics: Mapping[str, Any], folder: Path) -> None:
    out, c = console(), certificate
    out.print(f"\n{headline(c)}", style="bold")
    if hint := vacuity(c, metrics):
        out.print(hint, style="bold red")
    rows = table("", "", "")
    rows.add_row(
        "CERTIFIED: error at most", "", f"each with {confidence(c.delta)} confidence", style="bold"
    )
    rows.add_row("  randomised predictor", format_up(c.bound), f"PAC-Bayes ({c.theorem})")
    rows.add_row("    empirical risk", f"{c.empirical_risk:.4f}", f"on n = {c.n:,} bound rows")
    trials = f"{c.trials:,} trials" + (f" of {c.block_size} rows" if c.block_size > 1 else "")
    rows.add_row("    sampling slack", f"{c.sampling_slack:.4f}", trials)
    complexity = f"{c.bound - c.empirical_risk_upper:.4f}"
    rows.add_row("    complexity", complexity, f"KL = {c.kl:,.2f} nats")
    for claim in c.claims:
        name = f"  {PREDICTORS[claim.predictor]}"
        note = THEOREMS[claim.theorem] + (": vacuous" if claim.bound >= 1 else "")
        rows.add_row(name, format_up(claim.bound), note)

    rows.add_row("MEASURED: not guarantees", style="bold")
    for predictor, error in metrics["test_error"].items():
        note = f"error on {metrics['test_rows']:,} test rows"
        rows.add_row(f"  {PREDICTORS[predictor]}", f"{error:.4f}", note)
    majority = f"{metrics['majority_class_error']:.4f}"
    rows.add_row("  majority class", majority, "error of always giving the commonest label")
    for predictor, risk in metrics.get("true_risk", {}).items():
        rows.add_row(f"  {PREDICTORS[predictor]}", f"{risk:.4f}", "true risk")
    if "bayes_risk" in metrics:
        rows.add_row("  best possible", f"{metrics['bayes_risk']:.4f}", "Bayes risk")
    out.print()
    out.print(rows)
    out.print()

    fates = list(metrics["tensors"].values())
    out.print(
        f"{fates.count('gaussian')} tensors are Gaussian ({c.gaussian_parameters:,} weights) and "
        f"{fates.count('frozen')} are frozen; metrics.json lists them."
    )
    if c.runs_tried > 1 or c.priors_tried > 1:
        out.print(f"The bounds pay for {c.priors_tried} prior(s) and {c.runs_tried} run(s) tried.")
    out.print(deployment(c))
    out.print(f"Saved in {folder}", soft_wrap=True)
