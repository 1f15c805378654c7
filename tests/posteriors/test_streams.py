"""`update`, `forget`, `predict` and leave-one-out, against fits from scratch."""

import pickle
from functools import partial

import jax.numpy as jnp
import networkx as nx
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import deterministic, plate, sample
from scipy import stats

from ppl_inference import exact
from ppl_models import GraphNormal, linear_regression

rng = np.random.default_rng(0)
X, GROUP, SD = rng.normal(size=(300, 3)), rng.integers(4, size=300), rng.uniform(0.5, 2, 300)
Y = X @ [1.0, -2.0, 0.5] + GROUP + rng.normal(size=300)
KNOWN = {"prior_scale": 2.0, "noise_scale": 1.0, "intercept": False}


def grouped(X, group, sd, y=None):
    noise = sample("variance", dist.InverseGamma(2, 2)) ** 0.5
    w = sample("w", dist.Normal(0, noise).expand([3]))
    u = sample("u", dist.Normal(0, 3 * noise).expand([4]))
    sample("balance", dist.Normal(u.sum(), noise), obs=0.0)
    deterministic("contrast", w[0] - w[1])
    with plate("rows", len(X)):
        sample("y", dist.Normal(deterministic("mu", X @ w + u[group]), noise * sd), obs=y)


def assert_same(found, wanted, tolerance=1e-9):
    for site in found.mean:
        assert abs((found.mean[site] - wanted.mean[site]) / wanted.std[site]).max() < tolerance
        np.testing.assert_allclose(found.std[site], wanted.std[site], rtol=tolerance)
    assert found.log_evidence == pytest.approx(wanted.log_evidence, rel=1e-10)


@settings(max_examples=10)
@given(st.lists(st.integers(5, 300), max_size=5))
def test_any_split_into_batches_counts_the_prior_once(cuts):
    first, *rest = zip(*(np.split(x, sorted(cuts)) for x in (X, GROUP, SD, Y)), strict=True)
    post = exact(grouped, *first).forget(1.0)
    for batch in rest:
        post = post.update(*batch)
    assert set(post.mean) == {"variance", "w", "u", "contrast"}
    assert_same(post, exact(grouped, X, GROUP, SD, Y))


def test_single_rows_with_groups_weights_and_gaps():
    y = np.where(np.arange(300) % 50 == 49, np.nan, Y)
    post = exact(grouped, X[:2], GROUP[:2], SD[:2], y[:2])
    for row in zip(X[2:], GROUP[2:], SD[2:], y[2:], strict=True):
        post = post.update(*row)
    assert_same(post, exact(grouped, X, GROUP, SD, y))
    with pytest.raises(IndexError, match="index 4 is out of range for 4 latent values"):
        post.update(X[0], np.int64(4), SD[0], Y[0])
    with pytest.raises(ValueError, match=r"scale of site 'y' is -1\.0"):
        post.update(X[0], GROUP[0], -1.0, Y[0])
    with pytest.raises(ValueError, match="X has nan at row 0, column 0"):
        post.update(X[0] * np.nan, GROUP[0], SD[0], Y[0])


@pytest.mark.parametrize("bend", [lambda x: 1e9 + x / 3, lambda x: x * x[:, :1], jnp.tanh, np.tanh])
def test_single_rows_through_any_transformation_of_the_data(bend):
    def model(X, y):
        observe(bend(X) @ weights(), 2 * y)

    post = exact(model, X[:9], Y[:9])
    for row in zip(X[9:20], Y[9:20], strict=True):
        post = post.update(*row)
    np.testing.assert_allclose(
        post.mean["w"],
        exact(model, X[:20], Y[:20]).mean["w"],
        rtol=1e-5 if bend(X).min() > 1e8 else 1e-11,
    )


