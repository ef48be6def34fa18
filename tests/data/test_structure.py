"""Repeats, subjects, time order and subgroups, as the readers find them."""

import uuid
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from torch import nn

import pacbayes as pb
from pacbayes.data.split import Split, as_task
from pacbayes.data.tables.files import read_frame
from pacbayes.data.tables.load import load_frame, table_task
from pacbayes.data.tables.structure import TextOptions
from pacbayes.data.tasks import load_task
from pacbayes.support.errors import PACBayesError
from tests.support import QUICK, quick_fit

ROWS = 400
SUBJECT = np.random.default_rng(1).permutation(np.arange(ROWS) % 50)
DAYS = pd.date_range("2024-01-01", periods=ROWS)


def plain(rows=ROWS, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(rows, 4)).round(6), columns=list("abcd"))
    return frame.assign(y=(frame["a"] > 0.5).astype(int))


def task_of(frame, **options):
    return load_frame(frame.drop(columns="y"), frame["y"], **options)


def from_file(path, **data):
    return load_task({"kind": "table", "path": str(path), "label": "y"} | data)


def copied():
    frame = plain()
    return pd.concat([frame, *[frame[frame["y"] == 1]] * 3])


IDENTIFIERS = {
    "row": lambda rows: np.arange(rows),
    "Unnamed: 0": lambda rows: np.arange(rows) % 500,
    "record_id": lambda rows: np.arange(rows) * 1009,
    "token": lambda rows: [str(uuid.UUID(int=7919**7 * row)) for row in range(rows)],
}


@pytest.mark.parametrize("name", IDENTIFIERS)
def test_copies_are_found_whatever_identifies_their_rows(name):
    frame = copied()
    task = task_of(frame.assign(**{name: IDENTIFIERS[name](len(frame))}))
    assert np.array_equal(task.train.first_copies(), ~frame.duplicated())


def test_keys_tell_rows_apart_as_pandas_does():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({f"x{n}": random.integers(n, size=3000) / 2 for n in (2, 5, 400)})
    frame = frame.assign(town=random.choice(["a", "b", None], 3000))
    extra = {"y": random.integers(2, size=3000), "noise": random.normal(size=3000)}
    task = task_of(frame.assign(**extra), drop=["noise"])
    assert np.array_equal(task.train.first_copies(), ~frame.duplicated())


def test_a_copy_may_be_spelt_otherwise(tmp_path):
    rows = [f"{row}.5,Bern,{row % 2}\n" for row in range(20)]
    (path := tmp_path / "a.csv").write_text(f"x,town,y\n{''.join(rows)}3.50, BERN,1\n3.5,Sion,1\n")
    assert from_file(path).train.first_copies().tolist() == [True] * 20 + [False, True]
    assert from_file(path, test_path=str(path)).test.first_copies().sum() == 21


def test_texts_repeat_whatever_the_other_columns_hold():
    frame = plain(20).assign(text=[f"message {row % 15} of the day" for row in range(20)])
    task = table_task(read_frame(frame), "y", TextOptions(text="text"), regression=False)
    assert task.train.first_copies().tolist() == [True] * 15 + [False] * 5


def test_repeats_are_announced_unless_they_are_declared(caplog):
    rows = copied().drop(columns="y").to_numpy(), copied()["y"].to_numpy()
    Split(rows, duplicates="natural"), Split(task_of(plain()))
    assert not caplog.text
    assert Split(rows).record.distinct < len(rows[0]) // 2
    assert "data.duplicates=natural undoes this" in caplog.text


def test_a_copy_in_a_later_row_is_a_copy_when_the_order_is_the_time():
    rows = copied().drop(columns="y").to_numpy(), copied()["y"].to_numpy()
    assert Split(rows, time=True, fraction=0.3).record.distinct == ROWS - int(0.3 * len(rows[0]))


def test_the_seed_follows_values_and_not_their_spelling(tmp_path):
    frame = plain().assign(
        on=SUBJECT > 9, seen=DAYS[SUBJECT], town=np.where(SUBJECT % 2, "A", None)
    )
    seed, path = Split(task_of(frame)).seed, tmp_path / "rows"
    for write in (
        lambda: frame.to_csv(path, index=False),
        lambda: frame.iloc[:, ::-1].to_csv(path, index=False, sep="\t", na_rep="NA"),
        lambda: frame.to_csv(path, index=False, sep=";", decimal=",", date_format="%d.%m.%Y"),
        lambda: frame.astype({"a": "float32"}).to_parquet(path),
        lambda: frame.to_excel(path, index=False, engine="openpyxl"),
    ):
        write()
        assert Split(from_file(path, drop=["b"])).seed == seed
    frame.loc[7, "b"] = 0
    assert Split(task_of(frame, drop=["b"])).seed != seed


