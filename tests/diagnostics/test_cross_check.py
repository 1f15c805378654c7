import json

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from diagnostics.cases import from_draws, line, line_data, line_draws
from numpyro.infer import MCMC, NUTS
from scipy import special

from ppl_inference import cross_check, exact, fit
from ppl_inference.diagnostics import cross_check as module
from ppl_models import linear_regression

X, Y = line_data()


@pytest.fixture(scope="module")
def post():
    return exact(line, X, Y)


def test_a_regression_in_raw_units_agrees():
    rng = np.random.default_rng(0)
    year = rng.uniform(1990, 2020, 80)
    raw = np.column_stack([year, year**2, rng.normal(5e-6, 1e-6, 80)])
    check = cross_check(exact(linear_regression, raw, 1e5 + 300 * year + rng.normal(0, 40, 80)))
    assert check.verdict == "agree", check.reason
    assert list(check.table.index) == ["noise_variance", "w[0]", "w[1]", "w[2]", "intercept"]


@pytest.mark.parametrize("fault", ["mean", "sd", "correlation", "units"])
def test_nuts_leaves_a_wrong_result_that_it_starts_from(fault):
    w = line_draws(X, Y)["w"]
    mean, sd = w.mean((0, 1)), w.std((0, 1))
    wrong = {
        "mean": w + 0.2 * sd * [1, 0, 0],
        "sd": mean + (w - mean) * [1, 0.85, 1],
        "correlation": np.random.default_rng(0).normal(mean, sd, w.shape),
        "units": mean + (w - mean) / 1000,
    }
    assert cross_check(from_draws(line, (X, Y), {"w": wrong[fault]})).verdict == "disagree"


def test_a_short_run_is_lengthened_unless_the_user_set_it(post, monkeypatch):
    assert cross_check(post, draws=150).verdict == "inconclusive"
    monkeypatch.setattr(module, "DRAWS", 150)
    check = cross_check(post)
    assert check.verdict == "agree"
    assert check.chains.draws["w"].shape[1] > 150


def test_a_streamed_posterior_takes_its_rows_again():
    streamed = exact(line, X[:30], Y[:30]).update(X[30:], Y[30:])
    with pytest.raises(ValueError, match=r"args=\(X, y\)"):
        cross_check(streamed)
    assert cross_check(streamed, args=(X,), kwargs={"y": Y}).verdict == "agree"
    assert cross_check(streamed, line_draws(X, Y)).verdict == "agree"


def test_samples_may_be_a_dict_or_a_tree(post):
    assert cross_check(post, line_draws(X, Y)).verdict == "agree"
    other = exact(line, X, Y + 0.1 * X[:, 1]).to_arviz(prior=False, predictive=False)
    check = cross_check(post, other)
    assert (check.verdict, "w[1]" in check.reason) == ("disagree", True)


@pytest.mark.slow
def test_a_thinned_run_has_the_draws_that_its_arrays_hold(shared):
    case = json.loads((shared / "cases" / "thinned_chains.json").read_text())
    given, expected = case["inputs"], case["expected"]
    X, y = line_data(given["n_rows"], given["n_coefficients"])
    settings = {name: given[name] for name in ("num_chains", "num_samples", "thinning")}
    mcmc = MCMC(
        NUTS(line), num_warmup=90, chain_method="vectorized", progress_bar=False, **settings
    )
    mcmc.run(jax.random.key(0), X, y)
    check = cross_check(exact(line, X, y), mcmc)
    tree = check.to_arviz(prior=False, predictive=False)
    assert list(tree.posterior["w"].shape) == expected["draws_shape"]
    assert list(tree.log_likelihood["y"].shape) == expected["log_likelihood_shape"]
    assert check.verdict == expected["verdict"]
    assert expected["reason_must_name"] in check.reason


def test_a_sum_to_zero_site_agrees():
    def model(y):
        u = numpyro.sample("u", dist.ZeroSumNormal(1.0, (4,)))
        numpyro.sample("y", dist.Normal(u, 1.0), obs=y)

    assert cross_check(exact(model, np.array([1.0, 2.0, 0.0, -1.0]))).verdict == "agree"


@pytest.mark.parametrize(
    ("samples", "error", "words"),
    [
        ({"v": np.zeros((4, 9, 3))}, ValueError, "no site 'w'"),
        ({"w": np.zeros((36, 3))}, ValueError, "group_by_chain"),
        ({"w": np.full((4, 9, 3), np.nan)}, ValueError, "not finite in chain 0"),
        ([1, 2], TypeError, "samples is a list"),
    ],
)
def test_bad_samples_are_named(post, samples, error, words):
    with pytest.raises(error, match=words):
        cross_check(post, samples)


def roots(centre):
    """a² is about 25, so the modes are at ±5, and the prior's centre sets their masses."""
    a = numpyro.sample("a", dist.Normal(jax.numpy.sum(centre), 3))
    numpyro.sample("y", dist.Normal(a**2, 0.5), obs=25.0)


def root_draws(centre, low, high):
    """Exact draws of the posterior, cut to an interval."""
    grid = np.linspace(low, high, 200_001)
    logs = -((grid - centre) ** 2) / 18 - 2 * (grid**2 - 25) ** 2
    draws = np.random.default_rng(0).choice(grid, (4, 1000), p=special.softmax(logs))
    return from_draws(roots, (np.array([centre]),), {"a": draws})


def test_a_result_that_lacks_a_mode_of_real_mass_disagrees():
    check = cross_check(root_draws(0.0, 0, 6))
    assert check.verdict == "disagree"
    assert "a mode that the result lacks, at other values of 'a'" in check.reason


def test_a_scout_in_a_mode_of_negligible_mass_changes_nothing():
    assert cross_check(root_draws(10.0, 0, 6)).verdict == "agree"  # the other has e^-11 of it


def test_chains_that_all_stay_in_one_of_the_results_modes_do_not_refute_it():
    check = cross_check(root_draws(0.0, -6, 6), chains=1, draws=2000)
    assert check.verdict == "inconclusive"


def test_a_main_mode_too_narrow_to_fall_into_is_found():
    t = np.arange(200.0)
    y = np.sin(2 * np.pi * t / 5) + 0.6 * np.sin(2 * np.pi * t / 30)
    y += 0.5 * np.random.default_rng(2).normal(size=200)

    def waves(lowest):
        angle = 2 * np.pi * t / numpyro.sample("period", dist.Uniform(lowest, 40))
        w = numpyro.sample("w", dist.Normal(0, 2).expand([2]))
        mean = w[0] * jax.numpy.sin(angle) + w[1] * jax.numpy.cos(angle)
        numpyro.sample("y", dist.Normal(mean, 0.8), obs=y)

    lesser = fit(waves, 20.0).solution.chains.draws
    check = cross_check(from_draws(waves, (2.0,), lesser))
    assert check.verdict == "disagree"
    assert "'period'" in check.reason
