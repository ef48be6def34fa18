"""The split seed, caveats, subjects and labels that are numbers."""

import numpy as np
import pandas as pd
import pytest

import pacbayes as pb
from pacbayes.certificate.split import seed_from_labels
from pacbayes.data.tasks import load_task
from pacbayes.runs.split_task import split_task
from pacbayes.support.errors import PACBayesError
from tests.support import QUICK


def visits(patients=30, seed=0):
    random = np.random.default_rng(seed)
    patient = np.arange(patients).repeat(8)
    return pd.DataFrame(
        {
            "case": [f"p{number}" for number in patient],
            "age": random.integers(50, 75, patients)[patient],
            "row": np.arange(len(patient)) + 0.5,
            "y": random.choice(["a", "b"], len(patient)),
        }
    )


def text(frame, **options):
    return frame.to_csv(index=False, **options)


def kinds(task):
    return [caveat.kind for caveat in task.caveats]


def test_the_default_seed_comes_from_all_the_labelled_rows(train):
    frame = visits()
    frame.loc[3, "y"] = None
    task = train(text(frame), split_seed=None, test_fraction=0.2)
    assert task.split_seed == seed_from_labels(frame["y"].dropna() == "b")
    same = train(text(frame), split_seed=task.split_seed, test_fraction=0.2)
    assert (task.test.digest(), task.description) == (same.test.digest(), same.description)
    assert train(text(frame), split_seed=5).split_seed == 5


@pytest.mark.parametrize(("given", "taken"), [(None, 0), (3, 3)])
def test_a_synthetic_set_takes_seed_0(given, taken):
    data = {"kind": "boltzmann", "rows": 20, "test_rows": 0}
    assert load_task(data, split_seed=given, prior_fraction=float).split_seed == taken


@pytest.mark.parametrize("group", [None, "case"])
@pytest.mark.parametrize("prior", [pb.PriorSettings(fraction=0.3), pb.PriorSettings(kind="random")])
def test_the_rows_that_are_certified_do_not_shape_the_encoder(save, group, prior):
    def divided(frame):
        data = {"kind": "table", "path": str(save(text(frame))), "label": "y", "group": group}
        task = load_task(
            data,
            split_seed=None,
            prior_fraction=lambda count: prior.split_fraction(count, needs_statistics=True),
        )
        return task, split_task(task, prior=prior, seed=None).split

    frame = visits()
    task, split = divided(frame)
    seen = frame["row"].isin(split.prior_rows.inputs[:, -1].tolist())
    assert seen.sum() == len(split.prior_rows)
    frame.loc[~seen, ["age", "row"]] = [[-999, 1e6]]
    scrambled, other = divided(frame)
    assert (scrambled.description, other.prior_digest) == (task.description, split.prior_digest)
    assert other.bound_digest != split.bound_digest


def test_a_task_is_not_split_in_another_way(train):
    task = train(text(visits()))
    with pytest.raises(PACBayesError, match="its own groups and split seed"):
        split_task(task, prior=pb.PriorSettings(), seed=1)
    with pytest.raises(PACBayesError, match="may have seen bound rows"):
        split_task(task, prior=pb.PriorSettings(fraction=0.2), seed=None)


def test_caveats_and_the_seed_reach_the_certificate(cli, save):
    frame = visits()
    frame.loc[3, "y"] = None
    data = ("data=table", f"data.path={save(text(frame), 'visits.csv')}", "data.label=y")
    assert cli("train", *data, *QUICK, "hydra.run.dir=run").returncode == 0
    certificate = pb.verify("run").certificate
    assert {"dropped_rows", "repeated_subjects"} <= set(kinds(certificate))
    assert certificate.split.seed == seed_from_labels(frame["y"].dropna() == "b")
    assert cli("verify", "run", "--recount").returncode == 0


def test_unlabelled_rows_are_a_caveat_with_their_count(train):
    content = "x,y\n" + "".join(f"{row % 7},{['EU', 'NA', 'APAC'][row % 3]}\n" for row in range(90))
    (caveat,) = train(content).caveats
    assert caveat.kind == "dropped_rows"
    assert caveat.text.startswith("30 of 90 rows have no label")
    assert "'NA' means missing" in caveat.text
    assert not train(content, classes=["EU", "NA", "APAC"]).caveats


