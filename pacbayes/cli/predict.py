"""The ``predict`` command."""

import sys
from argparse import Namespace

from pacbayes.certifier.losses import predictions
from pacbayes.data.inputs import read_inputs
from pacbayes.runs.result import load
from pacbayes.support.devices import find_device
from pacbayes.support.errors import PACBayesError
from pacbayes.support.files import csv_text, write_file
from pacbayes.wording.advice import class_name
from pacbayes.wording.sentences import statement

OTHER_FORMATS = (".xlsx", ".xls", ".parquet", ".json", ".tsv", ".npy", ".npz")


def predict(options: Namespace) -> None:
    if options.output and options.output.exists():
        raise PACBayesError(f"{options.output} exists. Choose another name, or delete it first.")
    if options.output and options.output.suffix.lower() in OTHER_FORMATS:
        raise PACBayesError(f"The output is CSV, so name it {options.output.with_suffix('.csv')}.")
    if options.probabilities and options.predictor != "deployed":
        raise PACBayesError("--probabilities are calibrated for the deployed network alone.")
    device = find_device(options.accelerator, "--accelerator")
    result = load(options.run, options.factory)
    inputs, names = read_inputs(
        options.input, result.inputs, sheet=options.sheet, encoding=options.encoding
    )
    outputs = result.outputs(inputs, options.predictor, device=device)
    certificate, guesses = result.certificate, predictions(outputs).numpy()
    if certificate.risk.regression:
        answers = list(map(str, guesses))
    else:
        answers = [class_name(certificate, result.inputs, label) for label in guesses.tolist()]
    columns = {"row": names, "prediction": answers}
    if options.predictor == "ensemble" and not certificate.risk.regression:
        columns["agreement"] = [f"{share:.3f}" for share in outputs.amax(dim=1).tolist()]
    if options.probabilities:
        for label, shares in enumerate(result.probabilities(outputs).T.tolist()):
            name = class_name(certificate, result.inputs, label)
            columns[f"estimated_probability_{name}"] = [f"{share:.6g}" for share in shares]
    text = csv_text(list(columns), zip(*columns.values(), strict=True))
    if options.output:
        write_file(options.output, text)
    else:
        sys.stdout.buffer.write(text.encode())  # UTF-8 like a file, so no name is altered.
        sys.stdout.flush()
    print(*statement(certificate, options.predictor), sep="\n", file=sys.stderr)
    if options.probabilities:
        print("The probabilities are estimates. No certificate covers them.", file=sys.stderr)
