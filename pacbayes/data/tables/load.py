"""A spreadsheet or a DataFrame with a label, as a task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pacbayes.certificate.split import Encoder, Sample, Task
from pacbayes.data.labels import encode_groups, first_rows
from pacbayes.data.tables.cells import as_written, clean, name_key
from pacbayes.data.tables.encoder import encode, read_like, stored_dialect, texts_of
from pacbayes.data.tables.files import read_frame, read_table
from pacbayes.data.tables.fitting import KINDS, fit_inputs
from pacbayes.data.tables.header import without_extra_rows
from pacbayes.data.tables.quantities import NotationCheck
from pacbayes.data.tables.subjects import repeated_subjects
from pacbayes.data.tables.table import VERSION, Table
from pacbayes.data.tables.targets import (
    class_labels,
    label_notation,
    labelled_rows,
    number_labels,
    table_classes,
)
from pacbayes.data.text import tokenize
from pacbayes.support.errors import PACBayesError, listing

_DECIMAL_MARKS = {None: None, "point": ".", "comma": ",", ".": ".", ",": ","}


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """The keys of ``data=table`` that speak of the table, whether a file or a frame holds it."""

    classes: Sequence[str | bool] | None = None
    group: str | int | None = None
    drop: Sequence[str | int] = ()
    kinds: Mapping[Any, str] | None = None
    decimal: str | None = None
    day_first: bool | None = None
    first_year: int | None = None
    test_fraction: float = 0.2

    def __post_init__(self) -> None:
        if self.decimal not in _DECIMAL_MARKS:
            raise PACBayesError(f"data.decimal must be point or comma, not {self.decimal!r}.")
        if self.first_year is not None and not 1000 <= self.first_year <= 9900:
            raise PACBayesError(f"data.first_year must be a year like 1930, not {self.first_year}.")
        for column, kind in (self.kinds or {}).items():
            if kind not in KINDS:
                raise PACBayesError(
                    f"data.kinds gives {column!r} the kind {kind!r}. Choose from {listing(KINDS)}."
                )


@dataclass(frozen=True, kw_only=True)
class TextOptions(TableOptions):
    """Those of ``data=text``, whose one input is the column ``text``."""

    text: str | int
    max_length: int | None = None


def load_table(
    *,
    path: str | Path,
    label: str | int,
    header: bool | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    test_path: str | Path | None = None,
    test_sheet: str | None = None,
    test_encoding: str | None = None,
    reader_version: int = VERSION,
    regression: bool = False,
    stored: Mapping[str, Any] | None = None,
    model: Mapping[str, Any] | None = None,
    **options: Any,
) -> Task:
    """Read a CSV, TSV, xlsx or Parquet file. ``options`` are the fields of the classes above.

    With ``stored``, a saved run's description, its encoder is used and none is fitted.
    """
    if test_path is not None:
        options["test_fraction"] = 0
    settings = (TextOptions if "text" in options else TableOptions)(**options)
    expected = [label] if isinstance(label, str) else []
    how: dict[str, Any] = {"sheet": sheet, "encoding": encoding, "header": header}
    version = stored_dialect(stored)["version"] if stored else reader_version
    table = read_table(path, **how, prefix="data.", expected=expected, version=version)
    task = _task(table, label, settings, regression, stored, model)
    dialect = task.description["dialect"] | {"sheet": sheet, "encoding": encoding}
    if stored is None:
        task.description.update(file=table.source, dialect=dialect)
    if test_path is None:
        return task
    test = read_like(
        test_path, task.description, sheet=test_sheet, encoding=test_encoding, prefix="data.test_"
    )
    same_file = Path(test_path).expanduser().samefile(Path(path).expanduser())
    if same_file and test.sheet and test.sheet == table.sheet and stored is None:
        raise PACBayesError(
            f"Sheet {test.sheet!r} of {test.source} would give both the training and the test "
            "rows. Set data.test_sheet to another."
        )
    return _with_test_rows(task, test)


def load_frame(
    frame: Any,
    labels: Any,
    *,
    groups: Any = None,
    regression: bool = False,
    **options: Any,
) -> Task:
    """What :func:`load_table` makes of the CSV of ``frame`` with ``labels`` beside it.

    ``frame`` is a DataFrame, or anything that makes one. ``labels`` and ``groups`` are matched to
    its rows by position. To group by one of its columns, give the option ``group``.
    """
    beside = {"label": labels} | ({} if groups is None else {"group": groups})
    table = without_extra_rows(read_frame(frame, beside))
    if groups is not None:
        options["group"] = table.names[-1]
    label, settings = table.names[-len(beside)], TableOptions(**options)
    return _task(table, label, settings, regression, None)


def _task(
    whole: Table,
    label: str | int,
    options: TableOptions,
    regression: bool,
    stored: Mapping[str, Any] | None,
    model: Mapping[str, Any] | None = None,
) -> Task:
    if len(whole.names) < 2:
        raise PACBayesError(
            f"There is one column in {whole.source}, {whole.names[0][:60]!r}, but a table needs a "
            "label and an input. Separate the cells with commas, semicolons, tabs or |."
        )
    target = whole.find(label, option="data.label")
    group = None if options.group is None else whole.find(options.group, option="data.group")
    if group == target:
        raise PACBayesError("data.group and data.label name the same column. Change one of them.")
    declared = tuple(dict.fromkeys(as_written(str(name)) for name in options.classes or ()))
    if regression and declared:
        raise PACBayesError("This risk is for labels that are numbers. Leave out data.classes.")
    table, caveats = labelled_rows(whole, target, declared, regression=regression)
    decimal = _DECIMAL_MARKS[options.decimal]
    description: dict[str, Any] = {"columns": list(table.names), "label": table.names[target]}
    classes = () if regression else table_classes(table, target, declared)
    if regression:
        description["label_notation"] = notation = label_notation(table, target, decimal)
        labels = number_labels(table, target, notation)
    else:
        labels = class_labels(table, target, classes)
    if group is None:
        groups = None
        caveats += repeated_subjects(table, (at for at in range(len(table.names)) if at != target))
    else:
        groups = encode_groups(table.columns[group], place=partial(table.place, column=group))
        description["group"] = table.names[group]

    dialect = {"header": table.has_header, "delimiter": table.delimiter, "version": table.version}
    description["dialect"] = dialect | {"sheet": None, "encoding": None}
    task = Task(
        train=Sample(table, labels, groups),
        classes=classes,
        written=first_rows(table.columns[target]) if classes else {},
        description=dict(stored or description),
        test_fraction=options.test_fraction,
        caveats=tuple(caveats),
    )
    if isinstance(options, TextOptions):
        at = table.find(options.text, option="data.text")
        if at in (target, group):
            raise PACBayesError("data.text names the label's or the group's column. Change it.")
        new = stored is None
        if stored is None:
            from pacbayes.models.hugging_face import describe_tokenizer

            description |= {"kind": "text", "inputs": [{"column": table.names[at], "kind": "text"}]}
            stored = description | describe_tokenizer(model or {}, options.max_length)
        tokens, truncated = tokenize(texts_of(table, stored), stored, training=new)
        train = replace(task.train, inputs=tokens)
        return replace(task, train=train, description={**stored, "truncated": truncated})

    def fit(prior: Table) -> dict[str, Any]:
        if stored is not None:
            return {}
        if not len(prior):
            raise PACBayesError(
                "A table's scaling and vocabularies are learnt from prior rows, and there are "
                "none. Set prior.fraction above 0."
            )
        declared: dict[str, Any] = {"decimal": decimal, "day_first": options.day_first}
        features = _features(table, options, besides={target, group})
        declared["first_year"] = options.first_year
        inputs, left_out = fit_inputs(prior, features, declared, file_rows=len(whole), group=group)
        row = {"kind": "table", "shape": [len(inputs)], "dtype": "float32"}
        return row | {"inputs": inputs, "left_out": left_out}

    encoder = Encoder(fit, lambda rows, fitted: encode(rows, fitted, fitted_here=rows is table))
    return replace(task, encoder=encoder)


def _features(
    table: Table, options: TableOptions, *, besides: set[int | None]
) -> dict[int, str | None]:
    """The candidate columns, each with its kind if one is declared."""
    kinds = {table.find(name, option="data.kinds"): k for name, k in (options.kinds or {}).items()}
    drop = [options.drop] if isinstance(options.drop, str | int) else options.drop
    dropped = besides | {table.find(column, option="data.drop") for column in drop}
    columns = [at for at in range(len(table.names)) if at not in dropped]
    if table.has_header:
        # Moving a column in the spreadsheet should not change the certificate.
        columns.sort(key=lambda at: (name_key(table.names[at]), clean(table.names[at])))
    return {at: kinds.get(at) for at in columns}


def _with_test_rows(task: Task, table: Table) -> Task:
    description, regression = task.description, not task.classes
    positions = table.positions(description["columns"])
    for role in ("label", "group"):
        if role in description and description[role] not in positions:
            raise PACBayesError(
                f"{table.source} lacks the {role} column {description[role]!r}. Add it, or give "
                "the file as data.unlabelled_path and not as data.test_path."
            )
    target, groups = positions[description["label"]], None
    table, caveats = labelled_rows(
        table, target, task.classes, regression=regression, role="test rows"
    )
    if regression:
        check = NotationCheck(table, description["dialect"]["delimiter"])
        labels = number_labels(table, target, description["label_notation"], check)
    else:
        labels = class_labels(table, target, task.classes)
    if "group" in description:
        at = positions[description["group"]]
        place = partial(table.place, column=at)
        groups = encode_groups(table.columns[at], place=place, training=task.train.groups)
    test = Sample(table if task.encoder else encode(table, description), labels, groups)
    return replace(task, test=test, caveats=(*task.caveats, *caveats))