@pytest.mark.slow
def test_a_hundred_thousand_rows_one_at_a_time_in_constant_memory():
    design = rng.normal(3, 1, (100_000, 5))
    y = design.sum(1) + rng.normal(size=100_000)
    post, largest = exact(linear_regression, design[:0], y[:0], **KNOWN), 0
    for number, (row, value) in enumerate(zip(design, y, strict=True)):
        post = post.update(row, value)
        if number % 997 == 0:
            largest = max(largest, len(pickle.dumps(post)))
    assert largest < 20_000
    assert_same(post, exact(linear_regression, design, y, **KNOWN))


@pytest.mark.parametrize("start", [0, 1, 2, 50])
def test_a_stream_under_default_priors_reaches_least_squares(start):
    design, y = X * [1e-2, 1, 1e4] + [0, 1e3, 0], Y * 1e3
    post, whole = (
        exact(linear_regression, design[:start], y[:start]).update(design[start:], y[start:]),
        exact(linear_regression, design, y),
    )
    assert abs((post.mean["w"] - whole.mean["w"]) / whole.std["w"]).max() < 1e-3
    np.testing.assert_allclose(post.std["w"], whole.std["w"], rtol=0.01)


def test_forgetting_is_a_weight_on_the_old_rows():
    post = exact(linear_regression, X[:100], Y[:100], **KNOWN).forget(0.25).update(X[100:], Y[100:])
    wanted = exact(
        linear_regression, X, Y, **KNOWN | {"noise_scale": np.repeat([2.0, 1.0], [100, 200])}
    )
    np.testing.assert_allclose(post.mean["w"], wanted.mean["w"], rtol=1e-12)
    np.testing.assert_allclose(post.cov("w"), wanted.cov("w"), rtol=1e-11)
    with pytest.raises(ValueError, match=r"factor is 1\.5"):
        post.forget(1.5)


def test_forgetting_before_any_data_leaves_the_prior():
    nothing = np.zeros((0, 2)), np.zeros(0)
    post = exact(linear_regression, *nothing, **KNOWN).forget(0.9).update(*nothing).forget(0.9)
    assert (post.mean["w"].tolist(), post.std["w"].tolist()) == ([0, 0], [2, 2])
    assert post.log_evidence == pytest.approx(0, abs=1e-14)


def test_a_dead_column_returns_to_its_prior_under_forgetting():
    post = exact(linear_regression, [[1, 1]], [3], **KNOWN | {"prior_scale": 1.0})
    for _ in range(10_000):
        post = post.forget(0.9).update([1, 0], 1)
    np.testing.assert_allclose(post.mean["w"], [0.9090909090909091, 0], atol=1e-12)
    np.testing.assert_allclose(post.std["w"], [0.3015113445777636, 1], rtol=1e-12)


def test_a_posterior_is_immutable_and_survives_pickling():
    design = X[:200].copy()
    first = exact(linear_regression, design, Y[:200])
    design[:] = 0
    before = first.mean["w"].copy()
    later = pickle.loads(pickle.dumps(first.update(X[200:250], Y[200:250]))).update(
        X[250:], Y[250:]
    )
    assert_same(later, first.update(X[200:], Y[200:]))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(first)).mean["w"], before)
    np.testing.assert_allclose(first.predict().mean["y"], first.predict(X[:200]).mean["y"])
    with pytest.raises(ValueError, match="read-only"):
        first.mean["w"][0] = 1


def test_what_needs_the_rows_says_so_or_takes_them_again():
    post = exact(linear_regression, X[:9], Y[:9], **KNOWN).update(X[9:], Y[9:])
    with pytest.raises(ValueError, match="needs the rows"):
        post.loo()
    assert post.loo(X, Y).elpd == pytest.approx(exact(linear_regression, X, Y, **KNOWN).loo().elpd)
    with pytest.raises(ValueError, match="not the 300 that were fitted"):
        post.loo(X, Y[::-1])


def observe(mean, y):
    sample("y", dist.Normal(mean), obs=y)


def weights():
    return sample("w", dist.Normal().expand([3]))


