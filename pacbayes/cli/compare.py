"""The ``compare`` command: the certificate beside classical bounds and estimates."""

from argparse import Namespace
from collections.abc import Sequence

from pacbayes.certificate import Certificate
from pacbayes.certifier.recount import certified_split
from pacbayes.report.charts import comparison_chart
from pacbayes.report.comparison import ComparisonRow, write_comparison
from pacbayes.report.figures import save_figure
from pacbayes.report.report import write_report
from pacbayes.report.terminal import console, table
from pacbayes.runs.folder import CHART_FILE, COMPARE_FILE, REPORT_FILE
from pacbayes.runs.reopen import run_task
from pacbayes.runs.result import load
from pacbayes.studies.compare.estimates import cross_validation, measurements, nearest_neighbours
from pacbayes.studies.compare.guarantees import guarantees
from pacbayes.support.runtime import Runtime
from pacbayes.wording.sentences import confidence, refutations, reservations, risk_name, units


def compare(options: Namespace) -> None:
    folder = options.run
    result = load(folder, options.factory)
    certificate = result.certificate
    task = run_task(folder, options.data, options.test_data, options.unlabelled_data)
    bound_rows = certified_split(certificate, task.train).bound_rows
    prior, runtime = result.posterior.prior, Runtime(progress=True)

    rows = guarantees(result, bound_rows) + measurements(certificate, result.metrics)
    if options.cross_validation:
        rows += cross_validation(prior, bound_rows, runtime)
    if options.knn:
        rows += nearest_neighbours(prior, bound_rows, runtime)
    # Printed first, so that a folder that cannot be written still gives its answer.
    _print(certificate, rows)
    write_comparison(folder, rows)
    save_figure(comparison_chart(rows, certificate.risk), folder / CHART_FILE)
    write_report(folder)
    print(f"Saved {COMPARE_FILE}, {CHART_FILE} and {REPORT_FILE} in {folder}")


def _print(c: Certificate, rows: Sequence[ComparisonRow]) -> None:
    lines = table("method", "predictor", risk_name(c.risk), "status", "note")
    for row in rows:
        lines.add_row(row.method, row.predictor, row.printed(c.risk), row.status, row.note)
    closing = (
        f"\nEach bound is from the same {c.n:,} {units(c)}, and holds by itself with "
        f"{confidence(c.delta)} confidence. Estimates guarantee nothing."
    )
    for part in (*refutations(c), lines, closing, *reservations(c)):
        console().print(part)
