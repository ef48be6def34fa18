"""The commands that read a saved run, ``plan`` and ``study``. Each imports only what it needs."""

import inspect
import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pacbayes.support.errors import PACBayesError

if TYPE_CHECKING:
    from pacbayes.certificate import Verification

CONTRADICTED, MOVED, ABOVE_TARGET = 3, 4, 5
"""Exit statuses: labels refute the claim; inputs have moved; the claim is true but too weak."""
CERTIFY_KEYS = ("split_seed", "prior.statement")
TRAINING_KEYS = (
    "data.test_fraction",
    *(f"certificate.{key}" for key in ("also", "trials", "slack", "theorem")),
)
OTHER_FORMATS = (".xlsx", ".xls", ".parquet", ".json", ".tsv", ".npy", ".npz")


def plan(options: Namespace) -> int:
    from pacbayes import planning

    given = {k: v for k, v in vars(options).items() if k not in ("command", "json")}
    found = planning.plan(**given)
    return _answer(options, 0, asdict(found), str(found))


def certify(options: Namespace) -> None:
    import yaml

    from pacbayes.certificate.budget import CertificateSettings
    from pacbayes.risks import as_risk
    from pacbayes.runs.config import nested
    from pacbayes.runs.external import certify_file
    from pacbayes.support.settings import unknown_key
    from pacbayes.wording.summary import summary

    values = {}
    for key, _, text in (setting.partition("=") for setting in options.settings):
        key = {"risk": "risk.name"}.get(key, key)
        if not key.startswith(("risk.", "data.", "certificate.")) and key not in CERTIFY_KEYS:
            raise unknown_key(
                key, [*CERTIFY_KEYS, "risk", "risk.KEY", "data.KEY", "certificate.KEY"]
            )
        if key in TRAINING_KEYS or (key == "split_seed" and not text.isdecimal()):
            raise PACBayesError(f"certify has no use for {key}={text}. Leave it out.")
        try:  # Every value is text, which its setting then reads: a class called "no" stays that.
            values[key] = (
                yaml.load(text.replace(":", ": "), yaml.BaseLoader) if text[:1] in "[{" else text
            )
        except yaml.YAMLError:
            raise PACBayesError(
                f"{key}={text} is not a list or a mapping. Close its brackets."
            ) from None
        if key in ("data.group", "data.time") and text in ("true", "false"):
            values[key] = text == "true"
    given = nested(values)
    answers = {key: getattr(options, key) for key in ("label", "prediction", "score")}
    result = certify_file(
        options.file,
        answers,
        as_risk({"name": "error"} | given.get("risk", {})),
        CertificateSettings(**given.get("certificate", {})),
        given.get("data", {}),
        seed=int(given["split_seed"]) if "split_seed" in given else None,
        statement=values.get("prior.statement"),
    )
    result.save(options.output)
    print(summary(result.certificate, result.metrics, result.inputs, options.output))


def verify(options: Namespace) -> int:
    from pacbayes.wording.sentences import certified, statement
    from pacbayes.wording.summary import every_claim

    _refuse_sweep(options.run)
    outcome = _verified(options.run, record_only=options.record_only)
    if options.recount and outcome.certificate.deployed.file is None:
        from pacbayes.runs.external import recount_external

        outcome = recount_external(options.run, None, options.data)
    elif options.recount:
        from pacbayes.api import recount
        from pacbayes.runs.reopen import run_task
        from pacbayes.support.devices import find_device
        from pacbayes.support.runtime import Runtime

        task = run_task(options.run, options.data, options.test_data, options.unlabelled_data)
        runtime = Runtime(device=find_device(options.accelerator, "--accelerator"), progress=True)
        outcome = recount(options.run, options.factory, task, loss=options.loss, runtime=runtime)
    elif options.data or options.test_data or options.unlabelled_data or options.factory:
        raise PACBayesError("The data and the factory are read only with --recount. Add it.")
    c, target = outcome.certificate, options.max
    status, opening = CONTRADICTED * c.contradicted, "Verified. "
    if options.record_only:
        opening = "Only the record's arithmetic was checked. If its counts and KL are true: "
    if target is not None and not 0 <= target < c.risk.ceiling:
        raise PACBayesError(
            f"--max must be from 0 to below {c.risk.ceiling:g}, in the units of the "
            f"{c.risk.description}. Write 5% as 0.05."
        )
    lines = [("" if c.contradicted else opening) + "\n".join(statement(c))]
    if target is not None and not c.contradicted:
        status = 0 if c.meets(target) else ABOVE_TARGET
        side = "ABOVE" if status else "within"
        lines.append(f"Its bound, {certified(c.deployed.bound, c.risk)}, is {side} the target.")
    lines += [f"\n{every_claim(c)}\n"] * options.all
    for title, items in (("Checked", outcome.checked), ("Not checked", outcome.not_checked)):
        lines += [f"{title}:", *(f"  - {item}" for item in items)]
    fields = {
        "record_only": options.record_only,
        "contradicted": c.contradicted,
        "risk": c.risk.name,
        "bound": None if c.contradicted else c.deployed.bound,
        "delta": c.delta,
        "max": target,
        "statement": statement(c),
        "checked": outcome.checked,
        "not_checked": outcome.not_checked,
    }
    return _answer(options, status, fields, "\n".join(lines))


