"""The roles of primitives, and what the interpreter makes of them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax import lax
from jax.experimental.ode import odeint
from numpyro import handlers, sample
from numpyro.infer.util import potential_energy
from oracle import by_autodiff, by_mpmath

from ppl_inference import NotConjugateError, analyze, exact, fit, marginalize
from ppl_inference.model.prepare import prepare
from ppl_inference.model.structure import read
from ppl_inference.rows.collapsed import Collapsed
from ppl_inference.rows.varying import VaryingReader
from ppl_inference.samplers.target import Target

rng = np.random.default_rng(0)
A, Y = rng.normal(size=(4, 4)), rng.normal(size=4)
S = A @ A.T + 4 * np.eye(4)
OUTSIDE = np.array([1, 7, -9, -1])
X = np.array([0.0, 0.5, 2.0, 3.0])


def model_of(mean):
    return lambda: sample("y", dist.Normal(mean(sample("w", dist.Normal(Y, 2.0))), 1.0), obs=Y)


def assert_marginal(model, k):
    """The marginal density at `k`, a site on the real line, is the integral of NumPyro's."""
    target = Target(Collapsed(VaryingReader(read(prepare(model, (), {})))))
    evidence = by_autodiff(handlers.condition(model, {"k": k}))[2]
    assert target.density(np.array([[k]]))[0] == pytest.approx(evidence, abs=1e-9)


@jax.custom_jvp
def doubled(x):
    return 2 * x


doubled.defjvp(lambda x, t: (2 * x[0], 2 * t[0]))


def solved_in_parts(w):
    """Two right-hand sides, of which one is constant."""
    first, second = lax.custom_linear_solve(
        lambda x: (2 * x[0] - x[1], x[1]),
        (w, jnp.asarray(Y)),
        lambda _, b: ((b[0] + b[1]) / 2, b[1]),
        lambda _, b: (b[0] / 2, b[0] / 2 + b[1]),
    )
    return first * second


LINEAR = {
    "transposing broadcast": lambda w: lax.broadcast_in_dim(
        w.reshape(2, 2), (2, 2), (1, 0)
    ).ravel(),
    "and a new axis": lambda w: lax.broadcast_in_dim(w.reshape(2, 2), (2, 1, 2), (2, 0)).ravel(),
    "counts from booleans": lambda w: jnp.matmul(A > 0, A > 0, preferred_element_type=float) @ w,
    "zero for no group": lambda w: jnp.take(w, OUTSIDE, mode="fill", fill_value=0.0),
    "a value for no group": lambda w: (A @ w + 1).at[OUTSIDE].get(mode="fill", fill_value=2.5),
    "clipped": lambda w: jnp.take(w, OUTSIDE, mode="clip"),
    "unsigned index": lambda w: jnp.take(w, np.array([1, 3, 3, 0], np.uint8)),
    "solve": lambda w: jnp.linalg.solve(A, w + 1),
    "positive solve": lambda w: jax.scipy.linalg.solve(S, w + 1, assume_a="pos"),
    "solve in parts": solved_in_parts,
    "custom rule": doubled,
    "polynomial": lambda w: jnp.polyval(w, X),
    "constant polynomial": lambda w: jnp.polyval(w[:1], X),
    "empty batched product": lambda w: w + jnp.einsum("bi,bi->b", A[:, :0], jnp.outer(w, Y)[:, :0]),
}


@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_mean_is_solved(name):
    with jax.enable_x64(True):  # from values, since JAX cannot differentiate all of these
        mean = jax.jit(LINEAR[name])
        offset, *columns = (np.asarray(mean(w)) for w in np.vstack([np.zeros(4), np.eye(4)]))
    wanted = by_mpmath(Y, 4 * np.eye(4), (columns - offset).T, np.eye(4), Y - offset)
    post = exact(model_of(LINEAR[name]))
    for got, want in zip([post.mean["w"], post.cov("w"), post.log_evidence], wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-10)


@pytest.mark.parametrize(
    "mean",
    [
        lambda w: jax.scipy.sparse.linalg.cg(lambda v: S @ v, w, maxiter=2)[0],
        lambda w: jax.scipy.sparse.linalg.gmres(lambda v: S @ v, w, restart=1, maxiter=1)[0],
        lambda w: jnp.matmul(A, w, preferred_element_type=np.float16).astype(float),
    ],
)
def test_an_iteration_or_a_rounded_product_is_not_linear(mean):
    with pytest.raises(NotConjugateError, match="not linear in 'w'"):
        exact(model_of(mean))


@pytest.mark.parametrize(
    "mean", [lambda w: w[OUTSIDE], lambda w: jnp.take(w, OUTSIDE), lambda w: w[4] + Y]
)
def test_an_index_out_of_range_is_refused_unless_the_model_gives_it_a_meaning(mean):
    with pytest.raises(IndexError, match="out of range"):
        exact(model_of(mean))


def test_the_default_fill_of_a_table_of_any_type_is_refused_in_a_loop_too():
    def looped(w):
        return lax.scan(lambda _, i: (None, w[i]), None, OUTSIDE)[1]

    tables = [lambda w, x=x: w * jnp.take(x, OUTSIDE) for x in (Y, OUTSIDE, Y > 0)]
    for mean in (looped, *tables):
        with pytest.raises(IndexError, match="index 7"):
            exact(model_of(mean))


