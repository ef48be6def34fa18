"""Worked values, computed apart from this package."""

from functools import partial

import pytest

from pacbayes import bounds

FUNCTIONS = {
    "gaussian_kl": bounds.gaussian_kl,
    "log_density_ratio": bounds.log_density_ratio,
    "kl_inverse": bounds.binary_kl_inverse,
    "kl": bounds.kl_bound,
    "mcallester": bounds.mcallester_bound,
    "quadratic": bounds.quadratic_bound,
    "lambda": bounds.lambda_bound,
    "catoni": bounds.catoni_bound,
    "private_prior": partial(bounds.randomized_bound, "kl"),
    "sampling_per_row": bounds.per_row_limit,
    "sampling_blocks": bounds.block_limit,
    "clopper_pearson": bounds.clopper_pearson,
    "hoeffding_term": bounds.hoeffding_term,
    "finite_class_term": bounds.finite_class_term,
    "covering_term": bounds.covering_term,
    "vc_term": bounds.vc_term,
    "rademacher_term": bounds.rademacher_term,
    "hyperplane_tail": bounds.hyperplane_tail,
    "hyperplane_expected_excess": bounds.hyperplane_expected_excess,
}

CASES = [
    (
        "gaussian_kl",
        {"mean": [0.25, 0], "std": [0.05, 0.1], "prior_mean": [0.2, 0], "prior_std": [0.1, 0.1]},
        0.44314718055994523,
    ),
    (
        "log_density_ratio",
        {
            "draw": [0.3, -0.1],
            "mean": [0.25, 0],
            "std": [0.05, 0.1],
            "prior_mean": [0.2, 0],
            "prior_std": [0.1, 0.1],
        },
        0.6931471805599453,
    ),
    ("kl_inverse", {"q": 0, "c": 0.01}, 0.009950166250831947),
    ("kl_inverse", {"q": 1, "c": 0.01}, 1.0),
    ("kl_inverse", {"q": 0.1, "c": 0}, 0.1),
    ("kl_inverse", {"q": 0.02, "c": 1e-09}, 0.020006261630350224),
    ("kl_inverse", {"q": 0.0951, "c": 0.1385}, 0.31545763269188287),
    ("kl_inverse", {"q": 0.5, "c": 5}, 0.9999886498887344),
    ("kl_inverse", {"q": 0.999, "c": 0.001}, 0.9998413389039343),
    ("kl", {"risk": 0.1, "kl": 50, "n": 2000, "delta": 0.05}, 0.18672225003255027),
    ("kl", {"risk": 0.1, "kl": 500, "n": 2000, "delta": 0.05}, 0.42138548206910187),
    ("kl", {"risk": 0.009, "kl": 1.5, "n": 30000, "delta": 0.025}, 0.011807467561380335),
    ("kl", {"risk": 0, "kl": 0, "n": 719, "delta": 0.04}, 0.009965249158623356),
    ("mcallester", {"risk": 0.1, "kl": 50, "n": 2000, "delta": 0.05}, 0.22311270061126887),
    ("mcallester", {"risk": 0.1, "kl": 500, "n": 2000, "delta": 0.05}, 0.45736957787543897),
    ("mcallester", {"risk": 0.009, "kl": 1.5, "n": 30000, "delta": 0.025}, 0.025071895100030175),
    ("mcallester", {"risk": 0, "kl": 0, "n": 719, "delta": 0.04}, 0.08259685452756457),
    ("quadratic", {"risk": 0.1, "kl": 50, "n": 2000, "delta": 0.05}, 0.20983220355842042),
    ("quadratic", {"risk": 0.1, "kl": 500, "n": 2000, "delta": 0.05}, 0.6930605775209662),
    ("quadratic", {"risk": 0.009, "kl": 1.5, "n": 30000, "delta": 0.025}, 0.011967352608490855),
    ("quadratic", {"risk": 0, "kl": 0, "n": 719, "delta": 0.04}, 0.020030469219161805),
    ("lambda", {"risk": 0.1, "kl": 50, "n": 2000, "delta": 0.05, "lam": 0.5}, 0.20998577424517997),
    ("lambda", {"risk": 0.1, "kl": 500, "n": 2000, "delta": 0.05, "lam": 0.5}, 0.8099857742451799),
    (
        "lambda",
        {"risk": 0.009, "kl": 1.5, "n": 30000, "delta": 0.025, "lam": 0.5},
        0.012981022485777424,
    ),
    ("lambda", {"risk": 0, "kl": 0, "n": 719, "delta": 0.04, "lam": 0.5}, 0.02670729229221574),
    ("catoni", {"risk": 0.1, "kl": 50, "n": 2000, "delta": 0.05, "c": 0.25}, 0.22691908218085352),
    ("catoni", {"risk": 0.1, "kl": 500, "n": 2000, "delta": 0.05, "c": 0.25}, 1.0),
    (
        "catoni",
        {"risk": 0.009, "kl": 1.5, "n": 30000, "delta": 0.025, "c": 0.25},
        0.010940498241390876,
    ),
    ("catoni", {"risk": 0, "kl": 0, "n": 719, "delta": 0.04, "c": 0.25}, 0.02019388917030498),
    (
        "private_prior",
        {"risk": 0.1, "kl": 50, "n": 2000, "delta": 0.05, "epsilon": 0.05},
        0.19230193981354599,
    ),
    (
        "private_prior",
        {"risk": 0.1, "kl": 500, "n": 2000, "delta": 0.05, "epsilon": 0.05},
        0.42384476402965254,
    ),
    (
        "private_prior",
        {"risk": 0.009, "kl": 1.5, "n": 30000, "delta": 0.025, "epsilon": 0.05},
        0.016559458250510313,
    ),
    (
        "private_prior",
        {"risk": 0, "kl": 0, "n": 719, "delta": 0.04, "epsilon": 0.05},
        0.01494598536079086,
    ),
    ("sampling_per_row", {"errors": 0, "trials": 1000, "delta": 0.01}, 0.004594582648473037),
    ("sampling_per_row", {"errors": 3000, "trials": 150000, "delta": 0.01}, 0.02111675327648122),
    ("sampling_per_row", {"errors": 9000, "trials": 1000000, "delta": 0.01}, 0.00928963510249444),
    (
        "sampling_blocks",
        {"block_size": 64, "histogram": {0: 5500, 1: 3300, 2: 1000, 3: 180, 4: 20}, "delta": 0.01},
        0.0100062257009625,
    ),
    (
        "sampling_blocks",
        {"block_size": 32, "histogram": {0: 1000}, "delta": 0.01},
        0.006884249838869217,
    ),
    (
        "sampling_blocks",
        {"block_size": 4, "histogram": {0: 100, 1: 200, 2: 300, 3: 200, 4: 100}, "delta": 0.01},
        0.535398058410306,
    ),
    ("clopper_pearson", {"errors": 0, "n": 100, "delta": 0.05}, 0.029513049607039935),
    ("clopper_pearson", {"errors": 13, "n": 719, "delta": 0.05}, 0.02859288253848995),
    ("clopper_pearson", {"errors": 261, "n": 30000, "delta": 0.035}, 0.009730868330719247),
    ("hoeffding_term", {"m": 2000, "delta": 0.05}, 0.030368073095415258),
    ("finite_class_term", {"size": 1000, "m": 2000, "delta": 0.05}, 0.05146997846583985),
    (
        "covering_term",
        {"log_cover": 30, "radius": 0.01, "lipschitz": 1, "m": 2000, "delta": 0.05},
        0.11177265313549829,
    ),
    ("vc_term", {"h": 11, "m": 2000, "delta": 0.05}, 0.20029943169541709),
    (
        "rademacher_term",
        {"complexity": 0.03, "empirical": False, "m": 2000, "delta": 0.05},
        0.09036807309541525,
    ),
    (
        "rademacher_term",
        {"complexity": 0.03, "empirical": True, "m": 2000, "delta": 0.05},
        0.1511042192862458,
    ),
    ("hyperplane_tail", {"n": 2000, "d": 2, "epsilon": 0.15}, 0.0012325193457367438),
    ("hyperplane_expected_excess", {"n": 2000, "d": 2}, 0.16971360398809002),
]


@pytest.mark.parametrize(("name", "arguments", "value"), CASES)
def test_reference_value(name, arguments, value):
    result = FUNCTIONS[name](**arguments)
    assert type(result) is float
    assert result == pytest.approx(value, rel=1e-9, abs=0)
