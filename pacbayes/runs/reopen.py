"""Getting a saved run's network and data back, wherever its folder has been moved."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pacbayes.certificate import Certificate
from pacbayes.certificate.split import Task
from pacbayes.certifier.networks import Factory
from pacbayes.certifier.split import SealedSplit
from pacbayes.data.arrays import read_rows
from pacbayes.data.inputs import read_inputs
from pacbayes.data.split import with_stored_columns
from pacbayes.data.tasks import load_task
from pacbayes.models.factories import completed_model, network_factory
from pacbayes.risks import Risk
from pacbayes.runs.config import Config
from pacbayes.runs.folder import read_config
from pacbayes.support.errors import PACBayesError, import_named
from pacbayes.support.files import read_json


def described_model(
    model: Mapping[str, Any], split: SealedSplit, risk: Risk, *, learnt: bool
) -> dict[str, Any]:
    """``model``, completed. What ``run_factory`` needs of it joins the split's description."""
    model = completed_model(model, split.description, learnt=learnt)
    stored = {key: value for key, value in model.items() if key != "weights"}
    if callable(make := stored.get("factory")):
        stored["factory"] = f"{make.__module__}.{getattr(make, '__qualname__', 'NAME')}"
    split.description["model"] = stored
    targets = split.bound_rows.labels.shape[1:]
    if outputs := split.settled(risk).output_count or (len(targets) == 1 and targets[0]):
        split.description["outputs"] = outputs
    return model


def run_factory(folder: Path, factory: str | Factory | None) -> Factory:
    """The factory of the run's network. Only ``factory``, which the caller names, is imported."""
    inputs: dict[str, Any] = read_json(folder / "inputs.json")
    model = inputs.get("model")
    custom = model is not None and model["kind"] == "custom"
    # A table's network comes with a first layer of ours.
    if callable(factory) and not (custom and (inputs["kind"] == "table" or _needs_sizes(factory))):
        return factory
    if model is not None and not custom:
        return network_factory(model, inputs, restoring=True)
    if factory is None:
        named = model["factory"] if model else "module.Name"
        raise PACBayesError(
            "This run's network is its author's own code, which is imported only when you name "
            f'it. If you trust it, add --factory {named}, or call pb.load(folder, "{named}").'
        )
    if model is None:
        return import_named(str(factory), "factory")
    return network_factory({**model, "factory": factory}, inputs, restoring=True)


def _needs_sizes(factory: Factory) -> bool:
    try:
        inspect.signature(factory).bind()
    except TypeError:
        return True
    return False


def run_task(folder: Path, train: Path | None, test: Path | None, unlabelled: Path | None) -> Task:
    """The run's data, read again. The paths are for files that have moved."""
    config = read_config(folder)
    if config is None or "data" not in config:
        return _task_saved_from_python(folder, train, test, unlabelled)
    data = config["data"]
    places = {
        "root" if "root" in data else "path": train,
        "test_path": test,
        "unlabelled_path": unlabelled,
    }
    for key, place in places.items():
        if place is not None and key not in data:
            raise PACBayesError(f"data={data['kind']} has no {key} that could have moved.")
        if place is not None:
            data[key] = str(place)
        if key != "root" and data.get(key) and not Path(data[key]).exists():
            flag = {"test_path": "--test-data", "unlabelled_path": "--unlabelled-data"}
            raise PACBayesError(
                f"{data[key]} is not there. Give its place with {flag.get(key, '--data')}."
            )
    return Config(**config).task(stored=read_json(folder / "inputs.json"))


def _task_saved_from_python(
    folder: Path, train: Path | None, test: Path | None, unlabelled: Path | None
) -> Task:
    if train is None:
        raise PACBayesError(
            "This run was saved from Python, so it does not know where its data is. Give its rows "
            "as --data train.npz (and --test-data) or, for a table, as a CSV. Or call pb.recount."
        )
    description = read_json(folder / "inputs.json")
    record = Certificate.read(folder)
    if description["kind"] == "table":
        data = {"kind": "table", "path": train, "label": description["label"]}
        data["test_fraction"] = description.get("test_fraction", 0)
        data["rows"] = description.get("sampled_rows")
        return load_task(
            data | {"classes": description["classes"] or None},
            regression=record.risk.label_is_number,
            stored=description,
        )
    task = Task(
        train=read_rows(train).sample(),
        test=None if test is None else read_rows(test).sample(),
        unlabelled=None
        if unlabelled is None
        else lambda _: read_inputs(unlabelled, description)[0],
    )
    return with_stored_columns(task, description) if "frame_columns" in description else task
