"""The priors of `linear_regression`: least squares, whatever way the rows arrive."""

from functools import partial

import dask.array as da
import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpyro import sample
from numpyro.infer.util import log_density
from scipy import sparse, stats

from ppl_inference import NotConjugateError, compare, exact, fit
from ppl_models import linear_regression
from ppl_models.default_prior import DefaultPrior, summary_rows, whitened_rows
from ppl_models.rank import redundant_columns


def least_squares(X, y):
    """The fitted values, and the noise variance with its degrees of freedom from the rank."""
    seen = ~np.isnan(y)
    design = np.column_stack([X - X[seen].mean(0), np.ones(len(X))])
    w, _, rank, _ = np.linalg.lstsq(design[seen], y[seen])
    return design @ w, ((design @ w - y)[seen] ** 2).sum() / (seen.sum() - rank)


def problem(seed, rows, columns, outputs):
    """Sorted rows with a column that is constant at first, a redundant one, and gaps."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows + 5, columns))
    X[:, 0] = np.minimum(np.arange(rows + 5) * 3 // rows, 2)
    if seed % 2:
        X[:, -1] = X[:, 0] - 2 * X[:, 1]
    y = X[:rows] @ rng.normal(size=(columns, outputs)) + rng.normal(size=(rows, outputs))
    y[: rng.integers(rows - 3), 1:] = np.nan
    return X[:rows], y[:, 0] if outputs == 1 else y, X[rows:]


@settings(max_examples=25, phases=[Phase.generate])
@given(
    seed=st.integers(0, 1000),
    shape=st.sampled_from([(6, 9), (10, 8), (14, 8), (150, 4)]),
    outputs=st.sampled_from([1, 2]),
    options=st.sampled_from([{}, {}, {"noise_scale": 0.7}, {"intercept": False}]),
    way=st.sampled_from(["shuffle", "batch", "partition", "rescale", "alone"]),
)
def test_default_predictions_do_not_depend_on_how_the_rows_arrive(
    seed, shape, outputs, options, way
):
    X, y, new = problem(seed, *shape, outputs)
    rng = np.random.default_rng(seed)
    wanted = exact(linear_regression, X, y, **options).predict(new).interval(0.5)["y"]
    cuts = np.sort(rng.integers(len(X) + 1, size=3))
    if way == "shuffle":
        order = rng.permutation(len(X))
        post = exact(linear_regression, X[order], y[order], **options)
    elif way == "batch":
        first, *rest = zip(np.split(X, cuts), np.split(y, cuts), strict=True)
        post = exact(linear_regression, *first, **options)
        for batch in rest:
            post = post.update(*batch)
    elif way == "partition":
        chunks = tuple(np.diff([0, *cuts, len(X)]))
        lazy = (da.from_array(x, (chunks, *x.shape[1:])) for x in (X, y))
        post = exact(linear_regression, *lazy, **options)
    elif way == "rescale":
        unit = 10.0 ** rng.integers(-6, 7, X.shape[1])
        origin = rng.choice([0, 1e4], X.shape[1]) * options.get("intercept", True)
        post, new = (
            exact(linear_regression, (X + origin) * unit, y, **options),
            (new + origin) * unit,
        )
    else:
        post = exact(linear_regression, X, y.reshape(len(X), -1)[:, 0], **options)
        wanted = wanted.reshape(2, len(new), -1)[..., 0]
    gap = post.predict(new).interval(0.5)["y"] - wanted
    assert abs(gap / (wanted[1] - wanted[0])).max() < 1e-6


@pytest.mark.parametrize("noise", [1.0, 1e-6, 1e-12])
def test_the_default_is_least_squares_at_any_signal_to_noise_ratio(noise):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 3))
    y = X @ [1, 2, 3] + noise * rng.normal(size=40)
    found = exact(linear_regression, X, y).mean["noise_variance"]
    assert found == pytest.approx(least_squares(X, y)[1], rel=1e-14 / noise + 1e-12)


def test_a_perfect_fit_has_no_noise():
    post = exact(linear_regression, np.arange(8), 2 * np.arange(8))
    assert post.mean["w"] == pytest.approx([2], rel=1e-14)
    assert post.predict([100]).std["y"] < 1e-11


def test_rows_sorted_by_a_date_give_its_slope():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=36_000), np.repeat(20240101 + np.arange(3), 12_000)])
    y = X[:, 0] + 0.5 * (X[:, 1] - 20240101) + rng.normal(size=len(X))
    found = exact(linear_regression, X, y).predict().mean["y"]
    np.testing.assert_allclose(found, least_squares(X, y)[0], atol=1e-6)


@pytest.mark.parametrize("first", [1, 5])
def test_a_stream_from_a_few_rows_far_from_zero_ends_as_least_squares(first):
    rng = np.random.default_rng(0)
    X = np.column_stack([1.7e9 + np.arange(100), rng.normal(size=(100, 4))])
    y = 5e6 + (X - X[0]) @ [0.01, 1, 2, 3, 4] + 0.05 * rng.normal(size=100)
    post = exact(linear_regression, X[:first], y[:first])
    for row, value in zip(X[first:], y[first:], strict=True):
        post = post.update(row, value)
    fitted, variance = least_squares(X, y)
    np.testing.assert_allclose(post.predict(X).mean["y"], fitted, atol=1e-6, rtol=0)
    assert post.mean["noise_variance"] == pytest.approx(variance, rel=1e-5)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_an_empty_cell_is_unknown_and_leaves_the_others_their_degrees_of_freedom(form):
    def coded(cell):
        return np.hstack([np.eye(4)[cell // 4], np.eye(4)[cell % 4], np.eye(16)[cell]])

    rng, cell = np.random.default_rng(0), np.repeat(np.arange(15), 4)
    y = rng.normal(0, 3, 16)[cell] + rng.normal(size=60)
    means = y.reshape(15, 4).mean(1)
    post = exact(linear_regression, form(coded(cell)), y)
    new = post.predict(form(coded(np.arange(16))))
    np.testing.assert_allclose(new.mean["y"][:15], means, atol=1e-8)
    variance = ((y - means[cell]) ** 2).sum() / 45
    assert post.mean["noise_variance"] == pytest.approx(variance, rel=1e-9)
    np.testing.assert_allclose(new.std["y"][:15], np.sqrt(1.25 * variance), rtol=1e-6)
    assert new.std["y"][15] > 1e4


def test_a_difference_of_large_columns_is_redundant():
    start = 1.7e9 + np.random.default_rng(0).uniform(0, 1e6, 200).round()
    length = np.arange(200.0) % 7
    columns = np.column_stack([start, start + length, length, np.ones(200)])
    assert redundant_columns(columns, 3, len(columns))[0].tolist() == [False, False, True, False]


def test_a_large_sparse_design_gets_its_rank_without_going_dense():
    rng, levels = np.random.default_rng(0), 12_000
    group = rng.permutation(np.repeat(np.arange(levels), 3))
    X = sparse.csr_array((np.ones(len(group)), (np.arange(len(group)), group)))
    y = rng.normal(size=levels)[group] + rng.normal(size=len(group))
    means = np.bincount(group, y) / 3
    post = exact(linear_regression, X, y)
    variance = ((y - means[group]) ** 2).sum() / (2 * levels)
    assert post.mean["noise_variance"] == pytest.approx(variance, rel=1e-8)
    np.testing.assert_allclose(post.predict(X[:50]).mean["y"], means[group[:50]], atol=1e-6)


@pytest.mark.parametrize("shape", [(6, 9), (30, 4)])
@pytest.mark.parametrize("traced", [False, True])
def test_stock_numpyro_sees_the_prior_that_a_stream_ends_with(shape, traced):
    X, y, _ = problem(1, *shape, 2)
    y = np.nan_to_num(y)  # which stock NumPyro needs
    post = exact(linear_regression, X[:2], y[:2]).update(X[2:], y[2:])
    at = {site: x[0] for site, x in post.sample(1).items()}

    def density(X, y):
        return log_density(linear_regression, (X, y), {}, at)[0]

    with jax.enable_x64(True):
        stock = float((jax.jit(density) if traced else density)(X.copy(), y.copy()))
    z = np.append(at["w"], at["intercept"])
    assert post.solution.log_joint(z, at["noise_variance"]) == pytest.approx(stock, abs=1e-6)


def test_a_model_that_calls_linear_regression_streams_like_it():
    X, y, new = problem(0, 40, 4, 1)

    def squared(X, y=None):
        linear_regression(X**2, y)

    post = exact(squared, X[:3], y[:3]).update(X[3:], y[3:])
    wanted = exact(linear_regression, X**2, y).predict(new**2)
    np.testing.assert_allclose(post.predict(new).std["y"], wanted.std["y"], rtol=1e-9)


def test_a_default_prior_that_cannot_follow_the_rows_takes_no_more_of_them():
    X, y, _ = problem(0, 40, 4, 1)

    def with_a_guess(X, y):
        linear_regression(X, y, noise_scale=1.0)
        sample("z", dist.Normal(sample("guess", dist.Normal()), 1), obs=y)

    post = exact(with_a_guess, X[:5], y[:5])
    with pytest.raises(ValueError, match="cannot take the rows in parts"):
        post.update(X[5:], y[5:])


def test_the_default_prior_gives_no_bayes_factor_and_no_prior_draws():
    X, y, _ = problem(0, 40, 35, 1)
    fits = {"few": exact(linear_regression, X[:, :1], y), "many": exact(linear_regression, X, y)}
    assert compare(fits)["log_bayes_factor"].isna().all()
    assert all("prior" not in post.to_arviz(draws=10) for post in fits.values())


def test_prior_scale_is_in_the_datas_units_also_with_unknown_noise():
    rng = np.random.default_rng(0)
    x = rng.normal(size=30)
    y = 2 * x + 5 * rng.normal(size=30)
    with pytest.raises(NotConjugateError, match=r"(?s)relative_prior_scale.*fit\(\)"):
        exact(linear_regression, x, y, prior_scale=0.5)
    post = fit(linear_regression, x, y, prior_scale=0.5, intercept=False)
    w, sd = np.meshgrid(np.linspace(-3, 3, 301), np.linspace(2, 12, 301))
    logs = stats.norm.logpdf(y, w[..., None] * x, sd[..., None]).sum(-1) - 2 * w**2
    weights = np.exp(logs - logs.max())
    assert post.mean["w"][0] == pytest.approx(np.average(w, weights=weights), abs=0.03)
    assert post.mean["noise_variance"] == pytest.approx(
        np.average(sd**2, weights=weights), rel=0.03
    )


@pytest.mark.parametrize(
    "prior", [{"relative_prior_scale": 0.5}, {"relative_prior_precision": 4 * np.eye(4)}]
)
def test_a_relative_prior_counts_in_noise_sds(prior):
    X, y, _ = problem(0, 40, 4, 1)
    ridge = np.linalg.solve(X.T @ X + 4 * np.eye(4), X.T @ y)
    model = partial(linear_regression, intercept=False, **prior)
    for noise in (None, 30.0):
        np.testing.assert_allclose(exact(model, X, y, noise_scale=noise).mean["w"], ridge)
    with pytest.raises(ValueError, match="noise_scale has one for each row"):
        exact(model, X, y, noise_scale=np.ones(40))


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_two_summary_rows_give_the_defaults_of_all_the_rows(form, intercept):
    rng = np.random.default_rng(0)
    design, y = form(rng.normal(50, 2, (6, 9))), rng.normal(1e3, 1, (6, 2))
    y[2, 0] = np.nan
    rule = DefaultPrior(linear_regression, 9, (2,), intercept, False, "absolute")
    found = rule(summary_rows(intercept, design, y))
    wanted = rule(whitened_rows(intercept, design, y, 1.0))
    for field in set(wanted._fields) - {"scale"}:  # the user gave the scale
        np.testing.assert_allclose(getattr(found, field), getattr(wanted, field), rtol=1e-9)
