"""Differently written linear-Gaussian models, against two independent computations."""

from functools import partial

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from oracle import by_autodiff, by_mpmath
from scipy import sparse
from scipy.linalg import block_diag

from ppl_inference import ImproperPosteriorError, analyze, exact, fit
from ppl_inference.model import families
from ppl_models import GraphNormal, linear_regression

rng = np.random.default_rng(0)
N, D, J = 12, 3, 4
X, Y, GROUP = rng.normal(size=(N, D)), rng.normal(size=N), np.arange(N) % J
WIDE = rng.normal(size=(N, 20))
SD, KEEP = rng.uniform(0.5, 2, N), np.arange(N) % 3 > 0
ROOT = np.tril(rng.normal(size=(D, D)), -1) + 2 * np.eye(D)
COV, MEAN = ROOT @ ROOT.T, np.array([1.0, -2.0, 0.5])
NOISE = 0.5 ** abs(np.subtract.outer(np.arange(N), np.arange(N)))
ONES, Z, EYE = np.ones((N, 1)), np.eye(J)[GROUP], np.eye(N)
GRAPH = nx.Graph([(0, 1, {"weight": 2.0}), (1, 2), (0, 2), (3, 4), (4, 5)])
REAL = dist.ImproperUniform(dist.constraints.real, (), ())


def normal(name, shape=(), scale=1.0):
    return sample(name, dist.Normal(0.0, scale).expand(shape))


def observe(loc, scale=0.7, y=Y):
    sample("y", dist.Normal(loc, scale), obs=y)


def matmul():
    observe(X @ normal("w", (D,), 2.0) + normal("b", (), 3.0))


def summed_in_plates():
    with plate("columns", D):
        w = sample("w", dist.Normal(MEAN, 2.0))
    with plate("rows", N):
        observe((X * w).sum(-1), SD)


def einsum_to_event():
    w = sample("w", dist.MultivariateNormal(MEAN, COV))
    sample("y", dist.Normal(jnp.einsum("j,ij->i", w, X), SD).to_event(1), obs=Y)


def correlated_noise():
    w = sample("w", dist.MultivariateNormal(MEAN, precision_matrix=np.linalg.inv(COV)))
    sample("y", dist.MultivariateNormal(w @ X.T, NOISE), obs=Y)


def centred():
    mu = normal("mu", (), 3.0)
    observe(sample("u", dist.Normal(mu, 0.5).expand([J]))[GROUP])


def non_centred():
    observe((normal("mu", (), 3.0) + 0.5 * normal("z", (J,)))[GROUP])


def wide():
    observe(WIDE @ normal("w", (20,), 1e4) + normal("b", (), 3.0), 1e-3)


def masked():
    w = normal("w", (D,))
    with handlers.mask(mask=KEEP):
        observe(jnp.dot(X, w))


def nan_observations():
    observe(X @ normal("w", (D,)), y=np.where(KEEP, Y, np.nan))


def two_observed_sites():
    w = normal("w", (D,))
    observe(X[:5] @ w, y=Y[:5])
    sample("y2", dist.Normal(-(X[5:] @ w) / 2, 2.0), obs=Y[5:])


def conditioned():
    def model():
        sample("y", dist.Normal(X @ normal("w", (D,)), sample("s", dist.Normal(1, 1).mask(False))))

    handlers.condition(model, {"y": Y, "s": 0.7})()


def random_walk():
    observe(sample("x", dist.GaussianRandomWalk(0.5, N)))


def scanned():
    def step(x, y):
        x = sample("x", dist.Normal(0.5 * x, np.sqrt(0.75)))
        observe(x, y=y)
        return x, None

    scan(step, normal("x0"), Y)


def built_in():
    linear_regression(
        X, Y, prior_mean=MEAN, prior_precision=np.linalg.inv(COV), noise_scale=SD, intercept=False
    )


def sparse_design():
    linear_regression(sparse.coo_matrix(Z), Y, prior_scale=2, noise_scale=0.7, intercept=False)