def _verified(run: Path, *, record_only: bool) -> "Verification":
    from pacbayes.certificate import Certificate, verify
    from pacbayes.certificate.migration import is_intact
    from pacbayes.certificate.record import certificate_path
    from pacbayes.support.files import read_json

    if not record_only:
        try:
            return verify(run)
        except PACBayesError as error:
            hint = "\nWithout its files, --record-only checks less." * ("is missing" in str(error))
            raise PACBayesError(f"{error}{hint}") from None
    outcome = verify(Certificate.read(run))
    if not is_intact(read_json(certificate_path(run))):
        raise PACBayesError("The digest is not that of the record: a field was changed or deleted.")
    return replace(outcome, not_checked=("that any model is this record's", *outcome.not_checked))


def check(options: Namespace) -> int:
    from pacbayes.runs import checking

    _refuse_sweep(options.run)
    code = {"make_network": options.factory, "loss": options.loss}
    found = checking.check(options.run, options.input, **code, **_how_written(options))
    status = CONTRADICTED if found.contradicted else MOVED * found.moved
    return _answer(options, status, asdict(found), str(found))


def predict(options: Namespace) -> int:
    from pacbayes.data.inputs import batch_doubts, read_inputs
    from pacbayes.runs.result import load
    from pacbayes.support.devices import find_device
    from pacbayes.support.files import csv_text, write_file
    from pacbayes.wording.sentences import statement

    device = find_device(options.accelerator, "--accelerator")
    _refuse_sweep(options.run, needs_network=True)
    if options.output and options.output.exists():
        raise PACBayesError(f"{options.output} exists. Choose another name, or delete it first.")
    if options.output and options.output.suffix.lower() in OTHER_FORMATS:
        raise PACBayesError(f"The output is CSV, so name it {options.output.with_suffix('.csv')}.")
    if options.probabilities and options.predictor != "deployed":
        raise PACBayesError("--probabilities are calibrated for the deployed network alone.")
    result = load(options.run, options.factory)
    inputs, names = read_inputs(options.input, result.inputs, **_how_written(options))
    outputs = result.outputs(inputs, options.predictor, device=device)
    certificate, columns = result.certificate, {"row": names}
    for name, answers in result.columns(outputs, options.predictor).items():
        columns[name] = [
            "|".join(a) if isinstance(a, list) else str("" if a is None else a) for a in answers
        ]
    if options.predictor == "ensemble" and certificate.risk.classifies:
        columns["agreement"] = [f"{share:.3f}" for share in outputs.amax(dim=1).tolist()]
    if options.probabilities:
        for label, shares in enumerate(result.probabilities(outputs).T.tolist()):
            name = result.class_name(label)
            columns[f"estimated_probability_{name}"] = [f"{share:.6g}" for share in shares]
    text = csv_text(list(columns), zip(*columns.values(), strict=True))
    if options.output:
        write_file(options.output, text)
    else:
        sys.stdout.buffer.write(text.encode())  # UTF-8 like a file, so no name is altered.
        sys.stdout.flush()
    if doubts := batch_doubts(inputs, result.inputs):
        doubts.append("So no guarantee covers these predictions.")
    print(*(doubts or statement(certificate, options.predictor)), sep="\n", file=sys.stderr)
    if options.probabilities:
        print("The probabilities are estimates. No certificate covers them.", file=sys.stderr)
    return CONTRADICTED if certificate.contradicted else 0


