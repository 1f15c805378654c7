"""Conjugate regression: certified digits, defaults, unknown noise and awkward input."""

import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import sample
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from oracle import by_mpmath
from scipy import integrate, sparse, stats

from ppl_inference import ImproperPosteriorError, exact
from ppl_inference.linalg.dense import triangularize
from ppl_models import linear_regression

rng = np.random.default_rng(0)
X = rng.normal(size=(40, 3))
Y = X @ [1.0, -2.0, 0.5] + 3 + rng.normal(size=40)
FRAME = pd.DataFrame(X, columns=["age", "dose", "mass"])
NIST = {"Filip": 7, "Wampler5": 5.5, "Wampler4": 7.5} | dict.fromkeys(
    ["Longley", "NoInt1", "NoInt2", "Norris", "Pontius", "Wampler1", "Wampler2", "Wampler3"], 8.5
)


def nist(shared, name):
    certified = json.loads((shared / "nist" / "certified.json").read_text())[name]
    table = np.loadtxt(shared / "nist" / f"{name}.csv", delimiter=",", skiprows=1)
    ones = np.ones((len(table), 1))
    design = (
        np.hstack([ones, table[:, 1:]])
        if name == "Longley"
        else table[:, 1:] ** certified["powers"]
    )
    return design, table[:, 0], *(np.array(certified[key], float) for key in ("estimate", "sd"))


@pytest.mark.parametrize("name", NIST)
def test_certified_digits_in_one_batch_and_row_by_row(shared, name):
    design, y, estimate, _ = nist(shared, name)
    flat = {"prior_scale": np.inf, "noise_scale": 1.0, "intercept": False}
    stream = exact(linear_regression, design[:0], y[:0], **flat)
    for row, value in zip(design, y, strict=True):
        stream = stream.update(row, value)
    for post, digits in [
        (exact(linear_regression, design, y, **flat), NIST[name]),
        (stream, NIST[name] - 1),
    ]:
        assert abs(post.mean["w"] / estimate - 1).max() <= 10.0**-digits


@pytest.mark.parametrize("name", ["Norris", "Pontius"])
def test_defaults_give_least_squares_where_the_fit_is_nearly_perfect(shared, name):
    design, y, estimate, sd = nist(shared, name)
    post = exact(linear_regression, design[:, 1:], y)
    assert abs((np.append(post.mean["intercept"], post.mean["w"]) - estimate) / sd).max() < 1e-4
    np.testing.assert_allclose(np.append(post.std["intercept"], post.std["w"]), sd, rtol=1e-3)


@pytest.mark.parametrize(("rows", "columns"), [(8, 2), (30, 15), (20, 60)])
@pytest.mark.slow
def test_default_intervals_cover_with_few_rows_to_spare(rows, columns):
    rng, hits = np.random.default_rng(1), []
    for _ in range(80):
        design = rng.normal(size=(rows + 40, columns))
        y = design @ rng.normal(size=columns) + rng.normal(size=len(design))
        low, high = (
            exact(linear_regression, design[:rows], y[:rows])
            .predict(design[rows:])
            .interval(0.9)["y"]
        )
        hits.append((low < y[rows:]) & (y[rows:] < high))
    assert 0.85 < np.mean(hits) < 0.95


@settings(max_examples=15)
@given(
    st.integers(-8, 8),
    st.sampled_from([0.0, 1e3, -1e6]),
    st.integers(-6, 6),
    st.sampled_from([4, 40]),
    st.booleans(),
)
def test_units_and_origins_change_no_prediction(x_power, origin, y_power, rows, known):
    moved, unit = (X + np.array([origin, 0, 0])) * [10.0**x_power, 1, 1], 10.0**y_power
    plain = exact(
        linear_regression, X[:rows], Y[:rows], noise_scale=1.0 if known else None
    ).predict(X)
    other = exact(
        linear_regression, moved[:rows], (Y[:rows] + 7) * unit, noise_scale=unit if known else None
    ).predict(moved)
    np.testing.assert_allclose(other.mean["y"] / unit - 7, plain.mean["y"], atol=1e-7)
    np.testing.assert_allclose(other.std["y"] / unit, plain.std["y"], rtol=1e-7)