def test_synthetic_rows_recur_naturally():
    assert load_task({"kind": "boltzmann", "rows": 20, "test_rows": 0}).duplicates == "natural"


def smote(frame, count):
    random, rare = np.random.default_rng(0), frame[frame["y"] == 1].to_numpy()
    nearest = np.linalg.norm(rare[:, None] - rare, axis=2).argsort()[:, 1:6]
    starts = random.integers(len(rare), size=count)
    ends = nearest[starts, random.integers(5, size=count)]
    made = rare[starts] + random.random((count, 1)) * (rare[ends] - rare[starts])
    return pd.concat([frame, pd.DataFrame(made, columns=frame.columns).astype({"y": int})])


def test_interpolated_rows_are_refused_in_tables_and_arrays():
    frame = smote(plain(), 160).round(6)
    rows = frame.drop(columns="y").to_numpy(), frame["y"].to_numpy()
    for dataset in (task_of(frame), rows):
        with pytest.raises(PACBayesError, match=r"class '?1'? lie exactly between .*class_error"):
            Split(dataset)
    Split(rows, duplicates="natural")


def test_columns_that_are_proportional_are_not_taken_for_interpolation():
    frame = plain()
    Split(task_of(frame.assign(b=frame["a"] * 0.2, c=frame["a"] * 1.2, d=1)))


SUBJECTS = {
    "patient_nbr": 8000 + 13 * SUBJECT,
    "MRN": SUBJECT,
    "household": SUBJECT,
    "Customer Name": [f"Ann {chr(65 + n % 26) * (1 + n // 26)}" for n in SUBJECT],
    "contact": [f"member{n}@clinic.example" for n in SUBJECT],
    "token": [str(uuid.UUID(int=7919**7 * int(n))) for n in SUBJECT],
    "ref": [f"P{n:04}" for n in SUBJECT],
}
NO_SUBJECTS = {
    "households": SUBJECT,
    "household": np.maximum(SUBJECT - 35, 1),
    "weight": 8000 + 13 * SUBJECT,
    "account": SUBJECT + 0.25,
    "device": np.array(["phone", "tablet", "desktop"])[SUBJECT % 3],
    "product": [f"P{n:04}" for n in SUBJECT],
    "town": [f"town {n}" for n in SUBJECT],
    "patient_id": np.arange(ROWS),
    "email": [f"m{n}@clinic.example" if n % 2 else "unknown" for n in range(ROWS)],
}


@pytest.mark.parametrize("name", SUBJECTS)
def test_a_column_that_names_subjects_is_the_group(name, caplog):
    frame = plain().assign(**{name: SUBJECTS[name]})
    split = Split(task_of(frame, drop=[name]))
    assert (split.description["group"], split.record.groups, split.n) == (name, 40, 20)
    assert f"{name!r} names subjects" in caplog.text
    assert "data.group=false" in caplog.text
    ungrouped = Split(task_of(frame, group=False))
    assert ungrouped.record.groups is None
    assert [entry["column"] for entry in ungrouped.description["inputs"]] == list("abcd")


@pytest.mark.parametrize("name", NO_SUBJECTS)
def test_counts_weights_and_categories_are_no_subjects(name):
    assert task_of(plain().assign(**{name: NO_SUBJECTS[name]})).train.groups is None