def test_subjects_are_noticed_by_their_name_or_by_their_blocks(train):
    named = visits().rename(columns={"case": "subject#"}).sample(frac=1, random_state=0)
    (caveat,) = train(text(named), drop=["subject#"]).caveats
    assert caveat.kind == "repeated_subjects"
    assert "'subject#' seems to name 30 subjects in 240 rows" in caveat.text
    assert "data.group" in caveat.text
    assert kinds(train(text(visits(), header=False), label=-1)) == ["repeated_subjects"]
    assert not train(text(named), group="subject#").caveats


@pytest.mark.parametrize("name", ["country", "category_id", "model number"])
def test_a_file_sorted_by_an_ordinary_category_has_no_subjects(train, name):
    frame = visits().rename(columns={"case": name})
    frame = frame.assign(age=frame.index % 40, code=frame.index // 8, region=frame.index // 16)
    assert not train(text(frame.assign(id=frame.index))).caveats


REAL = {
    "VerbAgg.csv": ("r2", "id"),
    "parkinsons_updrs.tsv": ("sex", "subject#"),
    "penguins_raw.csv": ("Species", "Individual ID"),
    "bank.csv": ("y", None),
    "adult-test.csv": (-1, None),
    "california-housing.csv": ("ocean_proximity", None),
    "mammography.csv": (-1, None),
}


@pytest.mark.parametrize("name", REAL)
def test_subjects_in_real_tables(train, real_data, name):
    label, subject = REAL[name]
    caveats = train(real_data("tables") / name, label=label).caveats
    assert [caveat.text.split("'")[1] for caveat in caveats] == ([subject] if subject else [])


def test_a_group_is_no_input_and_is_held_out_whole(train):
    task = train(text(visits()), group="case", test_fraction=0.2)
    assert [entry["column"] for entry in task.description["inputs"]] == ["age", "row"]
    assert task.train.groups.unique(return_counts=True)[1].tolist() == [8] * 24
    assert task.test.groups.unique(return_counts=True)[1].tolist() == [8] * 6


def test_the_command_hands_the_reader_its_subjects_and_its_risk(cli, save):
    path = save(text(visits().rename(columns={"case": "subject#"})), "visits.csv")
    data = ("data=table", f"data.path={path}", "data.label=y", "data.group=subject#")
    assert "is not a number" in cli("train", *data, "risk=absolute_error", "risk.cap=9").stderr
    done = cli("train", *data, *QUICK, "hydra.run.dir=run")
    assert done.returncode == 0, done.stderr
    certificate = pb.verify("run").certificate
    assert (certificate.unit, certificate.n) == ("group", 12)
    assert cli("verify", "run", "--recount").returncode == 0


def test_a_test_file_must_have_other_subjects(train, save):
    frame = visits()
    task = train(text(frame[:160]), group="case", test_path=save(text(frame[160:])))
    assert len(task.test.groups.unique()) == 10
    for message, test in {
        r"share the subject\(s\) 'p19' .* row 2, column 'case'": frame[159:],
        "lacks the group column 'case'": frame[160:].drop(columns="case"),
        "No subject is named at row 2": frame[160:].assign(case=""),
    }.items():
        with pytest.raises(PACBayesError, match=message):
            train(text(frame[:160]), group="case", test_path=save(text(test)))


def test_a_label_that_is_a_number_is_read_in_its_own_notation(train, save):
    prices = [f"{1000 + row / 4:,.2f} €".translate(str.maketrans(",.", ".,")) for row in range(60)]
    content = text(pd.DataFrame({"x": np.arange(62) / 4, "y": [*prices, "2.500", "-"]}), sep=";")
    task = train(content, regression=True, test_path=save("x;y\n1;3.500\n"))
    assert task.train.labels.tolist() == [1000 + row / 4 for row in range(60)] + [2500]
    assert (task.classes, task.test.labels.tolist(), kinds(task)) == ((), [3500], ["dropped_rows"])
    with pytest.raises(PACBayesError, match="risk=absolute_error, squared_error or within"):
        train(content)
    with pytest.raises(PACBayesError, match=r"'dear' in row 64, column 'y' .* not a number"):
        train(content + "1;dear\n", regression=True)
    with pytest.raises(PACBayesError, match=r"'3.500' in row 2, .* ambiguous"):
        train(content, regression=True, test_path=save("x;y\n1;3.500\n1;3.5\n"))