BATCH_BOUND = {
    "centred": lambda X, y=None: observe((X - X.mean(0)) @ weights(), y),
    "scaled by the largest": lambda X, y=None: observe(X / abs(X).max() @ weights(), y),
    "trend": lambda X, y=None: observe(
        X @ weights() + sample("t", dist.Normal()) * np.arange(len(X)), y
    ),
    "row effects": lambda X, y=None: observe(
        X @ weights() + sample("u", dist.Normal().expand([len(X)])), y
    ),
    "coupled rows": lambda X, y=None: sample(
        "y", dist.MultivariateNormal(X @ weights(), X @ X.T + np.eye(len(X))), obs=y
    ),
}


@pytest.mark.parametrize("name", BATCH_BOUND)
@pytest.mark.parametrize("new", [slice(150, 151), slice(150, 160), slice(150, 300)])
def test_a_model_that_is_bound_to_its_batch_refuses_new_rows(name, new):
    post, said = (
        exact(BATCH_BOUND[name], X[:150], Y[:150]),
        "other rows|one batch|not independent rows",
    )
    with pytest.raises(ValueError, match=said):
        post.predict(X[new])
    with pytest.raises(ValueError, match=said):
        post.update(X[new], Y[new])
    np.testing.assert_allclose(post.predict(X[:150]).mean["y"], post.predict().mean["y"])


def test_standardised_observations_can_be_predicted_but_not_updated():
    post = exact(
        lambda X, y=None: observe(X @ weights(), None if y is None else y - y.mean()),
        X[:50],
        Y[:50],
    )
    np.testing.assert_allclose(post.predict(X[50:]).mean["y"], X[50:] @ post.mean["w"])
    with pytest.raises(ValueError, match="other rows"):
        post.update(X[50:], Y[50:])


def test_another_signal_on_the_same_graph_updates_the_same_field():
    def model(laplacian, y):
        observe(sample("f", GraphNormal(laplacian)), y)

    laplacian = nx.laplacian_matrix(nx.path_graph(5))
    assert_same(
        exact(model, laplacian, Y[:5]).update(y=Y[5:10]),
        exact(model, laplacian, Y[:10].reshape(2, 5)),
    )


def test_predictions_cover_deterministic_sites_and_draws_agree():
    post = exact(grouped, X, GROUP, SD, Y)
    new = post.predict(X[:3], GROUP[:3], SD[:3])
    np.testing.assert_allclose(new.std["mu"], post.std["mu"][:3], rtol=1e-12)
    np.testing.assert_allclose(
        new.std["y"] ** 2, new.std["mu"] ** 2 + SD[:3] ** 2 * post.mean["variance"], rtol=1e-12
    )
    draws, (low, high) = new.sample(20_000)["y"], new.interval(0.5)["y"]
    np.testing.assert_allclose(((low < draws) & (draws < high)).mean(0), 0.5, atol=0.015)
    with pytest.raises(ValueError, match="X has nan at row 1"):
        post.predict(X[:3] * [[1], [np.nan], [1]], GROUP[:3], SD[:3])


def test_a_later_call_may_change_a_setting():
    post = exact(linear_regression, X[:100], Y[:100], **KNOWN).update(
        X[100:], Y[100:], noise_scale=3.0
    )
    assert_same(
        post,
        exact(
            linear_regression, X, Y, **KNOWN | {"noise_scale": np.repeat([1.0, 3.0], [100, 200])}
        ),
    )


def test_predicting_before_each_update_matches_fits_from_scratch():
    post = exact(grouped, X[:20], GROUP[:20], SD[:20], Y[:20])
    for i in range(20, 26):
        found = post.predict(X[i], GROUP[i], SD[i])
        wanted = exact(grouped, X[:i], GROUP[:i], SD[:i], Y[:i]).predict(X[i], GROUP[i], SD[i])
        np.testing.assert_allclose(found.interval()["y"], wanted.interval()["y"], rtol=1e-10)
        post = post.update(X[i], GROUP[i], SD[i], Y[i])
    with pytest.raises(ValueError, match="X has nan at row 0"):
        post.predict(X[0] * np.nan, GROUP[0], SD[0])