def export(options: Namespace) -> None:
    from pacbayes import certificate
    from pacbayes.runs.export import export_onnx
    from pacbayes.runs.serving import ONNX_FILE
    from pacbayes.wording.sentences import statement

    _refuse_sweep(options.run, needs_network=True)
    path = options.output or options.run / ONNX_FILE
    rows = export_onnx(options.run, options.factory, output=path, check=options.check)
    print(*statement(certificate.verify(options.run, exports=False).certificate), sep="\n")
    print(f"Wrote {path}. In onnxruntime it gave the same predictions on {rows:,} rows.")


def report(options: Namespace) -> None:
    from pacbayes.report.report import write_report

    print(write_report(options.run))


def compare(options: Namespace) -> int:
    from pacbayes.certifier.recount import check_same_rows
    from pacbayes.data.split import certified_split
    from pacbayes.report.comparison import write_comparison
    from pacbayes.report.figures import comparison_chart, save_figure
    from pacbayes.report.report import write_report
    from pacbayes.report.terminal import print_comparison
    from pacbayes.runs.folder import CHART_FILE, COMPARE_FILE, REPORT_FILE
    from pacbayes.runs.reopen import run_task
    from pacbayes.runs.result import load
    from pacbayes.studies.compare import estimates
    from pacbayes.studies.compare.guarantees import guarantees
    from pacbayes.support.runtime import Runtime
    from pacbayes.wording.sentences import refutations, reservations

    _refuse_sweep(folder := options.run, needs_network=True)
    result = load(folder, options.factory)
    certificate = result.certificate
    if certificate.contradicted:  # The other bounds assume the same of the rows.
        print(*refutations(certificate), *reservations(certificate), sep="\n")
        return CONTRADICTED
    if certificate.prior.picking:
        raise PACBayesError("compare needs a prior that saw no bound row. Use method=pac_bayes.")
    task = run_task(folder, options.data, options.test_data, options.unlabelled_data)
    check_same_rows(certificate, split := certified_split(certificate, task))
    bound_rows = split.bound_rows
    prior, runtime = result.posterior.prior, Runtime(progress=True)

    rows = guarantees(result, bound_rows) + estimates.measurements(certificate, result.metrics)
    if options.cross_validation:
        rows += estimates.cross_validation(prior, bound_rows, runtime)
    if options.knn:
        rows += estimates.nearest_neighbours(prior, bound_rows, runtime)
    # Printed first, so that a folder that cannot be written still gives its answer.
    print_comparison(certificate, rows)
    write_comparison(folder, rows)
    save_figure(comparison_chart(rows, certificate.risk), folder / CHART_FILE)
    write_report(folder)
    print(f"Saved {COMPARE_FILE}, {CHART_FILE} and {REPORT_FILE} in {folder}")
    return 0


def study(options: Namespace) -> None:
    """A study's keyword arguments are its flags."""
    module = import_module(f"pacbayes.studies.{options.name}")
    parser = ArgumentParser(f"pacbayes study {options.name}", description=module.__doc__)
    parser.add_argument("--out", type=Path, default=Path("studies", options.name))
    for name, parameter in inspect.signature(module.run).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            flag, default = f"--{name.replace('_', '-')}", parameter.default
            parser.add_argument(
                flag, type=type(default), default=default, help=f"default {default}"
            )
    arguments = vars(parser.parse_args(options.flags))
    print(module.run(arguments.pop("out"), **arguments))


def _refuse_sweep(folder: Path, *, needs_network: bool = False) -> None:
    from pacbayes.certificate import Certificate
    from pacbayes.runs.folder import SWEEP_FILE

    if (folder / SWEEP_FILE).exists():
        from pacbayes.sweeps.folder import read_sweep

        best = read_sweep(folder).best().folder
        raise PACBayesError(f"{folder} is a sweep. Name one of its runs; the best is {best}.")
    if needs_network and Certificate.read(folder).deployed.file is None:
        raise PACBayesError(
            f"{folder} does not hold its model. In Python, pb.load(folder, model) predicts with it."
        )


def _how_written(options: Namespace) -> dict[str, Any]:
    day_first = options.day_first and options.day_first == "true"
    written = {key: getattr(options, key) for key in ("sheet", "encoding", "decimal")}
    return written | {"day_first": day_first}


def _answer(options: Namespace, status: int, fields: Mapping[str, Any], text: str) -> int:
    """Print the text, or under ``--json`` one object, and return the status."""
    print(json.dumps({"status": status, **fields}) if options.json else text)
    return status
