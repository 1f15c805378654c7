import pickle

import arviz_stats
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from diagnostics.cases import NOISE, from_draws, line, line_answer, line_data, line_draws
from scipy import stats

from ppl_inference import Prediction, exact, nuts
from ppl_inference.model import replay
from ppl_inference.model.prepare import prepare
from ppl_inference.posteriors import sampled
from ppl_inference.samplers.nuts import Sampler

X, Y = line_data()


@pytest.fixture(scope="module")
def post():
    return from_draws(line, (X, Y), line_draws(X, Y))


def test_nuts_finds_the_textbook_posterior_in_float64_with_a_missing_row(capsys):
    y = np.where(np.arange(len(Y)) == 3, np.nan, Y)
    found = nuts(line, X, y, progress=True)
    mean, cov = line_answer(X, y)
    assert "NUTS" in capsys.readouterr().err
    assert np.all(np.abs(found.mean["w"] - mean) < 4 * found.summary(sites="w")["mcse_mean"])
    np.testing.assert_allclose(found.cov("w"), cov, atol=0.1 * cov.max())
    draws = found.solution.chains.draws["w"]
    assert draws.shape == (4, 1000, 3)
    assert np.any(draws != draws.astype(np.float32))
    assert not jax.config.jax_enable_x64


def test_a_sampler_repeats_its_seed_and_copes_with_extreme_units():
    scale = np.array([1e-7, 1e7])

    def model():
        numpyro.sample("x", dist.Normal(1e3 * scale, scale))
        numpyro.sample("p", dist.Dirichlet(np.array([2.0, 3.0, 5.0])))

    rng = np.random.default_rng(0)
    rough = {"x": scale * rng.normal(1e3, 3, (200, 2)), "p": rng.dirichlet([1, 1, 1], 200)}
    sampler = Sampler(model, warmup=210, near=rough)
    first, again, other = (sampler.run(seed, 990, 3).draws for seed in (0, 0, 1))
    assert first["p"].shape == (3, 990, 3)
    assert np.array_equal(first["x"], again["x"])
    assert not np.array_equal(first["x"], other["x"])
    np.testing.assert_allclose(first["x"].std((0, 1)), scale, rtol=0.08)
    np.testing.assert_allclose(first["p"].mean((0, 1)), [0.2, 0.3, 0.5], atol=0.012)


def test_nuts_warns_of_chains_in_different_modes():
    def model():
        x = numpyro.sample("x", dist.Normal(0, 3))
        numpyro.sample("y", dist.Normal(x**2, 0.05), obs=4.0)

    with pytest.warns(UserWarning, match="R-hat of 'x'"):
        nuts(model, draws=50, chains=8)


def test_nuts_refuses_what_it_cannot_sample():
    with pytest.raises(ValueError, match="draws is 0"):
        nuts(line, X, Y, draws=0)
    with pytest.raises(ValueError, match="GB"):
        nuts(line, X, Y, draws=10**9)
    with pytest.raises(ValueError, match="'k' is discrete"):
        nuts(lambda: numpyro.sample("k", dist.Poisson(1.0)))
    with pytest.raises(ValueError, match="X has nan at row 5"):
        nuts(line, np.where(np.arange(60)[:, None] == 5, np.nan, X), Y)


@pytest.mark.parametrize("n", [0, -1, 2.5])
def test_a_number_of_draws_that_makes_no_sense_is_refused(post, n):
    for source in (post, post.predict()):
        with pytest.raises(ValueError, match=r"n is .*positive integer"):
            source.sample(n)


def test_deterministic_sites_and_pickling(post):
    total = post.solution.chains.draws["w"].sum(-1)
    restored = pickle.loads(pickle.dumps(post))
    np.testing.assert_allclose(restored.mean["total"], total.mean(), rtol=1e-12)
    np.testing.assert_allclose(restored.std["total"], total.std(ddof=1), rtol=1e-10)
    draws = post.sample(50, seed=1)
    np.testing.assert_allclose(draws["total"], draws["w"].sum(1), rtol=1e-12)
    assert len(np.unique(draws["total"])) == 50