S, LAGS = 0.49 * EYE, np.arange(N + 1)
BY_HAND = {  # the prior mean and covariance, the design, the noise covariance, the observations
    matmul: (np.zeros(4), np.diag([4, 4, 4, 9]), np.hstack([X, ONES]), S, Y),
    summed_in_plates: (MEAN, 4 * np.eye(D), X, np.diag(SD**2), Y),
    einsum_to_event: (MEAN, COV, X, np.diag(SD**2), Y),
    correlated_noise: (MEAN, COV, X, NOISE, Y),
    centred: (np.zeros(5), 9 + np.diag([0] + [0.25] * J), np.hstack([0 * ONES, Z]), S, Y),
    non_centred: (np.zeros(5), np.diag([9] + [1] * J), np.hstack([ONES, Z / 2]), S, Y),
    wide: (np.zeros(21), np.diag([1e8] * 20 + [9]), np.hstack([WIDE, ONES]), 1e-6 * EYE, Y),
    masked: (np.zeros(D), np.eye(D), X[KEEP], S[:8, :8], Y[KEEP]),
    nan_observations: (np.zeros(D), np.eye(D), X[KEEP], S[:8, :8], Y[KEEP]),
    two_observed_sites: (
        np.zeros(D),
        np.eye(D),
        np.vstack([X[:5], -X[5:] / 2]),
        block_diag(S[:5, :5], 4 * np.eye(7)),
        Y,
    ),
    conditioned: (np.zeros(D), np.eye(D), X, S, Y),
    random_walk: (np.zeros(N), np.minimum.outer(LAGS[1:], LAGS[1:]) / 4, EYE, S, Y),
    scanned: (np.zeros(N + 1), 0.5 ** abs(LAGS - LAGS[:, None]), np.hstack([0 * ONES, EYE]), S, Y),
    built_in: (MEAN, COV, X, np.diag(SD**2), Y),
    sparse_design: (np.zeros(J), 4 * np.eye(J), Z, S, Y),
}


@pytest.mark.parametrize("model", BY_HAND)
def test_matches_sixty_digit_arithmetic(model):
    post = exact(model)
    mean, cov, evidence = by_mpmath(*BY_HAND[model])
    sites, sd = post.structure.exact_sites, np.sqrt(np.diag(cov))
    assert np.hstack([post.mean[s].ravel() for s in sites]) == pytest.approx(mean, rel=1e-9, abs=0)
    assert np.hstack([post.std[s].ravel() for s in sites]) == pytest.approx(sd, rel=1e-9, abs=0)
    assert abs((post.solution.cov(sites) - cov) / np.outer(sd, sd)).max() < 1e-9
    assert post.log_evidence == pytest.approx(evidence, abs=1e-9)
    assert ("Woodbury" in post.method) == (model in (wide, scanned))


def flat_priors():
    observe(X @ sample("w", REAL.expand([D])) + sample("b", dist.Normal().mask(False)))


def weighted():
    w = normal("w", (D,))
    with plate("rows", N), handlers.scale(scale=SD):
        observe(X @ w)


def graph_prior():
    f = sample("f", GraphNormal(GRAPH, 1.5, loc=normal("level", (), 2.0)))
    observe(f[np.arange(N) % 5])


def graph_observed():
    sample("y", GraphNormal(GRAPH, 0.5, loc=normal("m", (6,))), obs=Y.reshape(2, 6))


def zero_sum():
    table = sample("t", dist.ZeroSumNormal(0.5, (3, J)))
    observe(normal("b") + sample("u", dist.ZeroSumNormal(2.0, (J,)))[GROUP] + table.ravel())


def autoregressive_field():
    adjacency = nx.to_numpy_array(nx.cycle_graph(N))
    first = sample("f", dist.CAR(0.0, 0.8, 2.0, adjacency))
    observe(
        first + sample("g", dist.CAR(1.0, -0.4, 0.5, sparse.csr_matrix(adjacency), is_sparse=True))
    )


