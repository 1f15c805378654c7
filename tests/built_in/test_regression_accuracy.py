"""Ill-conditioned least squares keeps its digits. The data are made here, and mpmath is the truth.

The normal equations would miss the bound on every one of these problems.
"""

from functools import cache

import mpmath as mp
import numpy as np
import pytest

from ppl_inference import exact
from ppl_models import linear_regression


def polynomial(x, degree, noise):
    design = x[:, None] ** np.arange(degree + 1)
    return design, design.sum(1) + noise * np.random.default_rng(0).normal(size=len(x))


def tenth_degree():
    """Like NIST's Filip: a gentle curve, on an interval that lies to one side of the origin."""
    x = np.linspace(-8.8, -3.1, 82)
    y = 0.85 + 0.07 * np.tanh(x + 6.3) + 0.003 * np.random.default_rng(0).normal(size=len(x))
    return x[:, None] ** np.arange(11), y


def trends():
    """Like NIST's Longley: 16 years of series in unlike units that all rise together."""
    rng, year = np.random.default_rng(0), np.arange(1947.0, 1963.0)
    rise = (year - 1947)[:, None] + 0.05 * rng.normal(size=(16, 5))
    series = [83, 234e3, 2300, 1600, 107e3] + rise * [2.2, 21e3, 130, 60, 1500]
    design = np.column_stack([np.ones(16), series, year])
    return design, design @ [-3e6, 15, -0.04, -2, -1, -0.05, 1800] + 30 * rng.normal(size=16)


def offsets(rows):
    """Columns that vary in their eighth digit, as time stamps do."""
    rng = np.random.default_rng(0)
    spread = rng.normal(size=(rows, 2))
    design = np.column_stack([np.ones(rows), spread + np.array([1e8, -3e7])])
    return design, spread @ [2.0, -1.0] + 0.1 * rng.normal(size=rows)


# For each problem, the digits that one batch must keep. A stream may lose one more.
PROBLEMS = {
    "quintic": (polynomial(np.arange(21.0), 5, 0.0), 8.5),  # like NIST's Wampler problems
    "noisy quintic": (polynomial(np.arange(21.0), 5, 2e5), 10),
    "tenth degree": (tenth_degree(), 6.5),
    "trends": (trends(), 10),
    "offsets": (offsets(50), 7),
}


def least_squares(design, y):
    """The estimates, and their sds for a noise sd of 1, from 80-digit arithmetic."""
    with mp.workdps(80):
        matrix = mp.matrix(design.tolist())
        inverse = (matrix.T * matrix) ** -1
        estimates = inverse * (matrix.T * mp.matrix(y.tolist()))
        sds = [mp.sqrt(inverse[i, i]) for i in range(len(estimates))]
        return np.array(list(estimates), float), np.array(sds, float)


@cache
def truth(name):
    return least_squares(*PROBLEMS[name][0])


@pytest.mark.parametrize("streamed", [False, True], ids=["one batch", "row by row"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_estimates_and_sds_keep_their_digits(name, streamed):
    (design, y), digits = PROBLEMS[name]
    first = 0 if streamed else len(y)
    flat = {"prior_scale": np.inf, "noise_scale": 1.0, "intercept": False}
    post = exact(linear_regression, design[:first], y[:first], **flat)
    for row, value in zip(design[first:], y[first:], strict=True):
        post = post.update(row, value)
    np.testing.assert_allclose(
        [post.mean["w"], post.std["w"]], truth(name), 10 ** (streamed - digits)
    )


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_default_prior_keeps_every_column_and_gives_least_squares(name):
    (design, y), digits = PROBLEMS[name]
    post = exact(linear_regression, design[:, 1:], y)
    found = np.append(post.mean["intercept"], post.mean["w"])
    np.testing.assert_allclose(found, truth(name)[0], 10.0**-digits)
