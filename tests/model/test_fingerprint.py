"""A result gives the answers of the model that was fitted, or says that the model has changed."""

import os
import pickle
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, handlers, sample

from ppl_inference import compare, cross_check, exact, fit, nuts

rng = np.random.default_rng(0)
X = rng.uniform(0.2, 3, 300)
Y = X**2 + 0.2 * rng.normal(size=300)
POWER, SETTINGS = 2, SimpleNamespace(power=1, factor=1)
CHANGED = "the model has changed"


def feature(x):
    return x**POWER


def model(x, y=None, noise=0.2):
    w = sample("w", dist.Normal(0, 5))
    deterministic("double", 2 * w * SETTINGS.factor)
    mean = w * feature(x) ** SETTINGS.power * float(os.environ.get("GAIN", 1))
    sample("y", dist.Normal(mean, noise or sample("noise", dist.HalfNormal(1))), obs=y)


@pytest.fixture
def rebind(monkeypatch):
    return lambda power: monkeypatch.setitem(globals(), "POWER", power)


def test_models_from_a_loop_keep_their_own_value_of_its_variable():
    posts, wanted = {}, {}
    for power in (1, 2, 3):

        def looped(x, y=None):
            sample("y", dist.Normal(sample("w", dist.Normal(0, 5)) * x**power, 1), obs=y)  # noqa: B023

        posts[power], wanted[power] = exact(looped, X, Y), exact(looped, X, Y).loo().elpd
    assert compare(posts)["elpd"].to_dict() == pytest.approx(wanted)
    assert posts[2].predict([2.0]).mean["y"] == pytest.approx([4], abs=0.05)


@pytest.mark.parametrize("noise", [0.2, None])
def test_a_global_that_a_helper_reads_keeps_its_fitted_value(noise, rebind):
    post = fit(model, X, Y, noise=noise)
    pending = post.predict([2.0])
    rebind(3)
    assert pending.sample(500)["y"].mean() == pytest.approx(4, abs=0.05)
    assert post.predict([3.0]).mean["y"] == pytest.approx([9], abs=0.05)


USES = {
    "loo": lambda post: post.loo(),
    "predict": lambda post: post.predict(X[:3]).mean["y"],
    "fitted": lambda post: post.predict().mean["y"],
    "update": lambda post: post.update(X[:3], Y[:3]),
    "deterministic": lambda post: post.mean["double"],
    "sample": lambda post: post.sample(3),
    "summary": lambda post: post.summary(),
    "to_arviz": lambda post: post.to_arviz(),
    "cross_check": cross_check,
}


@pytest.mark.parametrize("use", USES)
def test_a_change_in_place_is_an_error(use, monkeypatch):
    post = exact(model, X, Y)
    monkeypatch.setattr(SETTINGS, "power", 1.0001)
    with pytest.raises(ValueError, match=f"{CHANGED} since the fit, at site 'y'"):
        USES[use](post)


@pytest.mark.parametrize("change", ["deterministic", "environment", "failure"])
def test_other_changes_are_errors_until_they_are_undone(change, monkeypatch):
    post = exact(model, X[:200], Y[:200]).update(X[200:], Y[200:])
    with monkeypatch.context() as patch:
        if change == "deterministic":
            patch.setattr(SETTINGS, "factor", 3)
        else:
            patch.setenv("GAIN", "2" if change == "environment" else "two")
        with pytest.raises(ValueError, match=CHANGED):
            post.predict([2.0]).mean["y"]
    assert post.predict([2.0]).mean["y"] == pytest.approx([4], abs=0.05)


LIMITS, TABLE = {"cap": 5.0, "verbose": False}, np.ones(2)


def capped(x, y=None):
    slope = sample("w", dist.Normal(0, 5)) * jnp.where(x > 4, TABLE[1], TABLE[0])
    sample("y", dist.Normal(slope * np.minimum(x, LIMITS["cap"]), 1), obs=y)


