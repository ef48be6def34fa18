import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pacbayes as pb
from pacbayes.certificate.split import split_indices
from pacbayes.certifier.rows import LazyInputs
from pacbayes.data import datasets
from pacbayes.training.augment import Affine
from tests.support import blobs, quick_fit


@settings(derandomize=True, database=None)
@given(st.integers(20, 500), st.floats(0.1, 0.9), st.integers(0, 2**32 - 1))
def test_every_row_goes_to_exactly_one_side(rows, fraction, seed):
    prior, bound = split_indices(rows=rows, fraction=fraction, seed=seed)
    assert sorted([*prior, *bound]) == list(range(rows))
    assert abs(len(prior) - fraction * rows) < 1


def test_the_run_seed_does_not_move_the_split():
    first, second = (quick_fit(seed=seed).certificate.digests for seed in (0, 1))
    assert (first.bound_rows, first.split) == (second.bound_rows, second.split)
    assert first.prior != second.prior
    assert quick_fit(split_seed=1).certificate.digests.bound_rows != first.bound_rows


def test_any_form_of_the_same_rows_gives_the_same_certificate(monkeypatch):
    x, y = blobs().tensors
    expected = quick_fit().certificate
    pairs = list(zip(x.double().numpy(), y.numpy().astype(np.float32), strict=True))
    assert quick_fit(train=pairs).certificate == expected
    monkeypatch.setattr(datasets, "MEMORY_LIMIT", 100)
    assert isinstance(datasets.as_rows(pairs).inputs, LazyInputs)
    assert quick_fit(train=pairs).certificate == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "empty"),
        (blobs(3), "Too few rows"),
        ([([1.0], float("nan"))] * 9, "Row 0 has the label nan"),
        ([([1.0], "cat")] * 9, "Row 0 is not a pair"),
        ([([1.0], 0), ([1.0, 2.0], 1)], "Row 1 is .* of shape"),
        (iter([]), "indexable"),
    ],
)
def test_what_is_not_labelled_rows_is_refused(rows, message):
    with pytest.raises(pb.PACBayesError, match=message):
        pb.Split(rows)


def test_each_image_gets_its_own_whole_pixel_shift():
    torch.manual_seed(0)
    images = torch.zeros(200, 1, 9, 9)
    images[:, :, 4, 4] = 1
    torch.testing.assert_close(Affine()(images), images)
    lit = (Affine(shift=1.5)(images) == 1).nonzero()[:, 2:]
    assert len(lit) == 200
    assert {tuple(place) for place in lit.tolist()} == {
        (r, c) for r in (3, 4, 5) for c in (3, 4, 5)
    }


@pytest.mark.parametrize("label", [0.5, -1])
def test_a_label_that_is_no_class_points_to_regression(label):
    with pytest.raises(pb.PACBayesError, match=f"label {label}.*absolute_error, squared_error"):
        pb.learn_prior(lambda: torch.nn.Linear(1, 2), pb.Split([([1.0], label)] * 9))


def test_the_default_seed_follows_the_labels_and_a_given_one_keeps_its_meaning():
    x, y = blobs().tensors
    assert pb.Split((x, y)).seed == pb.Split((2 * x, y)).seed != pb.Split((x, 1 - y)).seed
    first = np.random.RandomState([0, 0]).permutation(200)[:100]
    assert torch.equal(pb.Split((x, y), seed=0).prior_rows.inputs, x[first])


@pytest.mark.parametrize("seed", range(5))
def test_subjects_are_split_whole_whatever_they_are_called(seed):
    subjects = np.random.default_rng(seed).integers(30, size=200)
    rows = (torch.arange(200.0)[:, None], torch.arange(200) % 2)
    split = pb.Split(rows, groups=subjects, seed=seed)
    prior, bound = (
        set(subjects[r.inputs[:, 0].long()]) for r in (split.prior_rows, split.bound_rows)
    )
    assert not prior & bound
    assert (len(prior), split.n) == (len(set(subjects)) // 2, len(bound))
    renamed = pb.Split(rows, groups=[f"patient {99 - s}" for s in subjects], seed=seed)
    assert renamed.bound_digest == split.bound_digest


def test_a_row_without_a_subject_is_refused():
    with pytest.raises(pb.PACBayesError, match="Row 3 has no group"):
        pb.Split(blobs(6), groups=[1, 1, 2, None, 3, 4])
