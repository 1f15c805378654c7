"""Discrete latent sites are summed out, and drawn afterwards."""

import sys
from itertools import product

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

from ppl_inference import cross_check, fit, load, nuts, plots

Y = np.array([-0.3, 2.4, 1.1, np.nan, 3.0, 0.2])
MOVES = np.array([[0.9, 0.1], [0.3, 0.7]])


def mixture(y):
    mean = numpyro.sample("mean", dist.Normal(2, 1))
    with numpyro.plate("rows", len(y)):
        z = numpyro.sample("z", dist.Bernoulli(0.4))
        numpyro.sample("y", dist.Normal(numpyro.deterministic("level", z * mean), 0.8), obs=y)


def chain(y):
    mean = numpyro.sample("mean", dist.Normal(2, 1))

    def step(z, value):
        z = numpyro.sample("z", dist.Categorical(jnp.asarray(MOVES)[z]))
        numpyro.sample("y", dist.Normal(z * mean, 0.8), obs=value)
        return z, None

    scan(step, 0, y)


def by_brute_force(y, prior):
    """The evidence, and the means of `mean` and of each z."""
    grid, states = np.linspace(-4, 8, 601), np.array(list(product([0, 1], repeat=len(y))))
    rows = stats.norm.logpdf(y, grid[:, None, None] * states, 0.8)
    joint = np.exp(np.nansum(rows, 2)) * prior(states) * stats.norm.pdf(grid, 2)[:, None]
    total = joint.sum()
    return np.log(total * 0.02), grid @ joint.sum(1) / total, joint.sum(0) @ states / total


@pytest.mark.parametrize("backend", [fit, pytest.param(nuts, marks=pytest.mark.slow)])
def test_a_mixture_matches_the_sum_over_all_assignments(backend, tmp_path):
    evidence, mean, z = by_brute_force(Y, lambda s: np.where(s, 0.4, 0.6).prod(1))
    post = backend(mixture, Y)
    assert "'z' summed out" in post.method
    assert post.mean["mean"] == pytest.approx(mean, abs=0.05)
    np.testing.assert_allclose(post.mean["z"], z, atol=0.035)
    draws = post.sample(50)
    np.testing.assert_array_equal(draws["level"], draws["z"] * draws["mean"][:, None])
    if backend is fit:
        assert post.log_evidence == pytest.approx(evidence, abs=0.03)
    post.save(tmp_path / "mixture.npz")
    np.testing.assert_array_equal(load(tmp_path / "mixture.npz").mean["z"], post.mean["z"])


def test_loo_sums_out_a_rows_own_label():
    def evidence(y):
        return by_brute_force(y, lambda s: np.where(s, 0.4, 0.6).prod(1))[0]

    rows = np.flatnonzero(~np.isnan(Y))
    expected = [evidence(Y) - evidence(np.where(np.arange(6) == i, np.nan, Y)) for i in rows]
    post = fit(mixture, Y)
    np.testing.assert_allclose(post.loo().elpd_i, expected, atol=0.05)
    tree = post.to_arviz(predictive=False)
    means = tree.posterior["mean"].values[..., None]
    densities = 0.6 * stats.norm.pdf(Y, 0, 0.8) + 0.4 * stats.norm.pdf(Y, means, 0.8)
    np.testing.assert_allclose(tree.log_likelihood["y"], np.log(densities[..., rows]), rtol=1e-9)


def test_a_hidden_markov_model_gives_its_continuous_sites():
    y = jnp.asarray(Y)
    before = np.pad(np.array(list(product([0, 1], repeat=len(y)))), [(0, 0), (1, 0)])[:, :-1]
    evidence, mean, _ = by_brute_force(Y, lambda s: MOVES[before, s].prod(1))
    post = fit(chain, y)
    assert list(post.mean) == ["mean"]
    with pytest.raises(ValueError, match="summed out over a scan"):
        post.predict()
    assert post.mean["mean"] == pytest.approx(mean, abs=0.05)
    assert post.log_evidence == pytest.approx(evidence, abs=0.03)


@pytest.mark.slow
def test_the_cross_check_samples_the_continuous_sites():
    check = cross_check(fit(mixture, Y))
    assert [ax.get_title("left") or ax.get_title() for ax in plots.densities(check).axes] == [
        "mean"
    ]
    assert (check.verdict, list(check.table.index)) == ("agree", ["mean"])
    assert check.call.named("observed") == ("y",)  # by which a report tests the model's fit
    assert list(check.to_arviz().posterior.data_vars) == ["mean"]


def test_what_cannot_be_summed_out_is_refused(monkeypatch):
    def without_a_plate(y):
        mean = numpyro.sample("mean", dist.Normal(2, 1))
        z = numpyro.sample("z", dist.Bernoulli(0.4).expand([len(y)]))
        numpyro.sample("y", dist.Normal(z * mean, 0.8), obs=y)

    with pytest.raises(ValueError, match="'z' has an axis without a plate"):
        fit(without_a_plate, Y)

    def shifted():
        k = numpyro.sample("k", dist.DiscreteUniform(1, 4))
        numpyro.sample("x", dist.Normal(k))

    def moving_support():
        numpyro.sample("x", dist.Pareto(2.0 - numpyro.sample("z", dist.Bernoulli(0.5)), 3))

    def looked_up(y):
        mean = numpyro.sample("mean", dist.Normal(2, 1))
        with numpyro.plate("groups", 3):
            z = numpyro.sample("z", dist.Bernoulli(0.4))
        with numpyro.plate("rows", 6):
            numpyro.sample("y", dist.Normal(mean * z[..., np.arange(6) // 2]), obs=y)

    with pytest.raises(ValueError, match="'z' from outside its plate 'groups'"):
        fit(looked_up, Y)
    with pytest.raises(ValueError, match="'k' do not start at 0"):
        fit(shifted)
    with pytest.raises(ValueError, match="the support of 'x' depends on a discrete"):
        fit(moving_support)
    with pytest.raises(ValueError, match="every latent site is discrete"):
        fit(lambda: numpyro.sample("k", dist.Bernoulli(0.5)))
    monkeypatch.setitem(sys.modules, "numpyro.contrib.funsor", None)
    with pytest.raises(ValueError, match="Install funsor"):
        fit(mixture, Y)