def test_defaults_take_redundant_and_constant_columns():
    padded = np.column_stack([X, X[:, 0] + X[:, 1], np.ones(40), np.zeros(40)])
    found, wanted = (
        exact(linear_regression, padded, Y).predict(padded),
        exact(linear_regression, X, Y).predict(X),
    )
    np.testing.assert_allclose(found.mean["y"], wanted.mean["y"], atol=1e-7)
    np.testing.assert_allclose(found.std["y"], wanted.std["y"], rtol=0.05)


def by_variance(X, y=None):
    variance = sample("s", dist.InverseGamma(3.0, 2.0))
    w = sample("w", dist.MultivariateNormal(np.ones(3), variance * 4 * np.eye(3)))
    sample("y", dist.Normal(X @ w, variance**0.5), obs=y)


def by_precision(X, y=None):
    precision = sample("s", dist.Gamma(3.0, 2.0))
    w = sample("w", dist.Normal(np.ones(3), 2 / jnp.sqrt(precision)))
    sample("y", dist.Normal(X @ w, jax.lax.rsqrt(precision)), obs=y)


@pytest.mark.parametrize("model", [by_variance, by_precision])
def test_unknown_noise_matches_the_multivariate_t(model):
    post = exact(model, X[:30], Y[:30])
    shape = (np.eye(40) + 4 * X @ X.T) * 2 / 3

    def joint(n, y):
        return stats.multivariate_t(X[:n].sum(1), shape[:n, :n], df=6).logpdf(y)

    assert post.log_evidence == pytest.approx(joint(30, Y[:30]), abs=1e-9)
    mean, cov, _ = by_mpmath(np.ones(3), 4 * np.eye(3), X[:30], np.eye(30), Y[:30])
    rate = 2 + (((Y - X @ mean)[:30] ** 2).sum() + ((mean - 1) ** 2).sum() / 4) / 2
    noise = (
        stats.invgamma(18, scale=rate) if model is by_variance else stats.gamma(18, scale=1 / rate)
    )
    np.testing.assert_allclose(post.mean["w"], mean, rtol=1e-10)
    np.testing.assert_allclose(post.cov("w"), cov * rate / 17, rtol=1e-10)
    assert (post.mean["s"], post.std["s"]) == pytest.approx((noise.mean(), noise.std()), rel=1e-10)

    low, high = post.predict(X[30]).interval(0.8)["y"][:, 0]
    inside = integrate.quad(
        lambda v: np.exp(joint(31, np.append(Y[:30], v)) - post.log_evidence), low, high
    )
    assert inside[0] == pytest.approx(0.8, abs=1e-8)
    draws = post.sample(20_000)
    assert stats.kstest(draws["s"], noise.cdf).pvalue > 0.01
    assert (
        stats.kstest(
            draws["w"][:, 0], stats.t(36, mean[0], (cov[0, 0] * rate / 18) ** 0.5).cdf
        ).pvalue
        > 0.01
    )


def test_the_default_evidence_is_the_integral_of_the_models_density():
    post = exact(linear_regression, X, Y)
    at = {site: np.array(post.mean[site]) for site in post.mean}
    with jax.enable_x64(True):
        joint = float(
            numpyro.infer.util.log_density(linear_regression, (X.copy(), Y.copy()), {}, at)[0]
        )
    variance = at["noise_variance"]
    given = stats.multivariate_normal(cov=post.solution.cov(["w", "intercept"])).logpdf(np.zeros(4))
    assert post.log_evidence == pytest.approx(
        joint - given - post.solution.marginal("noise_variance").logpdf(variance), abs=1e-8
    )


@pytest.mark.parametrize("noise", [None, np.linspace(1, 2, 400)])
def test_several_outputs_share_a_factor_and_match_separate_fits(noise):
    design = rng.normal(size=(400, 20))
    outputs = (design @ rng.normal(size=(20, 3)) + rng.normal(size=(400, 3))) * [1, 1e4, 1e-3]
    options = {} if noise is None else {"noise_scale": noise, "prior_scale": np.inf}
    post = exact(linear_regression, design, outputs, **options)
    single = [exact(linear_regression, design, y, **options) for y in outputs.T]
    assert "one factorisation for 3 outputs" in post.method
    assert post.log_evidence == pytest.approx(sum(p.log_evidence for p in single), rel=1e-10)
    new = {} if noise is None else {"noise_scale": 1.0}
    for k, alone in enumerate(single):
        for site in alone.mean:
            np.testing.assert_allclose(post.mean[site][..., k], alone.mean[site], rtol=1e-8)
            np.testing.assert_allclose(post.std[site][..., k], alone.std[site], rtol=1e-8)
        found, wanted = (p.predict(design[:5], **new).interval()["y"] for p in (post, alone))
        np.testing.assert_allclose(found[..., k], wanted, rtol=1e-8)