def several_outputs():
    W = sample("W", dist.Normal(0, 2).expand([20, 3]).to_event(2))
    tall = np.vstack([WIDE, WIDE**2, WIDE**3])
    observe(tall @ W + normal("b", (3,)), np.tile(SD, 3)[:, None], np.tile(X, (3, 1)))


def signals_on_one_graph():
    with plate("signals", 12):
        f = sample("f", GraphNormal(GRAPH))
    observe(f, y=WIDE[:, :6])


def log_normal():
    sample("y", dist.LogNormal(X @ normal("w", (D,)), 0.5), obs=SD)


def low_rank():
    w = sample("w", dist.LowRankMultivariateNormal(MEAN, ROOT[:, :1], SD[:D]))
    observe(X @ w)


def batched_covariances():
    w = sample("w", dist.MultivariateNormal(MEAN, scale_tril=np.stack([ROOT, ROOT / 3])))
    observe((w[GROUP % 2] * X).sum(1))


def rearranged():
    w = normal("w", (N,))
    a, b = jnp.split(w, 2)
    first = jnp.concatenate([b[::-1], jnp.pad(a[1:4], (1, 2), constant_values=2.0)])
    second = jnp.zeros(J).at[GROUP].add(w).at[1].set(w[0])[GROUP] - w.mean()
    third = jnp.where(KEEP, jnp.cumsum(w), 1.0) + jnp.roll(w, 2) + jnp.linalg.solve(NOISE, w)
    deterministic("total", first + second + jnp.convolve(w, MEAN, "same"))
    observe(first + second + third + jnp.diag(jnp.outer(SD, w)) + jnp.stack([a, b], 1).ravel())


def looped():
    w = normal("w", (D,))
    total = jax.lax.fori_loop(0, D, lambda j, t: t + w[j] * jnp.asarray(X)[:, j], jnp.zeros(N))
    observe(jax.lax.cond(True, lambda: jax.jit(jnp.negative)(total), lambda: 2 * total))


def reparametrised():
    handlers.reparam(centred, {"u": LocScaleReparam(0.0)})()


def constant_sites():
    matmul()
    sample("count", dist.Poisson(3.0), obs=2)
    numpyro.factor("offset", 1.5)


@pytest.mark.parametrize(
    "model",
    [
        *[flat_priors, weighted, graph_prior, graph_observed, zero_sum, autoregressive_field],
        *[several_outputs, signals_on_one_graph, log_normal, low_rank, batched_covariances],
        *[rearranged, looped, reparametrised, constant_sites],
    ],
)
def test_matches_the_hessian_of_numpyros_density(model):
    post = exact(model)
    means, covs, evidence = by_autodiff(model)
    assert set(post.mean) == set(means)
    for site in means:
        np.testing.assert_allclose(post.mean[site], means[site], atol=1e-9, rtol=0)
        np.testing.assert_allclose(post.cov(site), covs[site], atol=1e-9, rtol=0)
        np.testing.assert_allclose(post.std[site].ravel() ** 2, np.diag(covs[site]), rtol=1e-9)
    assert post.log_evidence == pytest.approx(evidence, abs=1e-9)
    assert ("one factorisation" in post.method) == (
        model in (several_outputs, signals_on_one_graph)
    )


@pytest.mark.parametrize("model", [graph_prior, signals_on_one_graph])
def test_a_large_graphs_constraints_give_what_a_basis_gives(model, monkeypatch):
    small = exact(model)
    expected = small.mean["f"], small.cov("f"), small.log_evidence
    monkeypatch.setattr(families, "BASIS_LIMIT", 0)
    post = exact(model)
    assert "sparse" in post.method
    for found, wanted in zip(
        (post.mean["f"], post.cov("f"), post.log_evidence), expected, strict=True
    ):
        np.testing.assert_allclose(found, wanted, atol=1e-10)
    draws = post.sample(20_000)["f"].reshape(20_000, -1)
    np.testing.assert_allclose(np.cov(draws.T), expected[1], atol=0.03)