@pytest.mark.parametrize("reopened", [False, True])
def test_a_change_that_shows_only_on_new_rows_is_named(reopened, monkeypatch):
    post = exact(capped, X, Y).update(X, Y)
    wanted = post.predict([9.0]).mean["y"]
    post = pickle.loads(pickle.dumps(post)) if reopened else post
    monkeypatch.setitem(LIMITS, "verbose", True)
    assert post.predict([9.0]).mean["y"] == wanted
    with monkeypatch.context() as patch:
        patch.setitem(LIMITS, "cap", 8.0)
        with pytest.raises(ValueError, match=rf"{CHANGED}.*LIMITS.*'cap'"):
            post.predict([9.0, 9.0])
    TABLE[1] = 2
    with pytest.raises(ValueError, match=f"{CHANGED}.*TABLE"):
        post.update([9.0], [1.0])
    TABLE[1] = 1


def test_what_the_model_itself_records_is_no_change():
    log = {"runs": 0, "rows": []}

    def recording(x, y=None):
        log["runs"] += 1
        log["rows"].append(len(x))
        model(x, y)

    post = exact(recording, X, Y).update(X[:3], Y[:3])
    assert post.predict([2.0]).mean["y"] == pytest.approx([4], abs=0.05)


def test_an_object_that_is_called_keeps_its_globals(rebind):
    class Model:
        def __call__(self, x, y=None):
            sample("y", dist.Normal(sample("w", dist.Normal(0, 5)) * x**POWER, 0.2), obs=y)

    post = exact(Model(), X, Y)
    rebind(3)
    assert post.predict([2.0]).mean["y"] == pytest.approx([4], abs=0.05)


def test_a_seeded_model_streams():
    post = exact(handlers.seed(model, 0), X[:1], Y[:1])
    for x, y in zip(X[1:6], Y[1:6], strict=True):
        post = post.update(x, y)
    assert post.mean["w"] == pytest.approx(exact(model, X[:6], Y[:6]).mean["w"])


def test_a_prediction_that_is_read_later_notices_too(monkeypatch):
    pending = nuts(model, X, Y, draws=50, chains=1).predict([2.0])
    monkeypatch.setattr(SETTINGS, "power", 2)
    with pytest.raises(ValueError, match=CHANGED):
        pending.mean["y"]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_reopened_result_refuses_another_model(streamed, rebind):
    post = exact(model, X, Y)
    stored = pickle.dumps(post.update(X, Y) if streamed else post)
    rebind(3)
    reopened = pickle.loads(stored)
    with pytest.raises(ValueError, match=CHANGED):
        reopened.predict([2.0]).mean["y"]
    rebind(2)
    assert reopened.predict([2.0]).mean["y"] == pytest.approx([4], abs=0.05)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_stream_stops_at_a_change_behind_a_decorator(in_place):
    variance = [1.0]

    @np.errstate(all="ignore")
    def decorated(x, y):
        sample("y", dist.Normal(x * sample("w", dist.Normal()), np.sqrt(variance[0])), obs=y)

    post = exact(decorated, [1.0], [0.0])
    for _ in range(5):
        post = post.update(1.0, 0.0)
    if in_place:
        variance[0] = 4.0
    else:
        variance = [4.0]
    with pytest.raises(ValueError, match=CHANGED):
        post.update(1.0, 0.0)
    assert post.std["w"] ** -2 == pytest.approx(7)


def test_an_array_that_jax_has_since_cached_in_float32_is_no_change():
    basis = 1000 + X

    def closed_over(y):
        sample("y", dist.Normal(jnp.sin(basis) * sample("w", dist.Normal()), 1), obs=y)

    post, wanted = exact(closed_over, Y), exact(closed_over, Y).loo().elpd
    users_own = jax.jit(lambda w: w * basis)
    assert users_own(1.0).dtype == np.float32
    assert post.loo().elpd == pytest.approx(wanted, rel=1e-12)


def test_a_result_runs_after_stock_numpyro_has_used_whole_numbers_that_it_closes_over():
    whole = np.array([1.0, 2, 0, 1])

    def closed_over(y=None):
        sample("y", dist.Normal(sample("w", dist.Normal()) * whole, 1), obs=y)

    post = exact(closed_over, whole)
    users_own = jax.jit(lambda w: w * whole)
    assert users_own(1.0).dtype == np.float32
    assert post.predict().sample(2000)["y"].mean(0) == pytest.approx(whole * 6 / 7, abs=0.15)