@pytest.mark.parametrize(("offset", "noise"), [(0, 1.0), (0, 1e-6), (10, 1e-3), (1e7, 1.0)])
def test_tall_data_keep_their_digits_on_every_route(offset, noise):
    design = np.column_stack([np.ones(20_000), rng.normal(offset, 1, (20_000, 9))])
    y = (design - np.append(0, np.full(9, offset))) @ np.arange(10.0) + noise * rng.normal(
        size=20_000
    )
    # Taking the offset out is exact, and leaves a problem that any method solves.
    factor = np.linalg.qr(
        np.column_stack([design - np.append(0, np.full(9, offset)), y]) / noise, "r"
    )
    post = exact(
        linear_regression, design, y, prior_scale=np.inf, noise_scale=noise, intercept=False
    )
    gap = post.mean["w"][1:] - np.linalg.solve(factor[:-1, :-1], factor[:-1, -1])[1:]
    assert abs(gap / post.std["w"][1:]).max() < 1e-5
    np.testing.assert_allclose(
        post.std["w"][1:], np.linalg.norm(np.linalg.inv(factor[:-1, :-1]), axis=1)[1:], rtol=1e-8
    )
    evidence = (
        -(factor[-1, -1] ** 2) / 2
        - np.log(abs(np.diag(factor)[:-1])).sum()
        - 19_990 * np.log(2 * np.pi) / 2
    )
    assert post.log_evidence == pytest.approx(evidence - 20_000 * np.log(noise), abs=1e-4)


@settings(max_examples=30)
@given(st.integers(0, 3000), st.integers(1, 40), st.integers(0, 12))
def test_a_triangular_factor_has_the_gram_matrix_of_its_rows(rows, columns, spread):
    matrix = np.random.default_rng(rows).normal(size=(rows, columns)) * np.logspace(
        0, spread, columns
    )
    factor, norms = triangularize(matrix), np.linalg.norm(matrix, axis=0) + 1e-100
    assert not np.tril(factor, -1).any()
    assert abs((factor.T @ factor - matrix.T @ matrix) / np.outer(norms, norms)).max() < 1e-13


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_one_tall_matrix_may_multiply_two_sites(order):
    design, y = rng.normal(size=(9000, 8)), rng.normal(size=9000)

    def model(X):
        sites = {name: sample(name, dist.Normal().expand([8])) for name in order}
        sample("y", dist.Normal(X @ sites["a"] + X**2 @ sites["b"], 2.0), obs=y)

    joined = np.hstack([design, design**2]) / 2
    wanted = np.linalg.solve(joined.T @ joined + np.eye(16), joined.T @ y / 2)
    post = exact(model, design)
    np.testing.assert_allclose(np.append(post.mean["a"], post.mean["b"]), wanted, rtol=1e-9)


def test_a_predictor_far_from_the_origin():
    design = np.column_stack([np.ones(6), 1.7e9 + 3600 * np.arange(6)])
    y = [4.1, 4.9, 6.2, 6.8, 8.1, 9.0]
    post = exact(linear_regression, design, y, prior_scale=1e6, noise_scale=0.25, intercept=False)
    np.testing.assert_allclose(
        post.mean["w"], [-467798.0037517865, 0.00027517767283494264], rtol=1e-9
    )
    cov = [
        [795781186.1055875, -0.46810410185780144],
        [-0.46810410185780144, 2.7535389627808226e-10],
    ]
    np.testing.assert_allclose(post.cov("w"), cov, rtol=1e-9)
    assert post.log_evidence == pytest.approx(-39.081427799454694, abs=1e-8)
    new = post.predict([[1, 1700009000.0], [1, 0]])
    np.testing.assert_allclose(new.mean["y"], [6.5166666715395625, -467798.0037517865], rtol=1e-9)
    np.testing.assert_allclose(new.std["y"], [0.27003086243366065, 28209.593867478623], rtol=1e-9)


