"""`fit`, `marginalize` and `recover`, against reference posteriors, quadrature and NUTS."""

import json

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from numpyro import deterministic, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoMultivariateNormal
from numpyro.infer.util import log_density
from oracle import by_autodiff
from problems import reference
from scipy import integrate, stats

from ppl_inference import (
    ImproperPosteriorError,
    compare,
    cross_check,
    exact,
    fit,
    marginalize,
    recover,
)
from ppl_inference.linalg.arrays import JAX, NUMPY
from ppl_inference.model import families
from ppl_inference.model.prepare import prepare
from ppl_inference.model.structure import read
from ppl_inference.rows.collapsed import Collapsed
from ppl_inference.rows.varying import VaryingReader
from ppl_inference.samplers import marginal_sampling
from ppl_inference.samplers.target import Target
from ppl_inference.tracing.program import evaluate
from ppl_models import GraphNormal, linear_regression

rng = np.random.default_rng(0)
N = 90
X, WIDE = rng.normal(size=(N, 2)), rng.normal(size=(10, 60))
A, B = np.arange(N) % 30, rng.integers(12, size=N)
Y = X @ [1.0, -1.0] + rng.normal(size=30)[A] + rng.normal(size=N)
GRAPH = nx.random_geometric_graph(40, 0.35, seed=0)


@pytest.mark.parametrize("name", reference.POSTERIORDB)
def test_posteriordb_within_four_standard_errors(shared, name):
    folder = shared / "posteriordb" / name
    assert (
        reference.worst_gap(
            fit(*reference.posteriordb(folder)), json.loads((folder / "reference.json").read_text())
        )
        < 4
    )


def normal(name, shape=(), scale=1.0):
    return sample(name, dist.Normal(0.0, scale).expand(shape))


def half(name, shape=()):
    return sample(name, dist.HalfNormal(1.0).expand(shape))


def observe(mean, y=Y):
    sample("y", dist.Normal(mean, half("sigma")), obs=y)


