"""The commands that read a saved run, and ``study``. Each imports only what it needs."""

import inspect
from argparse import ArgumentParser, Namespace
from importlib import import_module
from pathlib import Path

from pacbayes.support.errors import PACBayesError

CONTRADICTED = 3
"""The exit status of ``verify`` for a record that is consistent, and that the test rows refute."""


def verify(options: Namespace) -> int:
    from pacbayes import certificate
    from pacbayes.wording.sentences import statement
    from pacbayes.wording.summary import every_claim

    _refuse_sweep(options.run)
    outcome = certificate.verify(options.run)
    if options.recount:
        from pacbayes.api import recount
        from pacbayes.runs.reopen import run_task
        from pacbayes.support.devices import find_device
        from pacbayes.support.runtime import Runtime

        task = run_task(options.run, options.data, options.test_data, options.unlabelled_data)
        runtime = Runtime(device=find_device(options.accelerator, "--accelerator"), progress=True)
        outcome = recount(
            options.run,
            options.factory,
            task.train,
            task.test,
            unlabelled=task.unlabelled,
            runtime=runtime,
        )
    elif options.data or options.test_data or options.unlabelled_data or options.factory:
        raise PACBayesError("The data and the factory are read only with --recount. Add it.")
    record = outcome.certificate
    print(("" if record.contradicted else "Verified. ") + "\n".join(statement(record)))
    if options.all:
        print(f"\n{every_claim(record)}\n")
    for title, items in (("Checked", outcome.checked), ("Not checked", outcome.not_checked)):
        print(f"{title}:", *(f"  - {item}" for item in items), sep="\n")
    return CONTRADICTED if record.contradicted else 0


def predict(options: Namespace) -> None:
    from pacbayes.cli import predict as command

    _refuse_sweep(options.run)
    command.predict(options)


def export(options: Namespace) -> None:
    from pacbayes.data.inputs import read_inputs
    from pacbayes.runs.export import write_onnx
    from pacbayes.runs.result import load
    from pacbayes.wording.sentences import statement

    _refuse_sweep(options.run)
    path, result = (
        options.output or options.run / "deployed.onnx",
        load(options.run, options.factory),
    )
    given = None if options.check is None else read_inputs(options.check, result.inputs)[0]
    rows = write_onnx(result.network(), result.posterior.prior.example, path, given)
    print(*statement(result.certificate), sep="\n")
    print(f"Wrote {path}. In onnxruntime it gave the same predictions on {rows:,} rows.")


def report(options: Namespace) -> None:
    from pacbayes.report.report import write_report

    print(write_report(options.run))


def compare(options: Namespace) -> None:
    from pacbayes.cli import compare as command

    _refuse_sweep(options.run)
    command.compare(options)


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


def _refuse_sweep(folder: Path) -> None:
    from pacbayes.runs.folder import SWEEP_FILE
    from pacbayes.sweeps.folder import read_sweep

    if (folder / SWEEP_FILE).exists():
        best = read_sweep(folder).best().folder
        raise PACBayesError(f"{folder} is a sweep. Name one of its runs; the best is {best}.")
