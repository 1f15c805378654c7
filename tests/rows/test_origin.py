"""Values that lie 10¹³ or more noise sds from zero, as time stamps do. The truth is mpmath's."""

import pickle
from fractions import Fraction
from functools import cache

import dask.array as da
import mpmath as mp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from ppl_inference import exact, fit, load, marginalize
from ppl_inference.linalg.accurate import accurate_product
from ppl_models import linear_regression

ROWS, START, NOISE = 300, 1.7e9, 1e-5
rng = np.random.default_rng(0)
X = np.column_stack([START + 10.0 * np.arange(ROWS), rng.normal(size=ROWS)])
Y = X @ [1 + 1e-6, 1.0] + 3 + NOISE * rng.normal(size=ROWS)
OTHER = X[:, 1] + rng.normal(size=ROWS)


@cache
def truth():
    """The slopes, their sds at unit noise, the residuals, and log det XᵀX."""
    with mp.workdps(80):
        design, y = mp.matrix(np.column_stack([X, np.ones(ROWS)]).tolist()), mp.matrix(Y.tolist())
        inverse = (design.T * design) ** -1
        w = inverse * (design.T * y)
        sds = [mp.sqrt(inverse[i, i]) for i in range(2)]
        found = list(w)[:2], sds, list(y - design * w), -mp.log(mp.det(inverse))
        return [np.array(x, float) for x in found]


def streamed(step):
    post = exact(linear_regression, X[:0], Y[:0])
    for start in range(0, ROWS, step):
        post = post.update(X[start : start + step], Y[start : start + step])
    return post


WAYS = {
    "at once": lambda: exact(linear_regression, X, Y),
    "row by row": lambda: streamed(1),
    "in batches": lambda: streamed(50),
    "on Dask": lambda: exact(linear_regression, da.from_array(X, (70, 2)), da.from_array(Y, 70)),
    "sparse": lambda: exact(linear_regression, sparse.csr_array(X), Y),
    "with gaps": lambda: exact(linear_regression, np.vstack([X, X[:3]]), [*Y, *[np.nan] * 3]),
    "two outputs": lambda: exact(linear_regression, X, np.column_stack([Y, OTHER])),
}


def require_least_squares(post):
    slopes, sds, residuals, _ = truth()
    variance = residuals @ residuals / (ROWS - 3)
    gap = post.mean["w"].reshape(2, -1)[:, 0] - slopes
    assert np.abs(gap / (sds * variance**0.5)).max() < 1e-5
    assert post.mean["noise_variance"].flat[0] == pytest.approx(variance, rel=1e-7, abs=0)


@pytest.mark.parametrize("way", WAYS)
def test_one_clock_is_regressed_on_another(way):
    require_least_squares(WAYS[way]())


def test_the_origin_is_stored(tmp_path):
    exact(linear_regression, X[:150], Y[:150]).save(tmp_path / "half.npz")
    post = load(tmp_path / "half.npz").update(X[150:], Y[150:])
    require_least_squares(pickle.loads(pickle.dumps(post)))


def test_the_evidence_and_loo_with_known_noise():
    post = exact(linear_regression, X, Y, noise_scale=NOISE, prior_scale=np.inf)
    _, _, residuals, log_det = truth()
    constant, white = np.log(2 * np.pi * NOISE**2), residuals / NOISE
    assert post.log_evidence == pytest.approx(
        -((ROWS - 3) * constant + log_det + white @ white) / 2, abs=1e-5
    )
    assert 0.1 < post.log_evidence_error < 2  # the data's last digit is a fortieth of the noise
    basis = np.linalg.qr(np.column_stack([X - [START, 0], np.ones(ROWS)]))[0]
    left = 1 - (basis**2).sum(1)
    wanted = -(constant - np.log(left) + white**2 / left) / 2
    np.testing.assert_allclose(post.loo().elpd_i, wanted, atol=1e-5)


def test_an_output_that_fits_badly_does_not_hide_one_that_fits_closely():
    outputs = np.column_stack([Y, OTHER])
    post = exact(linear_regression, X, outputs, noise_scale=NOISE, prior_scale=np.inf)
    slopes, sds, *_ = truth()
    assert np.abs((post.mean["w"][:, 0] - slopes) / (sds * NOISE)).max() < 1e-5


def clock(x, y, start):
    offset = numpyro.sample("offset", dist.Normal(start, 1e3))
    slope = numpyro.sample("slope", dist.Normal(0, 10))
    sigma = numpyro.sample("sigma", dist.LogNormal(-5, 5))
    numpyro.sample("y", dist.Normal(offset + slope * x, sigma), obs=y)


def readings(start, noise):
    x, errors = np.random.default_rng(0).normal(size=(2, 50))
    return x, start + (2 * x + noise * errors), start


def test_fit_answers_as_it_does_without_the_offset():
    x, y, _ = readings(START, 1e-4)
    far, near = fit(clock, x, y, START), fit(clock, x, y - START, 0.0)
    for site, shift in [("offset", START), ("slope", 0), ("sigma", 0)]:
        assert abs(far.mean[site] - shift - near.mean[site]) < 0.1 * near.std[site]


@pytest.mark.parametrize(("start", "noise"), [(START, 1e-5), (1.0, 0.0)])
def test_fit_refuses_noise_that_is_lost_in_rounding(start, noise):
    with pytest.raises(ValueError, match="too small beside the values"):
        fit(clock, *readings(start, noise))


def test_marginalize_refuses_it_too():
    with pytest.raises(ValueError, match="Subtract any large offset"):
        numpyro.handlers.seed(marginalize(clock), 0)(*readings(START, 1e-6))


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.integers(1, 40), st.booleans())
def test_a_product_whose_terms_cancel_keeps_six_more_digits(seed, columns, is_sparse):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(5, columns)) * 10.0 ** rng.integers(-8, 9, columns)
    matrix *= rng.random(matrix.shape) < 0.7
    vector = rng.normal(size=columns) * 10.0 ** rng.integers(-8, 9, columns)
    matrix, vector = np.column_stack([matrix, -matrix @ vector]), np.append(vector, 1.0)
    wanted = [
        float(sum(Fraction(a) * Fraction(b) for a, b in zip(row, vector, strict=True)))
        for row in matrix
    ]
    found = accurate_product(sparse.csr_array(matrix) if is_sparse else matrix, vector)
    assert (np.abs(found - wanted) <= 1e-22 * (np.abs(matrix) @ np.abs(vector))).all()
