"""Which row goes where, with repeats, subjects and times, against counts made by hand."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import pacbayes as pb
from pacbayes.certificate.split import Sample, Task, divide

SEEDS = range(20)


def divided(keys, *, share=0.5, labels=None, groups=None, times=None, **options):
    keys = np.asarray(keys)
    rows = Sample(None, keys % 2 if labels is None else labels, groups, times, keys)
    return divide(Task(train=rows, **options), lambda _: share)


def readings(division):
    """The rows that count if repeats are natural, and those that count if they are copies."""
    return [division.scored[mask] for mask in division.readings]


def with_copies(seed, inputs=60):
    rng = np.random.default_rng(seed)
    return rng.permutation(np.repeat(np.arange(inputs), rng.choice([1, 1, 2, 3, 8], inputs)))


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(40, 500), st.floats(0.1, 0.9), st.floats(0, 0.4), st.integers(0, 2**32 - 1))
def test_without_repeats_every_row_goes_to_one_side_and_nothing_is_lost(rows, share, held, seed):
    options = {"share": share, "test_fraction": held, "seed": seed}
    both = divided(range(rows), **options)
    assert sorted([*both.prior, *both.scored, *both.test]) == list(range(rows))
    assert abs(len(both.test) - held * rows) < 1
    assert abs(len(both.prior) - share * (rows - len(both.test))) < 1
    for duplicates in ("natural", "copies"):
        other = divided(range(rows), duplicates=duplicates, **options)
        assert all(map(np.array_equal, both[:4], other[:4]))
        assert (other.readings, other.record.digest) == ((), both.record.digest)


@pytest.mark.parametrize(("share", "held"), [(0.5, 0), (0.3, 0.2), (0.8, 0.2), (0, 0.1)])
def test_the_prior_learns_odd_counts_and_never_an_input_of_the_second_reading(share, held):
    for seed in SEEDS:
        keys, options = with_copies(seed), {"share": share, "test_fraction": held, "seed": seed}
        both, usual = divided(keys, **options), divided(keys, duplicates="natural", **options)
        natural, distinct = readings(both)
        counts = Counter(keys[usual.prior])
        assert both.prior.tolist() == [row for row in usual.prior if counts[keys[row]] % 2]
        assert natural.tolist() == usual.scored.tolist()
        assert both.test.tolist() == usual.test.tolist()
        assert len(set(keys[distinct])) == len(distinct) == both.record.distinct
        assert not set(keys[distinct]) & set(keys[both.prior])
        assert not set(both.scored) & {*both.test, *both.prior}


@pytest.mark.parametrize(("share", "held"), [(0.5, 0), (0.3, 0.3), (0.8, 0.2), (0, 0.4)])
def test_every_distinct_input_has_the_same_chance_whatever_its_copies(share, held):
    copies = np.tile([1, 2, 3, 4, 9], 200)
    keys, kept = np.repeat(np.arange(1000), copies), Counter()
    for seed in range(40):
        division = divided(keys, share=share, test_fraction=held, seed=seed)
        kept.update(copies[keys[readings(division)[1]]])

    def qualifies(m, f=share * (1 - held)):
        """An even count on the prior's side, unless every copy is a test row."""
        return stats.binom.pmf(range(0, m + 1, 2), m, f).sum() - held**m

    chance = min(map(qualifies, set(copies)))
    for m in set(copies):
        assert stats.binomtest(kept[m], 40 * 200, chance).pvalue > 1e-4, m


def test_the_row_that_stands_for_an_input_is_any_of_its_copies():
    keys, chosen = np.repeat(np.arange(500), 3), Counter()
    for seed in SEEDS:
        chosen.update(readings(divided(keys, test_fraction=0.2, seed=seed))[1] % 3)
    assert stats.chisquare([chosen[place] for place in range(3)]).pvalue > 1e-4


def test_a_memorising_learner_gains_nothing_from_copies():
    keys, rng = np.repeat(np.arange(400), 5), np.random.default_rng(0)
    labels = rng.integers(2, size=400)[keys]
    division = divided(keys, labels=labels)
    guesses = np.where(np.isin(keys, keys[division.prior]), labels, 0)
    natural, distinct = ((guesses != labels)[rows].mean() for rows in readings(division))
    assert natural < 0.35
    assert distinct == pytest.approx(0.5, abs=0.12)


def test_declared_copies_are_dropped_unless_their_labels_differ():
    keys = with_copies(0)
    division = divided(keys, duplicates="copies", test_fraction=0.2)
    firsts = [keys.tolist().index(key) for key in range(60)]
    assert sorted([*division.prior, *division.scored, *division.test]) == sorted(firsts)
    with pytest.raises(pb.PACBayesError, match="not mere copies"):
        divided(keys, labels=np.arange(len(keys)) % 2, duplicates="copies")