def test_predictions_match_the_closed_form_also_in_small_blocks(post, monkeypatch):
    monkeypatch.setattr(replay, "BATCH_VALUES", 9000)
    monkeypatch.setattr(sampled, "BLOCK_VALUES", 12000)
    new = 6 * line_data(rows=7, seed=1)[0]
    mean, cov = line_answer(X, Y)
    centre, sd = new @ mean, np.sqrt(NOISE**2 + np.einsum("ij,jk,ik->i", new, cov, new))
    prediction = Prediction(post.solution.predict(prepare(line, (new,), {})))
    assert np.all(np.abs(prediction.mean["y"] - centre) < 4 * sd / np.sqrt(4000))
    np.testing.assert_allclose(prediction.std["y"], sd, rtol=0.04)
    ends = stats.norm.ppf([[0.1], [0.9]], centre, sd)
    assert np.all(np.abs(prediction.interval(0.8)["y"] - ends) < 0.11 * sd)
    np.testing.assert_allclose(prediction.sample(4000)["y"].std(0), sd, rtol=0.05)


def test_loo_matches_refitting_and_arviz(post):
    found = post.loo()
    for row in range(0, 60, 6):
        mean, cov = line_answer(np.delete(X, row, 0), np.delete(Y, row))
        left_out = stats.norm(X[row] @ mean, np.sqrt(NOISE**2 + X[row] @ cov @ X[row]))
        assert found.elpd_i[row] == pytest.approx(left_out.logpdf(Y[row]), abs=0.04)
        assert found.pit[row] == pytest.approx(left_out.cdf(Y[row]), abs=0.01)
    theirs = arviz_stats.loo(post.to_arviz(prior=False, predictive=False), pointwise=True, reff=1.0)
    np.testing.assert_allclose(found.elpd_i, theirs.elpd_i, rtol=1e-9)
    np.testing.assert_allclose(found.pareto_k, theirs.pareto_k, atol=1e-8)
    se = stats.sem(theirs.elpd_i.values) * len(Y)
    np.testing.assert_allclose([found.se, found.p], [se, theirs.p], rtol=1e-9)


def test_log_likelihood_respects_masks_gaps_and_scales():
    def model(y, counts):
        mu = numpyro.sample("mu", dist.Normal(0, 1))
        with numpyro.handlers.scale(scale=np.array([2.0, 3.0])):
            numpyro.sample("y", dist.Normal(mu, 1).expand([2, 3]).to_event(1), obs=y)
        with numpyro.handlers.mask(mask=np.array([True, False, True])):
            numpyro.sample("counts", dist.Poisson(jax.numpy.exp(mu)).expand([3]), obs=counts)

    y, counts = np.array([[0.1, np.nan, 0.3], [0.4, 0.5, 0.6]]), np.array([1, 2, 3])
    mu = np.random.default_rng(0).normal(0.4, 0.2, size=(2, 100))
    post = from_draws(model, (y, counts), {"mu": mu})
    found, mu = post.to_arviz(prior=False, predictive=False).log_likelihood, mu[..., None]
    expected = stats.norm.logpdf([0.1, 0.3, 0.4, 0.5, 0.6], mu) * [2, 2, 3, 3, 3]
    np.testing.assert_allclose(found["y"], expected, rtol=1e-12)
    np.testing.assert_allclose(
        found["counts"], stats.poisson.logpmf([1, 3], np.exp(mu)), rtol=1e-12
    )
    assert post.loo().elpd_i.position.values.tolist() == [0, 2, 3, 4, 5, 0, 2]


def test_pit_of_counts_is_uniform_only_under_the_right_model():
    def model(y):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(1, 1))), obs=y)

    rng = np.random.default_rng(0)
    for y, uniform in [(rng.poisson(1.5, 400), True), (rng.geometric(0.3, 400) - 1, False)]:
        draws = {"rate": rng.gamma(1 + y.sum(), 1 / 401, size=(2, 200))}
        pit = from_draws(model, (y,), draws).loo().pit
        assert (stats.kstest(pit, "uniform").pvalue > 0.01) == uniform


def test_a_batch_of_state_space_models_is_predicted_with_each_ones_own_sd():
    sd = np.array([[1.0, 2.0], [3.0, 4.0]])

    def model():
        numpyro.sample("unused", dist.Normal())
        steps = dist.GaussianStateSpace(2, np.eye(1), sd[..., None, None] ** 2)
        numpyro.sample("y", steps, obs=np.zeros((2, 2, 2, 1)))

    found = exact(model).predict().std["y"][..., 0]
    np.testing.assert_allclose(found, sd[..., None] * np.sqrt([1, 2]), rtol=0.05)