def test_scales_are_standard_deviations():
    post = exact(
        linear_regression,
        [[1], [2], [-1]],
        [7, 11, -4],
        prior_scale=3,
        noise_scale=5,
        intercept=False,
    )
    new = post.predict([[4]])
    found = [
        post.mean["w"][0],
        post.std["w"][0],
        post.log_evidence,
        new.mean["y"][0],
        new.std["y"][0],
    ]
    wanted = [
        3.759493670886076,
        1.6876318513890358,
        -9.39914952793092,
        15.037974683544304,
        8.400572614599826,
    ]
    assert found == pytest.approx(wanted, rel=1e-13)


@pytest.mark.parametrize("noise", [None, 5e4])
def test_a_prior_that_overwhelms_the_data_warns(noise):
    dollars = 128_742 * X[:, 1] + 5e4 * rng.normal(size=40)
    with pytest.warns(UserWarning, match=r"overwhelms the data on w\[dose\]"):
        prior = {"prior_scale": 1.0} if noise else {"relative_prior_scale": 1e-5}
        post = exact(linear_regression, FRAME, dollars, noise_scale=noise, **prior)
    assert abs(post.mean["w"][1]) < 1
    with warnings.catch_warnings(action="error"):
        assert exact(linear_regression, FRAME, dollars, noise_scale=noise).mean["w"][1] > 1e5
        exact(linear_regression, FRAME, Y, prior_scale=0.3, noise_scale=1.0)


def own(X, y=None):
    w = sample("w", dist.Normal(0, 10).expand([X.shape[1]]))
    sample("y", dist.Normal(X @ w + sample("b", dist.Normal(0, 10)), 1.0), obs=y)


WHOLE = np.round(10 * X)
FORMS = {
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "integers": lambda x, y: (x.astype(np.int8), y),
    "float32": lambda x, y: (jnp.asarray(x, jnp.float32), y),
    "fortran": lambda x, y: (np.asfortranarray(x), np.ma.masked_array(y)),
    "pandas": lambda x, y: (pd.DataFrame(x).astype({0: "Int64", 1: "float32"}), pd.Series(y)),
    "polars": lambda x, y: (pl.DataFrame(x).with_columns(pl.nth(0).cast(pl.Int32)), pl.Series(y)),
    "sparse": lambda x, y: (sparse.csc_matrix(x), y),
}


@pytest.mark.parametrize("model", [linear_regression, own])
@pytest.mark.parametrize("form", FORMS)
def test_ordinary_input_gives_what_clean_arrays_give(model, form):
    design, y = FORMS[form](WHOLE, Y)
    post, clean = exact(model, design, y), exact(model, WHOLE, Y)
    np.testing.assert_allclose(post.mean["w"], clean.mean["w"], rtol=1e-11)
    np.testing.assert_allclose(post.predict(design).std["y"], clean.predict().std["y"], rtol=1e-11)
    np.testing.assert_allclose(
        post.update(design, y).std["w"], clean.update(WHOLE, Y).std["w"], rtol=1e-11
    )


@pytest.mark.parametrize("model", [linear_regression, own])
@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame])
def test_columns_are_labelled_and_matched_by_name(model, library):
    columns = FRAME.to_dict("list")
    post = exact(model, library(columns), Y)
    assert list(post.summary().filter(like="w[", axis=0).index) == ["w[age]", "w[dose]", "w[mass]"]
    shuffled = library({"note": ["x"] * 40} | dict(reversed(columns.items())))
    np.testing.assert_allclose(
        post.predict(shuffled).mean["y"], post.predict().mean["y"], rtol=1e-12
    )
    np.testing.assert_allclose(
        post.update(shuffled, Y).mean["w"], post.update(X, Y).mean["w"], rtol=1e-12
    )
    for row in (FRAME.iloc[3, ::-1], FRAME.iloc[3, ::-1].to_dict()):
        assert post.predict(row).mean["y"] == pytest.approx(post.predict().mean["y"][3:4])
    with pytest.raises(ValueError, match="X lacks the column 'dose'"):
        post.predict(library({"age": [1.0], "mass": [2.0]}))


def test_a_model_may_read_its_frame_by_column():
    def model(table):
        w = sample("w", dist.Normal(0, 10).expand([2]))
        sample(
            "y",
            dist.Normal(w[0] * table["age"].values + w[1] * table.dose.values),
            obs=table["y"].values,
        )

    table = FRAME.assign(y=Y, note="text")
    post = exact(model, table[:25]).update(table[25:].iloc[:, ::-1])
    wanted = exact(linear_regression, X[:, :2], Y, prior_scale=10, noise_scale=1, intercept=False)
    np.testing.assert_allclose(post.mean["w"], wanted.mean["w"], rtol=1e-12)