def test_with_subjects_a_repeat_counts_once_within_its_subject_alone():
    for seed in SEEDS:
        keys, groups = np.random.default_rng(seed).integers([[5], [40]], size=(2, 300))
        division = divided(keys, groups=groups, test_fraction=0.2, seed=seed)
        natural, distinct = readings(division)
        sides = [set(groups[rows]) for rows in (division.prior, natural, division.test)]
        assert sum(map(len, sides)) == len(set(groups))
        assert len(division.prior) + len(natural) + len(division.test) == 300
        pairs = list(zip(keys, groups, strict=True))
        assert sorted(pairs[row] for row in distinct) == sorted({pairs[row] for row in natural})
        assert division.record.distinct == len(sides[1])


@pytest.mark.parametrize("times", [None, np.zeros(60)])
def test_copies_of_rows_that_name_no_subject_do_not_pass_for_subjects(times):
    keys = np.r_[np.arange(30), np.tile(np.arange(30, 40), 3)]
    rows = {"groups": np.r_[np.arange(30) // 2, -1 - np.arange(30)], "times": times}
    with pytest.raises(pb.PACBayesError, match="name no subject repeat"):
        divided(keys, **rows)
    assert divided(keys, duplicates="copies", **rows).record.groups == 15 + 10
    assert divided(keys, duplicates="natural", **rows).record.groups == 15 + 30
    assert divided(keys, share=0, **rows).record.distinct == 15 + 10
    assert divided(np.arange(60), **rows).record.distinct is None


@pytest.mark.parametrize("held", [0, 0.2])
def test_time_is_cut_between_distinct_times_as_near_the_share_as_may_be(held):
    for seed in SEEDS:
        times = np.random.default_rng(seed).integers(15, size=200).astype(float)
        division = divided(range(200), times=times, test_fraction=held, seed=seed)
        prior, bound, test = (times[rows] for rows in (*division[:2], division.test))
        assert len(prior) + len(bound) + len(test) == 200
        assert prior.max() < bound.min() <= bound.max() < test.min(initial=99)
        assert division.record.period == (f"{bound.min():g}", f"{bound.max():g}")
        assert division.record.earlier == len(prior)
        half = (len(prior) + len(bound)) // 2
        assert abs(len(prior) - half) == min(abs((times < t).sum() - half) for t in range(15))


def test_one_time_is_too_few_to_cut_at():
    with pytest.raises(pb.PACBayesError, match="too few distinct times"):
        divided(range(50), times=np.zeros(50))


def test_in_time_the_second_reading_drops_rows_that_repeat_an_earlier_one():
    keys = np.sort(with_copies(0))
    division = divided(keys, times=keys // 3 * 1.0)
    natural, distinct = readings(division)
    assert sorted([*division.prior, *natural]) == list(range(len(keys)))
    assert sorted(keys[distinct]) == sorted(set(keys[natural]))


@pytest.mark.parametrize("overlap", [False, True])
def test_subjects_go_whole_in_the_order_of_their_first_rows(overlap):
    groups = np.random.default_rng(0).permutation(np.repeat(np.arange(20), 5))
    later = np.arange(100) != np.unique(groups, return_index=True)[1][groups]
    times = 10.0 * (19 - groups) + later * (500 if overlap else 5)
    division = divided(range(100), groups=groups, times=times)
    assert set(groups[division.prior]) == set(range(10, 20))
    assert set(groups[division.scored]) == set(range(10))
    assert division.record.period == (None if overlap else ("100", "195"))


def test_a_subjects_one_row_is_uniform_under_each_reading():
    first = np.tile([True, True, False, False], 500)
    rows = Sample(None, np.zeros(2000), np.arange(2000) // 4)
    single = replace(rows, readings=(np.ones(2000, bool), first)).one_row_a_subject(seed=0)
    for mask, places in zip(single.masks, (4, 2), strict=True):
        chosen = mask.reshape(500, 4)
        assert (chosen[:, :places].sum(axis=1) == 1).all() and chosen.sum() == 500
        assert stats.chisquare(chosen[:, :places].sum(axis=0)).pvalue > 1e-4


def test_sorted_files_with_the_same_labels_get_splits_of_their_own():
    labels = np.arange(100) // 50
    assert len({divided(np.arange(100) + 100 * k, labels=labels).record.seed for k in SEEDS}) == 20
