"""``report.html``: one self-contained page about a run or a sweep."""

import shlex
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from pacbayes.app.report import figures, sweep_tables
from pacbayes.app.report.sweep_figures import setting_chart
from pacbayes.app.sweeps.folder import TABLE_CSV, TABLE_TEX, figure_file, reserve_files
from pacbayes.app.sweeps.results import Sweep, read_sweep
from pacbayes.certificate import verify
from pacbayes.runs.comparison import read_comparison
from pacbayes.runs.folder import REPORT_FILE, SWEEP_FILE
from pacbayes.runs.wording import overview, sentences
from pacbayes.runs.wording.advice import advice, baseline, class_records
from pacbayes.support.errors import PACBayesError
from pacbayes.support.files import read_json, write_file


def write_report(folder: str | Path) -> Path:
    """Write the page of a run, or the page, tables and figures of a sweep, in its folder.

    Refuses what does not verify.
    """
    folder = Path(folder)
    if (folder / SWEEP_FILE).exists():
        sweep = read_sweep(folder, verified=True)
        charts = _write_tables_and_figures(folder, sweep)
        page = _render("sweep.html", _sweep_context(folder, sweep) | {"charts": charts})
    else:
        page = _render("run.html", _run_context(folder))
    write_file(folder / REPORT_FILE, page)
    return folder / REPORT_FILE


def _run_context(folder: Path) -> dict[str, Any]:
    """Verify a run, and gather what its page shows."""
    verification = verify(folder)
    certificate = verification.certificate
    metrics = _read_optional(folder / "metrics.json")
    inputs = _read_optional(folder / "inputs.json")
    risk = certificate.risk
    comparison = [] if certificate.contradicted else read_comparison(folder)
    return {
        "c": certificate,
        "verification": verification,
        "metrics": metrics,
        "inputs": inputs,
        "classes": class_records(certificate, metrics, inputs),
        "constant": baseline(metrics),
        "comparison": comparison,
        "charts": {
            "bound": certificate.bound and figures.bound_chart(certificate, metrics),
            "comparison": figures.comparison_chart(comparison, risk) if comparison else None,
            "trade_off": figures.trade_off_chart(
                metrics.get("trade_off", {}), metrics.get("deployed", {}).get("rows")
            ),
            "curves": figures.curves_chart(metrics.get("curves", ())),
            "layers": figures.layers_chart(metrics.get("kl_by_tensor", {})),
            "flatness": figures.flatness_chart(metrics.get("flatness", {}), risk),
        },
    }


def _write_tables_and_figures(folder: Path, sweep: Sweep) -> dict[str, Figure]:
    """Write what a paper needs of a sweep, and return the chart against each swept key."""
    reserve_files(folder)
    write_file(folder / TABLE_CSV, sweep_tables.table_csv(sweep))
    write_file(folder / TABLE_TEX, sweep_tables.table_tex(sweep))
    keys = sweep.setting_keys if any(setting.sound_jobs for setting in sweep.settings) else []
    charts = {key: setting_chart(sweep, key) for key in keys}
    for key, chart in charts.items():
        figures.save_figure(chart, folder / figure_file(key))
    return charts


def _sweep_context(folder: Path, sweep: Sweep) -> dict[str, Any]:
    """Gather what a sweep's page shows."""
    best = refusal = None
    try:
        best = sweep.best()
    except PACBayesError as error:
        refusal = str(error)
    return {
        "sweep": sweep,
        "best": best,
        "refusal": refusal,
        "name": lambda job: job.folder.relative_to(folder).as_posix(),
        "table": sweep_tables.printed_table(sweep),
        "means_note": sweep_tables.MEANS_NOTE,
    }


def _read_optional(path: Path) -> dict[str, Any]:
    """Read a JSON object. A file that is absent counts as an empty one."""
    content = read_json(path) if path.exists() else {}
    if not isinstance(content, dict):
        raise PACBayesError(
            f"{path} is damaged: it is not a JSON object. Restore it from a copy. A report can be "
            "made without it if you move it away, but other commands, such as predict, may need it."
        )
    return content


def _render(template: str, context: dict[str, Any]) -> str:
    environment = Environment(
        loader=PackageLoader("pacbayes.app.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "certified": sentences.certified,
        "measured": sentences.measured,
        "grouped": "{:,}".format,
        "svg": figures.svg_text,
        "shell": shlex.quote,
    }
    environment.globals |= {"sentences": sentences, "overview": overview, "advice": advice}
    return environment.get_template(template).render(context)
