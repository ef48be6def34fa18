"""A sweep's tables: one row a setting, for a reader, for CSV and for LaTeX; and one row a job."""

import textwrap

from pacbayes.app.sweeps.quantities import LEADING, UNVERIFIED, label
from pacbayes.app.sweeps.results import Setting, Sweep
from pacbayes.risks import Risk
from pacbayes.runs.wording.sentences import certified, measured
from pacbayes.support.escapes import printable
from pacbayes.support.files import csv_text

# table.csv has these columns even where they are empty, so that a script can rely on them.
ALWAYS = (*LEADING, "test_error_randomized")
MEANS_NOTE = (
    "Each number is the mean and standard deviation over the replicates. A mean of bounds "
    "describes the method, and is not itself a certificate."
)
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # At the start of a row, these two would be read as options of the line break before it.
    | {"[": "{[}", "*": "{*}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
        "\n": " ",
    }
)


def summary_records(sweep: Sweep) -> list[dict[str, object]]:
    """Return each setting with its counts of replicates, its means and standard deviations."""
    names = dict.fromkeys((*ALWAYS, *sweep.quantities))
    records = []
    for setting in sweep.settings:
        record = setting.values | {"replicates": len(setting.sound_jobs), **setting.left_out}
        for name in names:
            record |= {f"{name}_mean": setting.mean(name), f"{name}_std": setting.std(name)}
        records.append(record)
    return records


def table_csv(sweep: Sweep) -> str:
    """Write a row for each setting, the best first, at full precision."""
    records = summary_records(sweep)
    header = list(records[0]) if records else []
    return csv_text(header, [list(record.values()) for record in records])


def leaderboard_csv(sweep: Sweep) -> str:
    """Write a row for each job. A failed or contradicted job has empty cells for its bounds."""
    fields = ("delta", "empirical_risk", "n", "priors_tried", "runs_tried")
    last = ("test_error", "failure", "deployed_file", "caveats")
    columns = list(dict.fromkeys((*LEADING, *sweep.quantities, *fields, *last)))
    rows = []
    for job in sweep.jobs:
        cells: dict[str, object] = {**job.quantities, "test_error": job.test_error}
        cells |= {"failure": job.failure, "caveats": " ".join(job.caveats)}
        if job.certificate and not job.certificate.contradicted:
            cells |= {field: getattr(job.certificate, field) for field in fields}
            cells["deployed_file"] = job.certificate.deployed.file
        settings = map(job.settings.get, sweep.keys)
        rows.append((job.folder.name, *settings, *map(cells.get, columns)))
    return csv_text(("job", *sweep.keys, *columns), rows)


def printed_table(sweep: Sweep) -> list[list[str]]:
    """Return the header and then a row for each setting, in words and rounded numbers."""
    names = [name for name in sweep.quantities if name != "bound_before"]
    rows = [[*sweep.setting_keys, *map(label, names), "notes"]]
    for setting in sweep.settings:
        values = map(str, setting.values.values())
        numbers = [_printed_mean(setting, name) for name in names]
        rows.append([*values, *numbers, _notes(setting)])
    has_notes = any(row[-1] for row in rows[1:])
    return rows if has_notes else [row[:-1] for row in rows]


def _printed_mean(setting: Setting, name: str) -> str:
    mean, std = setting.mean(name), setting.std(name)
    if mean is None:
        return "none"
    risk = next(job.certificate.risk for job in setting.jobs if job.certificate)
    if std is None:
        return printed(name, mean, risk)
    # The standard deviation of bounds is not itself a bound, so it is not rounded up.
    spread = _rounded(name, std, risk)
    return f"{printed(name, mean, risk)} ± {spread}"


def printed(name: str, value: float, risk: Risk) -> str:
    """Print a value of the quantity ``name``. A bound is rounded up."""
    if name.endswith("bound") and not name.startswith(UNVERIFIED):
        return certified(value, risk)
    return _rounded(name, value, risk)


def _rounded(name: str, value: float, risk: Risk) -> str:
    """Round a value to the nearest, with as many digits as suit the quantity ``name``."""
    if name.startswith(UNVERIFIED):
        return f"{value:.4g}"
    if name == "kl":
        return f"{value:,.2f}"
    return measured(value, risk)


def _notes(setting: Setting) -> str:
    """Count the replicates that the means leave out, and list the other kinds of caveat."""
    total = len(setting.sound_jobs) + sum(setting.left_out.values())
    notes = [f"{count} of {total} {why}" for why, count in setting.left_out.items() if count]
    notes += dict.fromkeys(kind for job in setting.sound_jobs for kind in job.caveats)
    return ", ".join(notes)


def table_tex(sweep: Sweep) -> str:
    """Write the printed table as a LaTeX ``tabular``, which needs the booktabs package."""
    header, *rows = printed_table(sweep)
    keys = len(sweep.setting_keys)
    lines = [
        r"% Needs \usepackage{booktabs}.",
        *([f"% {MEANS_NOTE}"] if sweep.replicates else []),
        r"{\footnotesize\setlength{\tabcolsep}{2.5pt}% So that the usual columns fit a page.",
        r"\begin{tabular}{" + "l" * keys + "r" * (len(header) - keys) + "}",
        r"\toprule",
        " & ".join(map(_latex_heading, header)) + r" \\",
        r"\midrule",
        *(" & ".join(map(_latex, row)) + r" \\" for row in rows),
        r"\bottomrule",
        r"\end{tabular}}",
    ]
    return "\n".join(lines) + "\n"


def _latex_heading(text: str) -> str:
    """Break a heading into short lines, so that it does not widen its column."""
    lines = textwrap.wrap(text, 13, break_long_words=False, break_on_hyphens=False)
    return r"\shortstack{" + r"\\".join(map(_latex, lines)) + "}"


def _latex(text: str) -> str:
    """Escape text, so that LaTeX prints it as it is."""
    narrow = printable(text).replace(" ± ", "±")
    return narrow.translate(LATEX_ESCAPES).replace("--", "-{}-{}")