@pytest.mark.parametrize("name", ["country", "category_id", "model number"])
def test_blocks_of_rows_are_subjects_if_each_has_a_trait(name):
    block = np.arange(ROWS) // 8
    frame = plain().assign(**{name: block}, code=block + 100, region=block // 2)
    assert task_of(frame).train.groups is None
    ages = np.random.default_rng(0).integers(50, 75, 50)
    assert task_of(frame.assign(age=ages[block])).description["group"] == name


def test_two_kinds_of_subject_are_asked_about():
    frame = plain().assign(patient_id=SUBJECT, contact=SUBJECTS["contact"])
    assert Split(task_of(frame)).description["shape"] == [4]
    with pytest.raises(PACBayesError, match=r"'doctor_id' .* Set data\.group"):
        task_of(frame.assign(doctor_id=SUBJECT // 5))
    assert Split(task_of(frame.assign(doctor_id=SUBJECT // 5), group="doctor_id")).n == 4


def test_a_row_that_names_no_subject_is_one_of_its_own(tmp_path):
    for name, first in (("train", 0), ("test", 100)):
        ids = np.where(SUBJECT < 45, SUBJECT + first, None)
        plain(seed=first).assign(user_id=ids).to_csv(tmp_path / name, index=False)
    task = from_file(tmp_path / "train", test_path=str(tmp_path / "test"))
    assert len({*task.train.groups, *task.test.groups}) == 2 * (45 + 40)


REAL = {
    "VerbAgg.csv": ("r2", "id", None),
    "parkinsons_updrs.tsv": ("sex", "subject#", None),
    "bike-2011.csv": ("workingday", None, "date"),
    "bank.csv": ("y", None, None),
    "adult-test.csv": (-1, None, None),
    "california-housing.csv": ("ocean_proximity", None, None),
    "mammography.csv": (-1, None, None),
}


@pytest.mark.parametrize("name", REAL)
def test_subjects_and_times_in_real_tables(real_data, name):
    label, *expected = REAL[name]
    description = Split(from_file(real_data("tables") / name, label=label)).description
    assert [description.get("group"), description.get("time")] == expected


@pytest.mark.parametrize("step", [1, -1])
def test_a_sorted_file_is_split_in_time(step, caplog):
    frame = plain().assign(day=DAYS.strftime("%d/%m/%Y"))[::step]
    split = Split(task_of(frame))
    assert split.record.period == (str(DAYS[160].date()), str(DAYS[319].date()))
    assert set(split.test.inputs[:, 0].tolist()) == set(np.float32(plain()["a"][320:]).tolist())
    assert "day" not in [entry["column"] for entry in split.description["inputs"]]
    assert "data.time=false" in caplog.text
    assert not Split(task_of(frame, time=False)).record.in_time


def test_a_few_late_or_blank_dates_do_not_hide_the_order():
    days = pd.Series(DAYS)
    days[[0, 90]], days[200] = pd.NaT, DAYS[5]
    assert Split(task_of(plain().assign(day=days))).record.in_time


@pytest.mark.parametrize("days", [DAYS[[0] * ROWS], DAYS[np.arange(ROWS) // 200], DAYS[SUBJECT]])
def test_an_export_date_or_an_unsorted_one_is_no_time(days):
    assert task_of(plain().assign(day=days)).train.times is None


def test_a_time_can_be_declared(tmp_path):
    frame = plain().assign(day=DAYS[SUBJECT], step=SUBJECT)
    period = (str(DAYS[20].date()), str(DAYS[39].date()))
    assert Split(task_of(frame, time="day")).record.period == period
    assert Split(task_of(plain(), time=frame["day"])).record.period == period
    assert Split(task_of(frame, time="step")).record.period == ("20", "39")
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert Split(from_file(tmp_path / "a.csv", time=True)).record.period == ("row 162", "row 321")
    rows = frame[["a"]].to_numpy(), frame["y"].to_numpy()
    assert Split(rows, time=frame["day"]).record.period == ("2024-01-26", "2024-02-19")
    np.savez(tmp_path / "a.npz", x=rows[0], y=rows[1])
    arrays = load_task({"kind": "arrays", "path": str(tmp_path / "a.npz"), "time": True})
    assert Split(arrays).record.period == ("row 160", "row 319")
    with pytest.raises(PACBayesError, match=r"'soon' in row 3, .* not a date or a number"):
        task_of(frame.assign(step=frame["step"].mask(frame.index == 3, "soon")), time="step")
    with pytest.raises(PACBayesError, match="name the same column"):
        task_of(frame, time="step", group="step")


def test_an_order_that_no_column_explains_is_seen():
    traits = np.random.default_rng(2).normal(size=50)
    patient = np.arange(2000) // 40
    frame = plain(2000).assign(b=traits[patient], patient=patient)
    assert Split(task_of(frame.drop(columns="patient"))).ordered
    drifting = plain(2000).assign(b=plain(2000)["b"] + np.linspace(0, 2, 2000))
    assert Split(task_of(drifting)).ordered
    for explained in (frame, plain().sort_values("y"), copied().sort_index()):
        assert not Split(task_of(explained)).ordered


def test_rows_in_random_order_seem_so():
    samples = (plain(200, seed) for seed in range(50))
    assert not any(Split((f[["a", "b"]].to_numpy(), f["y"].to_numpy())).ordered for f in samples)


def test_subgroups_are_named_as_in_training_and_stay_inputs(tmp_path):
    frame = plain().assign(sex=["F", "M", "F ", "f", None] * 80, band=SUBJECT % 2 * 1.0)
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    plain(20, 1).assign(sex="m", band=1).to_csv(tmp_path / "b.csv", index=False)
    task = from_file(path, subgroups=["sex", "band"], test_path=str(tmp_path / "b.csv"))
    assert task.train.subgroups["sex"][:5].tolist() == ["F", "M", "F", "F", "(missing)"]
    assert {name: {*v} for name, v in task.test.subgroups.items()} == {"sex": {"M"}, "band": {"1"}}
    assert {"sex", "band"} <= {entry["column"] for entry in Split(task).description["inputs"]}
    rows = frame[["a", "band"]], frame["y"]
    for given in (["band"], {"band": frame["band"]}):
        names = as_task(rows, subgroups=given).train.subgroups["band"]
        assert np.array_equal(names, task.train.subgroups["band"])
    with pytest.raises(PACBayesError, match="400 values, and the limit is 50"):
        task_of(frame, subgroups=["a"])
    with pytest.raises(PACBayesError, match="'patient', which holds subjects"):
        task_of(frame.assign(patient=SUBJECT), subgroups=["patient"], group=False)


def test_samples_of_the_rows_are_nested_and_share_their_test_rows(tmp_path):
    def used(split):
        return {*split.prior_rows.inputs[:, 0].tolist(), *split.bound_rows.inputs[:, 0].tolist()}

    plain().assign(who=SUBJECT, day=DAYS).to_csv(path := tmp_path / "a.csv", index=False)
    for data, size in (({"time": False}, 1), ({}, 1), ({"time": False, "group": "who"}, 8)):
        small, large = (Split(from_file(path, rows=rows, **data)) for rows in (10, 30))
        assert (len(used(small)), len(used(large))) == (10 * size, 30 * size)
        assert used(small) < used(large)
        assert small.test.inputs[:, 0].tolist() == large.test.inputs[:, 0].tolist()
        assert (small.record.period is None) == bool(data)
    assert Split(load_task({"kind": "digits", "rows": 100})).n == 50
    with pytest.raises(PACBayesError, match="from 1 to the 320 training rows"):
        Split(from_file(path, rows=321))


def test_a_sample_of_the_rows_does_not_favour_copies():
    x = np.r_[np.arange(2000), np.arange(200).repeat(7)]
    task, shares = as_task((x[:, None] / 2, (x < 200).astype(int))), []
    for seed in range(20):
        split = Split(replace(task, rows=800, seed=seed))
        shares.append(split.scored.labels[split.scored.readings[1]].mean())
    assert np.mean(shares) == pytest.approx(0.1, abs=0.015)


def test_a_frame_of_numbers_is_grouped_and_recounted(cli):
    frame = copied()[:ROWS].assign(patient_id=SUBJECT % 30)
    x, y = frame[["a", "patient_id"]], frame["y"]
    assert Split((x, y), groups=False).record.groups is None
    result = quick_fit(network, (x, y))
    assert (result.certificate.unit, result.certificate.n) == ("group", 15)
    result.save("run")
    pb.recount("run", network, (x, y))
    np.savez("rows.npz", x=x, y=y)
    done = cli(
        "verify", "run", "--recount", "--data", "rows.npz", "--factory", f"{__name__}.network"
    )
    assert done.returncode == 0, done.stderr


def network():
    return nn.Linear(2, 2)


def test_an_estimators_decisions_are_followed_by_a_recount(cli):
    frame = copied().assign(noise=lambda f: np.arange(len(f)) % 7 / 2, step=lambda f: f.index // 4)
    quick = {"prior": pb.PriorSettings(epochs=1), "posterior": pb.PosteriorSettings(epochs=0)}
    model = pb.PACBayesClassifier(time="step", data={"drop": ["noise"], "rows": 500}, **quick)
    split = model.fit(frame.drop(columns="y"), frame["y"]).certificate_.split
    assert (split.rows, split.in_time, split.distinct < 250) == (500, True, True)
    model.save("run")
    frame.to_csv("rows.csv", index=False)
    done = cli("verify", "run", "--recount", "--data", "rows.csv")
    assert done.returncode == 0, done.stderr


def test_the_command_splits_in_time_and_predicts_without_it(cli, tmp_path):
    plain().assign(day=DAYS).to_csv(tmp_path / "log.csv", index=False)
    data = ("data=table", f"data.path={tmp_path / 'log.csv'}", "data.label=y")
    done = cli("train", *data, *QUICK, "hydra.run.dir=run")
    assert "data.time=false undoes this" in done.stderr
    assert "2024-06-09 to 2024-11-15" in pb.verify("run").certificate.scope
    assert cli("verify", "run", "--recount").returncode == 0
    plain(3).to_csv("new.csv", index=False)
    assert len(cli("predict", "run", "new.csv").stdout.splitlines()) == 4