@pytest.mark.parametrize("model", [matmul, wide, graph_prior, several_outputs, rearranged])
def test_draws_have_the_exact_moments(model):
    post = exact(model)
    draws = post.sample(20_000, seed=1)
    for site, values in draws.items():
        sd = post.std[site].ravel()
        scaled = (values - post.mean[site]).reshape(20_000, -1) / sd
        assert abs(scaled.mean(0)).max() < 0.035
        assert abs(scaled.T @ scaled / 20_000 - post.cov(site) / np.outer(sd, sd)).max() < 0.045
    np.testing.assert_array_equal(post.sample(5, seed=2)[site], post.sample(5, seed=2)[site])


def test_woodbury_and_the_tall_route_agree():
    settings = {"prior_scale": 30.0, "noise_scale": 0.1, "intercept": False}
    short = exact(linear_regression, WIDE, Y, **settings)
    # Each row twice, at half the precision, is the same likelihood.
    tall = exact(
        linear_regression,
        np.tile(WIDE, (2, 1)),
        np.tile(Y, 2),
        **settings | {"noise_scale": 0.1 * 2**0.5},
    )
    assert "Woodbury" in short.method and "QR" in tall.method
    np.testing.assert_allclose(short.mean["w"], tall.mean["w"], rtol=1e-9)
    np.testing.assert_allclose(short.cov("w"), tall.cov("w"), atol=1e-9)
    np.testing.assert_allclose(
        short.predict(WIDE).std["y"] ** 2 + 0.01, tall.predict(WIDE).std["y"] ** 2, rtol=1e-9
    )


def test_obs_mask_imputes_the_missing_values():
    def model():
        w = normal("w", (D,))
        with plate("rows", N):
            sample("y", dist.Normal(X @ w, 0.7), obs=np.where(KEEP, Y, np.nan), obs_mask=KEEP)

    post = exact(model)
    mean, cov, evidence = by_mpmath(*BY_HAND[masked])
    np.testing.assert_allclose(post.mean["y"], np.where(KEEP, Y, X @ mean), atol=1e-12)
    sd = np.sqrt(np.diag(X @ cov @ X.T) + 0.49)
    np.testing.assert_allclose(post.std["y"], np.where(KEEP, 0, sd), atol=1e-12)
    assert post.log_evidence == pytest.approx(evidence, abs=1e-10)


@pytest.mark.parametrize("noise", [0.5, 1e-30])  # the second makes entries of the factor underflow
def test_variances_on_a_large_grid_match_its_spectrum(noise):
    def model(y):
        observe(normal("level", (), 2.0) + sample("f", GraphNormal(laplacian)), noise, y)

    laplacian = nx.laplacian_matrix(nx.grid_2d_graph(75, 75))
    values, axes = np.linalg.eigh(nx.laplacian_matrix(nx.path_graph(75)).toarray())
    modes = 1 / (values + values[:, None] + noise**-2)
    modes[0, 0] = 0
    post = exact(model, np.zeros(75**2))
    wanted = (axes**2 @ modes @ axes.T**2).ravel()
    np.testing.assert_allclose(post.std["f"] ** 2, wanted, rtol=1e-9)
    level = 1 / (0.25 + 75**2 / noise**2)
    np.testing.assert_allclose(post.predict().std["y"] ** 2, wanted + level + noise**2, rtol=1e-9)


def test_a_model_gets_jax_arrays_back_as_jax_arrays():
    def model(y):
        rho = normal("rho")
        with handlers.condition(data={"y": y[1:]}):
            scan(
                lambda last, _: (sample("y", dist.Normal(rho * last)), None),
                y[0],
                None,
                length=N - 1,
            )

    y = np.float32(Y).astype(float)
    assert exact(model, jnp.asarray(y)).mean["rho"] == pytest.approx(
        y[1:] @ y[:-1] / (1 + y[:-1] @ y[:-1]), rel=1e-12
    )


def test_gaps_pass_through_a_transformed_observation_unless_the_model_fills_them():
    def logged(y):
        observe(X @ normal("w", (D,)), y=jnp.log(y))

    def filled(y):
        w = normal("w", (D,))
        observe(X @ w, y=jnp.asarray(y).at[np.isnan(y)].set(sample("gaps", REAL.expand([4]))))

    y = np.where(KEEP, Y, np.nan)
    for post in (exact(logged, np.exp(y)), exact(filled, y)):
        np.testing.assert_allclose(post.mean["w"], by_mpmath(*BY_HAND[masked])[0], rtol=1e-12)


