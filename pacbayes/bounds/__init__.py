"""The bounds as plain functions: numbers in, numbers out, rounded up."""

from pacbayes.bounds.binomial import (
    binary_kl_inverse,
    block_limit,
    clopper_pearson,
    per_row_limit,
)
from pacbayes.bounds.gaussian import gaussian_kl, log_density_ratio
from pacbayes.bounds.theorems import (
    catoni_bound,
    disintegrated_bound,
    kl_bound,
    lambda_bound,
    mcallester_bound,
    quadratic_bound,
    randomized_bound,
)

__all__ = [
    "binary_kl_inverse",
    "block_limit",
    "catoni_bound",
    "clopper_pearson",
    "disintegrated_bound",
    "gaussian_kl",
    "kl_bound",
    "lambda_bound",
    "log_density_ratio",
    "mcallester_bound",
    "per_row_limit",
    "quadratic_bound",
    "randomized_bound",
]