def test_no_second_observed_site_is_dropped_from_an_update():
    def model(y, total, spread=1.0):
        level = sample("level", dist.Normal())
        observe(level, y)
        sample("total", dist.Normal(level), obs=total)
        sample("anchor", dist.Normal(level, spread), obs=0.5)

    post = exact(model, [1.0, 2.0], 3).update([4.0], 5)
    assert post.mean["level"] == pytest.approx(15.5 / 7)
    with pytest.raises(ValueError, match="'anchor' was counted with the prior"):
        post.update([4.0], 5, 2.0)


def test_a_setting_that_equals_the_observation_still_carries_over():
    def model(y, noise=1.0):
        sample("y", dist.Normal(sample("level", dist.Normal()), noise), obs=y)

    assert exact(model, 2.0, noise=2.0).update(3.0).std["level"] ** -2 == pytest.approx(1.5)


def test_omitted_row_noise_is_asked_for():
    with pytest.raises(ValueError, match="Pass noise_scale for the new rows"):
        exact(linear_regression, X, Y, noise_scale=SD).predict(X[:3])


def in_pairs(X, y):
    means = (X @ weights())[:, None] * np.array([1.0, -1.0])
    sample("y", dist.MultivariateNormal(means, np.array([[1.0, 0.6], [0.6, 2.0]])), obs=y)


def fixed_prior(X, y, noise):
    sd = noise or sample("variance", dist.InverseGamma(2, 1)) ** 0.5
    sample(
        "y", dist.Normal(X @ sample("w", dist.Normal(0, 1e4 * sd).expand([X.shape[1]])), sd), obs=y
    )


LONE = np.column_stack([X[:20], np.arange(20) == 3, np.where(np.arange(20) == 5, 1e6, X[20:40, 0])])


@pytest.mark.parametrize(
    ("model", "design", "y"),
    [
        (partial(fixed_prior, noise=0.7), LONE, Y[:20]),
        (partial(fixed_prior, noise=None), LONE, Y[:20]),
        (partial(fixed_prior, noise=None), X[:20], Y[:20] + 1e6 * (np.arange(20) == 2)),
        (partial(fixed_prior, noise=1e-3), X[:60].reshape(6, 30), Y[:6]),
        (in_pairs, X[:10], Y[:20].reshape(10, 2)),
    ],
)
def test_leave_one_out_matches_refitting_also_at_leverage_near_one(model, design, y):
    post = exact(model, design, y)
    found = post.solution.leave_one_out(post.call)
    for i in range(len(y)):
        refit = exact(model, np.delete(design, i, 0), np.delete(y, i, 0))
        assert found.elpd[i] == pytest.approx(post.log_evidence - refit.log_evidence, abs=1e-8)
        if y.ndim == 1:
            new, df = refit.predict(design[i]), 2 * refit.solution.solved.a[0]
            z = (y[i] - new.mean["y"][0]) / new.std["y"][0]
            assert found.pit[i] == pytest.approx(stats.t.cdf(z / np.sqrt(1 - 2 / df), df), abs=1e-8)


def test_a_row_that_alone_determines_a_flat_coefficient_cannot_be_predicted():
    post = exact(linear_regression, LONE, Y[:20], prior_scale=np.inf, noise_scale=1.0)
    elpd = post.solution.leave_one_out(post.call).elpd
    assert elpd[3] == -np.inf
    assert np.isfinite(np.delete(elpd, 3)).all()


def test_handlers_scale_by_batch_size_is_refused():
    def model(X, y):
        w = weights()
        with numpyro.handlers.scale(scale=100 / len(y)):
            observe(X @ w, y)

    with pytest.raises(ValueError, match="other rows"):
        exact(model, X[:50], Y[:50]).update(X[50:60], Y[50:60])