def test_many_groups_stay_sparse_and_match_the_textbook_formula():
    groups, each = 6000, 3
    y = np.random.default_rng(1).normal(2.0, 1.5, (groups, each))

    def model(group, y):
        observe(normal("b", (), 10.0) + normal("u", (groups,), 0.5)[group], 1.0, y)

    post = exact(model, np.repeat(np.arange(groups), each), y.ravel())
    between = 0.25 + 1 / each
    variance = 1 / (groups / between + 0.01)
    b = variance * y.mean(1).sum() / between
    assert "sparse" in post.method
    assert (post.mean["b"], post.std["b"]) == pytest.approx((b, variance**0.5), rel=1e-10)
    np.testing.assert_allclose(post.mean["u"], 0.25 / between * (y.mean(1) - b), atol=1e-10)


def test_a_nonlinear_deterministic_site_is_estimated_from_draws():
    def model():
        b = normal("b")
        deterministic("growth", jnp.exp(b))
        observe(b * ONES[:, 0])

    post = exact(model)
    expected = np.exp(post.mean["b"] + post.std["b"] ** 2 / 2)
    assert post.mean["growth"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("design", "named"),
    [
        (np.column_stack([X, X[:, 0] - X[:, 2]]), r"w\[0\], w\[2\], w\[3\]\."),
        (X * [1, 0, 1], r"w\[1\]\."),
        (WIDE, "w"),
    ],
)
def test_an_improper_posterior_is_an_error_that_names_the_direction(design, named):
    with pytest.raises(ImproperPosteriorError, match=f"improper.*determine {named}"):
        exact(lambda: observe(design @ sample("w", REAL.expand(design.shape[1:]))))


def test_as_many_soft_constraints_as_coordinates_do_not_make_a_prior_proper():
    def contrasts(y):
        z = sample("z", REAL.expand([J]))
        sample("ring", dist.Normal(z - z[np.arange(J) - 1], 0.3), obs=np.zeros(J))
        observe(z[GROUP] - z[0], y=y)

    with pytest.raises(ImproperPosteriorError, match="determine z"):
        exact(contrasts, Y)


def tied(scale):
    level = normal("level")
    observe(sample("each", dist.Normal(level, scale).expand([J]))[GROUP])


def vague(design, scale):
    observe(design @ normal("w", design.shape[1:], 1 / scale))


@pytest.mark.filterwarnings("ignore:the prior overwhelms")
@pytest.mark.parametrize("backend", [exact, fit])
@pytest.mark.parametrize(
    "model",
    [tied, partial(vague, np.c_[ONES, Z]), partial(vague, np.tile(WIDE[:6], (2, 3)))],
    ids=["tied", "redundant columns", "repeated wide rows"],
)
def test_scales_that_double_precision_cannot_resolve_are_refused(backend, model):
    def whole(scale):
        model(scale if backend is exact else scale * sample("s", dist.LogNormal(0.0, 0.1)))

    loose, tight = (backend(whole, scale) for scale in (1e-6, 1e-10))
    site = "level" if model is tied else "w"
    ratio = 1 if model is tied else 1e4
    error = 1e-6 if backend is exact else 0.07  # four standard errors of two sds from 4,000 draws
    np.testing.assert_allclose(tight.std[site], ratio * loose.std[site], rtol=error)
    with pytest.raises(ImproperPosteriorError, match="double precision"):
        backend(whole, 1e-17)


def test_analyze_keeps_the_larger_of_two_clashing_sites():
    structure = analyze(lambda: observe(X @ (normal("a") * normal("w", (D,))) + normal("b")))
    assert (structure.exact_sites, structure.sampled_sites) == (("w", "b"), ("a",))
    assert "not linear in 'a' and 'w'" in str(structure)
