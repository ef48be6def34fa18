"""The exact excess risk of kNN and bagged kNN on a line, for many samples at once.

On a line the k nearest rows are consecutive in sorted order, and the window moves on by one row
midway between the row that leaves and the row that enters. So a classifier is known from the few
points at which its vote switches, and its risk is a sum over those points.
"""

import numpy as np

from pacbayes.data.synthetic import MarginDistribution


def excess_risks(
    distribution: MarginDistribution, x: np.ndarray, y: np.ndarray, *, k: int, bags: np.ndarray
) -> np.ndarray:
    """For each sample, the excess risk of the majority among its bags' kNN classifiers.

    ``x`` and ``y`` are samples × rows, sorted by x. ``bags`` is samples × bags × size and holds
    sorted row positions; plain kNN is one bag of all the rows. ``k`` and the bag count are odd.
    """
    samples, bag_count, _ = bags.shape
    flat = bags + (np.arange(samples) * x.shape[1])[:, None, None]
    running = np.cumsum(y.take(flat), axis=2, dtype=np.int32)
    ones = running[:, :, k - 1 :].copy()
    ones[:, :, 1:] -= running[:, :, :-k]
    votes = ones > k // 2

    switches = votes[:, :, 1:] != votes[:, :, :-1]
    sample, bag, window = np.unravel_index(np.flatnonzero(switches), switches.shape)
    places = (x.take(flat[sample, bag, window]) + x.take(flat[sample, bag, window + k])) / 2
    steps = np.where(votes[sample, bag, window + 1], 1, -1)
    order = np.lexsort((places, sample))
    sample, places, steps = sample[order], places[order], steps[order]

    # One running sum serves all the samples, once the earlier samples' net change is taken off.
    first, last = votes[:, :, 0].sum(axis=1), votes[:, :, -1].sum(axis=1)
    earlier = np.cumsum(last - first) - (last - first)
    tally = np.cumsum(steps) + (first - earlier)[sample]
    half = bag_count // 2
    decisive = (tally > half) != (tally - steps > half)

    costs = steps[decisive] * distribution.threshold_excess(places[decisive])
    wrong_ends = (first > half).astype(int) + (last <= half)
    excess = wrong_ends * distribution.threshold_excess(1.0)
    excess += np.bincount(sample[decisive], costs, minlength=samples)
    return np.maximum(excess, 0)


def simulate(
    distribution: MarginDistribution,
    rng: np.random.Generator,
    *,
    n: int,
    k: int,
    bags: int,
    repeats: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Excess risks of kNN and of bagged kNN, on the same ``repeats`` samples of ``n`` rows.

    Each bag is a bootstrap sample: n rows drawn with replacement.
    """
    plain, bagged = [], []
    batch = max(1, 2**18 // (n * bags))
    for start in range(0, repeats, batch):
        samples = min(batch, repeats - start)
        x = distribution.quantile(np.sort(rng.random((samples, n))))
        y = rng.random((samples, n)) < x
        whole = np.broadcast_to(np.arange(n), (samples, 1, n))
        drawn = np.sort(rng.integers(n, size=(samples, bags, n), dtype=np.int32))
        plain.append(excess_risks(distribution, x, y, k=k, bags=whole))
        bagged.append(excess_risks(distribution, x, y, k=k, bags=drawn))
    return np.concatenate(plain), np.concatenate(bagged)
