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


def require_same_slopes(far, near, sds=1e-3):
    np.testing.assert_allclose(far.std["w"], near.std["w"], rtol=sds)
    assert (np.abs(far.mean["w"] - near.mean["w"]) < sds * near.std["w"]).all()


@pytest.mark.parametrize("design", ["gaps", "every dummy", "sorted groups"])
def test_batches_that_leave_coefficients_open_keep_their_digits(design):
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(400, 2)), 1e15 + rng.normal(size=400)
    if design == "gaps":
        y[::7] = np.nan
    else:
        dummies = np.eye(4)[np.arange(400) // 100]
        x = np.column_stack([x, dummies[:, design == "sorted groups" :]])
    post, step = exact(linear_regression, x[:0], y[:0]), 9 if design == "gaps" else 100
    for start in range(0, 400, step):
        post = post.update(x[start : start + step], y[start : start + step])
    require_same_slopes(post, exact(linear_regression, x, y - 1e15))


@pytest.mark.parametrize("noise_scale", [None, 1.0])
def test_the_default_prior_of_wide_data_sees_the_spread_of_a_far_y(noise_scale):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(20, 30)), 1e13 + rng.normal(size=20)
    far, near = (exact(linear_regression, x, v, noise_scale=noise_scale) for v in (y, y - 1e13))
    require_same_slopes(far, near)


def test_a_column_that_varies_in_its_twelfth_digit_is_not_redundant():
    microseconds = 50.0 * np.arange(ROWS)
    y = microseconds / 5000 + OTHER
    far, near = (exact(linear_regression, start + microseconds, y) for start in (1.7e15, 0))
    require_same_slopes(far, near, sds=0.01)


def test_nor_is_it_beside_a_column_of_ones_that_the_user_made():
    microseconds = 50.0 * np.arange(ROWS)
    y, x = microseconds / 5000 + OTHER, np.column_stack([np.ones(ROWS), 1.7e15 + microseconds])
    far, near = (
        exact(linear_regression, x, y, intercept=False),
        exact(linear_regression, microseconds, y),
    )
    assert abs(far.mean["w"][1] - near.mean["w"][0]) < 0.01 * near.std["w"][0]


def test_a_large_sparse_design_does_not_drop_a_column_that_is_only_nearly_redundant():
    rng, rows = np.random.default_rng(0), 120_000
    dummies = sparse.eye_array(3000, format="csr")[np.arange(rows) % 3000]
    seconds = rng.uniform(0, 600, (rows, 1))
    y = seconds[:, 0] / 100 + rng.normal(size=rows)
    with pytest.raises(ValueError, match="Centre any column"):
        exact(linear_regression, sparse.hstack([dummies, START + seconds]), y, intercept=False)
    post = exact(linear_regression, sparse.hstack([dummies, seconds]), y)  # exactly redundant
    assert post.mean["w"][-1] == pytest.approx(0.01, abs=1e-4)


@pytest.mark.parametrize("step", [70, 70_000])
def test_a_constant_column_stays_redundant_however_often_it_is_compressed(step):
    x, y = np.random.default_rng(0).normal(size=(2, 70_000))
    x = np.column_stack([x, np.full(len(x), 1.7e9 / 3)])
    post = exact(linear_regression, x[:0], y[:0])
    for start in range(0, len(y), step):
        post = post.update(x[start : start + step], y[start : start + step])
    assert abs(post.mean["w"][1]) < 0.01 * post.std["w"][1]
    found, wanted = post.predict(x[:3]), exact(linear_regression, x[:, 0], y).predict(x[:3, 0])
    np.testing.assert_allclose(found.mean["y"], wanted.mean["y"], atol=1e-4)


def test_the_self_check_allows_for_rounding_beside_a_constraint():
    def groups(y, start):
        mean = numpyro.sample("mean", dist.Normal(start, 30))
        w = numpyro.sample("w", dist.ZeroSumNormal(3.0, (4,)))
        numpyro.sample("y", dist.Normal(mean + w, 1.7), obs=y)

    for seed in range(5):
        y = 1e15 + 3 * np.random.default_rng(seed).normal(size=(6, 4))
        require_same_slopes(exact(groups, y, 1e15), exact(groups, y - 1e15, 0.0), sds=0.1)


def local_level(y, start, prior):
    noise, step = numpyro.sample("noise", prior), numpyro.sample("step", dist.HalfNormal(2))
    walk = numpyro.sample("walk", dist.GaussianRandomWalk(step, len(y)))
    level = numpyro.sample("level", dist.Normal(start, 5))
    numpyro.sample("y", dist.Normal(level + walk, noise), obs=y)


WALK = np.cumsum(np.random.default_rng(5).normal(size=40))


@pytest.mark.parametrize("start", [1e8, 1e10])
def test_fit_keeps_the_tail_of_a_scale_towards_zero(start):
    """Half of the posterior of the noise lies below 0.02, and reaches to 10⁻⁶."""
    y, prior = start + WALK, dist.LogNormal(-3, 3)
    far, near = fit(local_level, y, start, prior), fit(local_level, y - start, 0.0, prior)
    assert far.log_evidence == pytest.approx(near.log_evidence, abs=0.03)
    far_log, near_log = (np.log(post.sample(4000)["noise"]).mean() for post in (far, near))
    assert far_log == pytest.approx(near_log, abs=0.2)
    assert abs(far.mean["level"] - start - near.mean["level"]) < 0.1 * near.std["level"]


def test_the_moments_of_draws_far_from_zero_keep_their_digits():
    def means(y):
        noise = numpyro.sample("noise", dist.LogNormal())
        numpyro.sample("y", dist.Normal(numpyro.sample("w", prior), noise), obs=y)

    prior = dist.Normal(np.full(2, 1e12), 5)
    post = fit(means, 1e12 + OTHER.reshape(-1, 2), draws=10_000)
    near = post.sample(40_000)["w"] - 1e12
    np.testing.assert_allclose(post.mean["w"] - 1e12, near.mean(0), atol=np.spacing(1e12))
    np.testing.assert_allclose(post.std["w"], near.std(0, ddof=1), rtol=1e-9)
    np.testing.assert_allclose(post.cov("w"), np.cov(near.T), rtol=1e-9)


def test_marginalize_keeps_it_too():
    y, prior, point = 1e8 + WALK, dist.LogNormal(-3, 3), {"noise": 1e-5, "step": 1.0}
    far, near = (
        numpyro.infer.util.log_density(marginalize(local_level), arguments, {}, point)[0]
        for arguments in [(y, 1e8, prior), (y - 1e8, 0.0, prior)]
    )
    assert abs(far - near) < 1e-3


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


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("repeats", [1, 100])
def test_a_batch_that_a_vanishing_column_happens_to_fit_does_not_spoil_the_others(repeats, first):
    def wave(x, y):
        w = numpyro.sample("w", dist.Normal(0, 5).expand([2]))
        numpyro.sample("y", dist.Normal(x @ w, 1), obs=y)

    def design(angles):
        return np.column_stack([np.ones(len(angles)), np.sin(angles)])

    nodes = design(np.tile([np.pi, 2 * np.pi, 1], repeats)), np.tile([1, 3, np.nan], repeats)
    batches = [nodes, (design(np.arange(ROWS)), OTHER)][:: 1 if first else -1]
    whole = exact(wave, *map(np.concatenate, zip(*batches, strict=True)))
    require_same_slopes(exact(wave, *batches[0]).update(*batches[1]), whole, sds=1e-9)