def nested():
    district = normal("district", (6,), half("a"))
    observe(
        X @ normal("w", (2,))
        + sample("school", dist.Normal(district[np.arange(30) // 5], half("b")))[A]
    )


def crossed():
    observe(
        normal("level") + half("a") * normal("u", (30,))[A] + (normal("v", (12,)) * half("b"))[B]
    )


def slopes():
    reference.varying_slopes(X, A, Y, centred=False)


def centred_slopes():
    reference.varying_slopes(X, A, Y, centred=True)


def noise_by_group():
    mean = X @ normal("w", (2,), half("a", (2,))) + sample("b", dist.StudentT(3))
    scale = half("sigma", (3,))[A % 3] * (1 + B / 9)
    with handlers.mask(mask=A != 3):
        sample("y", dist.Normal(mean, scale), obs=Y)


def horseshoe():
    local = sample("local", dist.HalfCauchy().expand([60]))
    observe(
        WIDE @ (normal("z", (60,)) * local * half("a")) + sample("b", dist.Normal(2, 3)), Y[:10]
    )


def terms_that_cancel():
    """Where the coefficient is 1, the prior of `w` seems not to read `mu`."""
    mu = normal("mu")
    observe(WIDE @ sample("w", dist.Normal(mu - half("a") * mu).expand([60])), Y[:10])


def rows_that_vanish():
    """The only rows that read one step of the walk alone are there only after the change."""
    walk = sample("walk", dist.GaussianRandomWalk(1.0, 4))
    sample("direct", dist.Normal(jnp.where(half("at") < np.arange(4) / 4, walk, 0.0)), obs=Y[:4])
    observe(WIDE @ normal("w", (60,)), Y[:10])


def process():
    kernel = jnp.exp(-abs(X[:20, 0] - X[:20, :1]) / half("length"))
    observe(sample("f", dist.MultivariateNormal(jnp.ones(20) * normal("m"), kernel)), Y[:20])


def walk():
    observe(sample("x", dist.GaussianRandomWalk(half("step"), N)))


def autoregression():
    phi, variance, sigma = sample("phi", dist.Uniform(-1, 1)), half("variance"), half("sigma")

    def step(x, y):
        x = sample("x", dist.Normal(phi * x, jnp.sqrt(variance)))
        sample("y", dist.Normal(x, sigma), obs=y)
        return x, None

    scan(step, 0.0, Y[:40])


def innovations():
    phi = sample("phi", dist.Beta(2, 2))
    observe(jax.lax.scan(lambda x, z: (phi * x + z, x / phi), 1.0, normal("z", (12,)))[1], Y[:12])


def zero_sum():
    observe(normal("level") + sample("u", dist.ZeroSumNormal(half("a"), (30,)))[A])


def field():
    prior = dist.CAR(
        0.0, sample("alpha", dist.Uniform(-1, 1)), half("tau"), nx.to_numpy_array(GRAPH)
    )
    observe(sample("f", prior)[A])


def graph():
    observe(sample("f", GraphNormal(GRAPH, half("a"), loc=sample("level", dist.Laplace())))[A])


def signals():
    scale = half("a")
    with plate("signals", 2):
        f = sample("f", GraphNormal(GRAPH, scale))
    observe(f, Y[:80].reshape(2, 40))


def change_point():
    w = normal("w", (2,))
    spread = sample("spread", dist.Normal(w[0], 1.0))
    observe(jnp.where(X[:, 0] < sample("at", dist.Uniform(-1, 1)), w[0], w[1] * jnp.exp(spread)))


def far_from_origin():
    observe(
        normal("level", (), 1e9)
        + normal("slope") * (1e7 + X[:, 0])
        + normal("u", (30,), half("a"))[A]
    )


ENGINES = {
    nested: "Cholesky", crossed: "Cholesky", slopes: "Cholesky", centred_slopes: "Cholesky",
    noise_by_group: "QR", horseshoe: "Woodbury", process: "QR", walk: "Cholesky",
    autoregression: "Cholesky", innovations: "QR", zero_sum: "Cholesky", field: "Cholesky",
    graph: "Cholesky", signals: "one factorisation for 2", change_point: "QR",
    terms_that_cancel: "Cholesky", rows_that_vanish: "Cholesky",
}  # fmt: skip


def at_a_point(model):
    """The collapsed model, values for its sampled sites, and the coefficients there."""
    target = Target(Collapsed(VaryingReader(read(prepare(model, (), {})))))
    point = np.random.default_rng(1).uniform(-1, 0.5, (1, target.k))
    values = {name: x[0] for name, x in next(target.batches(point, None))[1].items()}
    return target, values, evaluate(target.collapsed.coefficients, values)[:, None]


@pytest.mark.parametrize("model", ENGINES)
def test_the_integral_and_the_draws_match_the_hessian_of_numpyros_density(model):
    target, values, phi = at_a_point(model)
    collapsed = target.collapsed
    assert ENGINES[model] in collapsed.plan.name
    means, covs, evidence = by_autodiff(handlers.condition(model, values))
    rest = evaluate(lambda v: log_density(collapsed.rest, (), {}, v)[0], values)
    assert collapsed.log_density(NUMPY, phi)[0][0] + rest == pytest.approx(evidence, abs=1e-8)
    assert evaluate(lambda p: collapsed.log_density(JAX, p)[0][0], phi) + rest == pytest.approx(
        evidence, abs=1e-8
    )

    repeated = {name: np.repeat(x[None], 8000, 0) for name, x in values.items()}
    for site, draws in target.block_given(repeated, np.random.default_rng(0)).items():
        sd = np.sqrt(np.diag(covs[site]))
        scaled = (draws - means[site]).reshape(8000, -1) / sd
        assert abs(scaled.mean(0)).max() < 0.05
        assert abs(scaled.T @ scaled / 8000 - covs[site] / np.outer(sd, sd)).max() < 0.07


def test_an_ill_conditioned_design_leaves_the_normal_equations():
    target, values, phi = at_a_point(far_from_origin)
    priors = sum(stats.halfnorm.logpdf(x) for x in values.values())
    assert target.collapsed.plan.name == "QR"
    wanted = exact(handlers.condition(far_from_origin, values)).log_evidence
    assert target.collapsed.log_density(NUMPY, phi)[0][0] + priors == pytest.approx(
        wanted, abs=1e-6
    )


def test_marginalize_and_recover_keep_their_digits_where_the_noise_is_tiny():
    y = 2 + np.random.default_rng(1).normal(size=30)[A] + 1e-8 * Y

    def model():
        observe(normal("level", (), 10.0) + normal("u", (30,), half("a"))[A], y)

    values = {"a": np.array(1.0), "sigma": np.array(1e-8)}
    wanted = exact(handlers.condition(model, values))
    with jax.enable_x64(True):
        found = jax.jit(lambda v: log_density(marginalize(model), (), {}, v)[0])(values)
    assert float(found) == pytest.approx(wanted.log_evidence, abs=1e-4)
    draws = recover(model, {name: np.full(2000, x) for name, x in values.items()})["level"]
    assert abs(draws.mean() - wanted.mean["level"]) < 0.1 * wanted.std["level"]
    assert draws.std() == pytest.approx(wanted.std["level"], rel=0.07)


def test_a_plateau_of_tiny_noise_keeps_its_share_of_the_posterior():
    def model():
        noise = sample("noise", dist.LogUniform(1e-10, 1.0))
        level = sample("level", dist.ImproperUniform(dist.constraints.real, (), ()))
        mean = level + normal("u", (30,))[A[:12]] + normal("v", (12,))[B[:12]]
        sample("y", dist.Normal(mean, noise), obs=Y[:12])

    # With more effects than rows, the data cannot tell one tiny noise from another.
    counts = np.histogram(np.log10(fit(model).sample(4000)["noise"]), [-10, -8, -6, -4])[0]
    np.testing.assert_allclose(counts, counts.mean(), rtol=0.2)
    with jax.enable_x64(True):
        density = jax.jit(lambda x: log_density(marginalize(model), (), {}, {"noise": x})[0])
        assert float(density(1e-9) - density(1e-4)) == pytest.approx(np.log(1e5), abs=1e-4)


def test_a_long_stiff_chain_keeps_the_sparse_plan():
    y = np.sin(np.arange(600) / 50)

    def trend():
        x = sample("x", dist.ImproperUniform(dist.constraints.real, (), (600,)))
        sample("bends", dist.Normal(jnp.diff(x, 2), 1e-2 * half("a")), obs=np.zeros(598))
        observe(x, y)

    target, values, phi = at_a_point(trend)
    assert "Cholesky" in target.collapsed.plan.name
    found = target.collapsed.log_density(NUMPY, phi)[0][0]
    priors = sum(stats.halfnorm.logpdf(x) for x in values.values())
    wanted = exact(handlers.condition(trend, values)).log_evidence
    assert found + priors == pytest.approx(wanted, abs=1e-6)


def test_a_large_graph_gives_the_same_integral_without_a_basis(monkeypatch):
    target, _, phi = at_a_point(graph)
    monkeypatch.setattr(families, "BASIS_LIMIT", 0)
    large, _, same = at_a_point(graph)
    assert large.collapsed.plan.name == "sparse LU"
    assert large.collapsed.log_density(NUMPY, same)[0] == pytest.approx(
        target.collapsed.log_density(NUMPY, phi)[0], abs=1e-9
    )


SCHOOLS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18]), np.array([28.0, 8, -3, 7, -1, 1, 18, 12])


def test_a_scale_piled_up_at_zero_has_honest_errors():
    def moment(power):
        def density(tau):
            cov = 25 + np.diag(tau**2 + SCHOOLS[0] ** 2)
            return (
                tau**power
                * stats.halfcauchy.pdf(tau, scale=5)
                * stats.multivariate_normal(cov=cov).pdf(SCHOOLS[1])
            )

        return integrate.quad(density, 0, 500, epsabs=0)[0]

    evidence, mean = np.log(moment(0)), moment(1) / moment(0)
    fits = [fit(reference.eight_schools, *SCHOOLS, seed=seed) for seed in range(40)]
    assert all("importance" in post.method for post in fits)
    rows = [post.summary().loc["tau"] for post in fits]
    for scores in (
        [(p.log_evidence - evidence) / p.log_evidence_error for p in fits],
        [(r["mean"] - mean) / r["mcse_mean"] for r in rows],
    ):
        assert abs(np.mean(scores)) < 0.5
        assert 0.7 < np.std(scores) < 1.3


def test_a_second_mode_gets_its_share():
    def model():
        a = sample("a", dist.Normal(0.3, 1))
        sample("y", dist.Normal(a**2 + normal("b", (), 0.1), 0.1), obs=4.0)

    def density(a):
        return stats.norm.pdf(a, 0.3) * stats.norm.pdf(4, a**2, 0.02**0.5)

    left, right = (integrate.quad(density, c - 0.5, c + 0.5)[0] for c in (-2, 2))
    post = fit(model)
    assert "2 modes" in post.method
    assert (post.sample(4000)["a"] < 0).mean() == pytest.approx(left / (left + right), abs=0.025)
    assert post.log_evidence == pytest.approx(np.log(left + right), abs=0.02)


@pytest.mark.filterwarnings("error::UserWarning")  # NUTS goes round a ring, so no mode is lost
@pytest.mark.slow
def test_a_poor_proposal_falls_back_to_nuts_on_the_marginal(monkeypatch):
    monkeypatch.setattr(marginal_sampling, "_EFFICIENT", np.inf)
    monkeypatch.setattr(marginal_sampling, "_MOST_THINNING", 1)

    def ring():
        point = sample("point", dist.Uniform(-3, 3).expand([3]))
        sample("y", dist.Normal(jnp.linalg.norm(point) + normal("b", (), 0.03), 0.03), obs=2.0)

    post = fit(ring, draws=500)
    assert post.method.startswith("NUTS (importance sampling")
    assert post.log_evidence is None
    np.testing.assert_allclose(post.std["point"], (4 / 3) ** 0.5, rtol=0.1)


@pytest.mark.slow
def test_many_local_scales_go_to_nuts_and_agree_with_the_plain_model():
    design = np.random.default_rng(2).normal(size=(N, 18))

    def relevance():
        scales = sample("scales", dist.LogNormal(-1, 0.5).expand([18]))
        observe(design @ normal("w", (18,), scales), design[:, 0] + Y / 2)

    post = fit(relevance)
    assert post.method.startswith("NUTS (19 sampled parameters")
    assert cross_check(post).verdict == "agree"


def multilevel(X, group, y=None):
    u = deterministic("u", half("tau") * normal("z", (30,)))
    observe(X @ normal("w", (2,), 5.0) + u[group], y)


def test_a_fitted_model_predicts_compares_and_checks():
    post = fit(multilevel, X, A, y=Y)
    assert post.structure.sampled_sites == ("tau", "sigma")
    assert cross_check(post).verdict == "agree"
    np.testing.assert_allclose(
        post.predict(X[:4], A[:4]).mean["y"], X[:4] @ post.mean["w"] + post.mean["u"][:4], atol=1e-9
    )
    pooled = fit(linear_regression, X, Y)
    assert pooled.method.startswith("exact")
    assert list(compare({"pooled": pooled, "groups": post}).index) == ["groups", "pooled"]
    assert post.to_arviz().posterior["u"].shape == (4, 1000, 30)
    with pytest.raises(IndexError, match="index 30 is out of range"):
        post.predict(X[:1], np.array([30]))
    with pytest.raises(ValueError, match="update needs a closed form"):
        post.update(X, A, Y)


@pytest.mark.slow
def test_marginalize_serves_stock_mcmc_and_svi_in_float32():
    post, model, key = fit(multilevel, X, A, Y), marginalize(multilevel), jax.random.key(0)
    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=2000, progress_bar=False)
    mcmc.run(key, X, A, y=Y)
    assert set(mcmc.get_samples()) == {"tau", "sigma"}
    draws = recover(multilevel, mcmc, X, A, y=Y)
    for site in post.mean:
        assert abs((draws[site].mean(0) - post.mean[site]) / post.std[site]).max() < 0.15
        np.testing.assert_allclose(draws[site].std(0), post.std[site], rtol=0.12)
    assert recover(model, mcmc.get_samples(group_by_chain=True), X, A, Y)["u"].shape == (
        1,
        2000,
        30,
    )

    guide = AutoMultivariateNormal(model)
    result = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO(4)).run(
        key, 1500, X, A, Y, progress_bar=False
    )
    assert guide.median(result.params)["tau"] == pytest.approx(post.mean["tau"], rel=0.1)