@pytest.mark.parametrize(
    ("scale", "conjugate"),
    [
        (lambda sd: jnp.take(sd * np.ones(4), OUTSIDE, fill_value=1.0), False),
        (lambda sd: sd + jnp.take(sd * np.ones(4), OUTSIDE, fill_value=0.0), True),
        (
            lambda sd: jax.scipy.linalg.solve_triangular(
                -abs(A) / sd, np.ones(4), unit_diagonal=True
            ),
            False,
        ),
        (doubled, True),
    ],
)
def test_noise_is_conjugate_only_if_every_scale_follows_it(scale, conjugate):
    def model():
        sd = jnp.sqrt(sample("v", dist.InverseGamma(3.0, 3.0)))
        sample("y", dist.Normal(sample("w", dist.Normal(0, sd)), scale(sd)), obs=Y)

    assert ("v" in analyze(model).exact_sites) == conjugate


CHOICES = {
    "NaN from the sampled site": lambda w, k: jnp.where(k < X, w * jnp.sqrt(X - k), w),
    "NaN without the block": lambda w, k: w * jnp.where(k < X, jnp.log(X - k), k),
    "infinite data": lambda w, k: jnp.where(k < X, w * jnp.log(X), 1.0),
    "three cases": lambda w, k: lax.select_n(
        (k < X).astype(np.int32) * (1 + (X > 2)), w, -w, 2 * w
    ),
}


@pytest.mark.parametrize("name", CHOICES)
def test_a_case_that_is_not_chosen_has_no_effect(name):
    def model():
        w, k = sample("w", dist.Normal(Y, 2.0)), sample("k", dist.Laplace())
        sample("y", dist.Normal(CHOICES[name](w, k), 1.0), obs=Y)

    target = Target(Collapsed(VaryingReader(read(prepare(model, (), {})))))
    with jax.enable_x64(True):  # the mean is affine in each entry of w alone
        offset, at_one = (np.asarray(CHOICES[name](jnp.full(4, w), 1.0)) for w in (0.0, 1.0))
        slope = at_one - offset
        seen = dist.Normal(offset + slope * Y, np.sqrt(1 + 4 * slope**2)).log_prob(Y).sum()
        wanted = float(seen + dist.Laplace().log_prob(1.0))
    assert target.density(np.array([[1.0]]))[0] == pytest.approx(wanted, abs=1e-10)
    if name == "infinite data":  # where the infinity is chosen, there is no density
        assert target.density(np.array([[-1.0]]))[0] == -np.inf


def test_fit_samples_a_change_point_whose_other_branch_is_nan():
    x = np.linspace(0, 10, 60)
    y = 1 + 2 * np.sqrt(np.maximum(x - 1, 0)) + np.random.default_rng(0).normal(0, 0.3, 60)

    def model(floor):
        a, b, c = (sample(name, dist.Normal(0, 4)) for name in "abc")
        mean = jnp.where(x > c, a + b * jnp.sqrt(jnp.maximum(x - c, floor)), a)
        sample("y", dist.Normal(mean, 0.3), obs=y)

    safe, plain = fit(model, 0.0), fit(model, -np.inf)
    assert "importance" in plain.method
    assert plain.mean["c"] == pytest.approx(safe.mean["c"], abs=1e-6)
    assert plain.log_evidence == pytest.approx(safe.log_evidence, abs=1e-6)


def test_what_a_scan_on_sampled_sites_computes_from_data_alone_is_data():
    def model():
        w, k = sample("w", dist.Normal(Y, 2.0)), sample("k", dist.Laplace())
        _, (powers, index) = lax.scan(lambda c, i: (c * k, (c, 3 - i)), 1.0, np.arange(4))
        sample("y", dist.Normal(w[index] * powers, 1.0), obs=Y)

    assert_marginal(model, 0.7)


def test_a_scale_may_be_the_product_of_two_negative_factors():
    def model():
        w, k = sample("w", dist.Normal(Y, 2.0)), sample("k", dist.Laplace())
        sample("y", dist.Normal(w, -(X + 1) * jax.nn.log_sigmoid(k)), obs=Y)

    assert_marginal(model, 0.7)


@jax.custom_vjp
def root(k):
    return lax.stop_gradient(jnp.sqrt(k))


root.defvjp(lambda k: (root(k), k), lambda k, g: (g / (2 * jnp.sqrt(k)),))


@jax.custom_jvp
def scaled(w, k):
    return w * lax.stop_gradient(k)


scaled.defjvp(lambda x, t: (scaled(*x), t[0] * x[1] + x[0] * t[1]))


@pytest.mark.parametrize(
    "curve",
    [
        lambda k: odeint(lambda z, t, k: -k * z, jnp.ones(()), jnp.asarray(X), k, rtol=1e-10),
        lambda k: root(k) * X,
        lambda k: scaled(X, k),
        lambda k: jnp.linalg.solve(S + k * A, Y),
        lambda k: lax.scan(lambda c, x: (root(k + c), c), 0.0, X)[1],
    ],
)
def test_the_marginals_gradient_uses_custom_derivative_rules(curve):
    def model():
        k, a = sample("k", dist.LogNormal()), sample("a", dist.Normal(0, 5))
        sample("y", dist.Normal(a + curve(k), 0.5), obs=Y)

    def by_hand():
        k = sample("k", dist.LogNormal())
        sample("y", dist.MultivariateNormal(curve(k), 25 + 0.25 * jnp.eye(4)), obs=Y)

    with jax.enable_x64(True):
        got, want = (
            float(jax.jit(jax.grad(lambda k, m=m: potential_energy(m, (), {}, {"k": k})))(0.1))
            for m in (marginalize(model), by_hand)
        )
    assert got == pytest.approx(want, rel=1e-7)


def test_a_site_that_shares_a_needed_derivative_rule_stays_out_of_the_block():
    def model():
        k, w = sample("k", dist.LogNormal()), sample("w", dist.Normal(0, 5))
        sample("y", dist.Normal(scaled(w, k), 0.5), obs=Y)

    assert not analyze(model).exact_sites