@pytest.mark.parametrize("model", [linear_regression, own])
def test_a_nan_in_y_is_a_missing_observation(model):
    gaps = np.arange(40) % 4 == 0
    post, kept = exact(model, X, np.where(gaps, np.nan, Y)), exact(model, X[~gaps], Y[~gaps])
    np.testing.assert_allclose(post.predict().std["y"], kept.predict(X).std["y"], rtol=1e-8)
    np.testing.assert_allclose(post.mean["w"], kept.mean["w"], rtol=1e-8)


def spoilt(value):
    return FRAME.mask((FRAME.index == 7)[:, None] & (FRAME.columns == "dose"), value)


@pytest.mark.parametrize("model", [linear_regression, own])
@pytest.mark.parametrize(
    ("design", "y", "said"),
    [
        (spoilt(np.nan), Y, "X has nan at row 7, column 'dose'"),
        (spoilt(np.inf), Y, "X has inf at row 7, column 'dose'"),
        (X, np.where(np.arange(40) == 2, -np.inf, Y), "y has -inf at row 2"),
        (FRAME.assign(site="a"), Y, "column 'site' of X holds String"),
        (FRAME.assign(day=pd.Timestamp(0)), Y, "column 'day' of X holds Datetime"),
        (X, Y[1:], r"\(39,\).*40"),
        (FRAME, pd.Series(Y).sort_values(), "X and y have different row labels"),
    ],
)
def test_bad_data_are_named(model, design, y, said):
    with pytest.raises(ValueError, match=said):
        exact(model, design, y)


def test_a_column_vector_never_broadcasts():
    with pytest.raises(ValueError, match=r"'y' observes values of shape \(40, 1\).*40 times"):
        exact(own, X, Y[:, None])
    found = exact(linear_regression, X, Y[:, None]).mean["w"]
    np.testing.assert_allclose(found[:, 0], exact(linear_regression, X, Y).mean["w"], rtol=1e-12)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (
            {"noise_scale": 2 * np.eye(3)},
            r"noise_scale has shape \(3, 3\); wanted a scalar or \(3,\)",
        ),
        ({"noise_scale": [1, 0, 1]}, "noise_scale is not positive at position 1"),
        ({"prior_scale": [1, 2, 3]}, r"prior_scale has shape \(3,\)"),
        (
            {"prior_precision": [[1, 2], [2, 1]]},
            "prior_precision is not symmetric positive definite",
        ),
        ({"prior_precision": 1, "prior_scale": 1}, "not both"),
    ],
)
def test_bad_settings_are_named(options, said):
    with pytest.raises(ValueError, match=said):
        exact(linear_regression, [[1, 0], [1, 1], [1, 3]], [1, 2, 2.5], **options)


def test_too_few_rows_for_the_noise_say_how_many_are_needed():
    with pytest.raises(ImproperPosteriorError, match="needs 1 more rows"):
        exact(linear_regression, X[:4], Y[:4], prior_scale=np.inf).forget(0.9).mean["w"]


@pytest.mark.slow
def test_stock_numpyro_accepts_the_model():
    key = jax.random.key(0)
    mcmc = MCMC(NUTS(linear_regression), num_warmup=300, num_samples=1000, progress_bar=False)
    mcmc.run(key, FRAME, Y)
    post, draws = exact(linear_regression, X, Y), mcmc.get_samples()
    for site in post.mean:
        assert abs((draws[site].mean(0) - post.mean[site]) / post.std[site]).max() < 0.2
    assert Predictive(linear_regression, draws)(key, X[:5])["y"].shape == (1000, 5)
    assert np.isfinite(Predictive(linear_regression, num_samples=20)(key, X)["y"]).all()
    svi = SVI(
        linear_regression,
        guide := AutoNormal(linear_regression),
        numpyro.optim.Adam(0.02),
        Trace_ELBO(8),
    )
    found = guide.median(svi.run(key, 2000, X, Y, progress_bar=False).params)
    np.testing.assert_allclose(found["w"], post.mean["w"], atol=0.15)
    assert "noise_variance -> y" in numpyro.render_model(linear_regression, (X, Y)).source