def test_a_small_model_without_a_block_gets_importance_sampling_and_the_evidence():
    post = fit(lambda: sample("k", dist.Binomial(10, sample("p", dist.Beta(1, 1))), obs=7))
    assert post.method.startswith("importance sampling") and not post.structure.exact_sites
    assert post.log_evidence == pytest.approx(np.log(1 / 11), abs=0.02)
    assert post.mean["p"] == pytest.approx(8 / 12, abs=0.015)


def test_a_scale_that_nothing_bounds_is_an_error():
    with pytest.raises(ImproperPosteriorError, match="'sigma' has a flat prior"):
        fit(reference.regression(dist.Normal(), reference.FLAT_POSITIVE), X[:1], Y[:1])


def test_an_improper_block_is_an_error():
    with pytest.raises(ImproperPosteriorError, match=r"beta\[0\], beta\[2\]"):
        fit(reference.flat, X[:, [0, 1, 0]], Y)


@pytest.mark.parametrize("name", reference.CALIBRATION)
@pytest.mark.slow
def test_simulation_based_calibration(name):
    assert min(reference.calibration(reference.CALIBRATION[name], 60).values()) > 0.002


def test_a_small_model_with_a_solver_is_not_searched():
    def model():
        rate = sample("rate", dist.LogNormal())
        path = odeint(lambda x, _, rate: -rate * x, 1.0, np.arange(3.0), rate)
        sample("y", dist.Normal(path, 0.1), obs=np.exp(-np.arange(3.0)))

    target = Target(Collapsed(VaryingReader(read(prepare(model, (), {})))))
    assert "solver" in marginal_sampling.sample_marginal(target, True, 0, 1000, 4, False)
