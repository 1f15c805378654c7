"""Whatever `exact` accepts is affine, and whatever it or a later batch refuses is named."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpyro import plate, sample

from ppl_inference import NotConjugateError, exact

Y = np.array([0.3, -1.2, 2.0, 0.7])
M = np.random.default_rng(0).normal(size=(4, 4))
INDEX = np.array([2, 0, 0, 3])


def model_of(mean):
    def model():
        w, v = (sample(name, dist.Normal().expand([4])) for name in "wv")
        sample("y", dist.Normal(mean(w, v), 1.0), obs=Y)

    return model


@jax.custom_jvp
def claims_to_be_linear(x):
    return jnp.sin(x)


claims_to_be_linear.defjvp(lambda x, t: (claims_to_be_linear(*x), t[0]))

MEANS = {
    "relu": lambda w, v: jax.nn.relu(w),
    "clip": lambda w, v: jnp.clip(w, -50, 50),
    "floor": lambda w, v: jnp.floor(w),
    "stop_gradient": lambda w, v: jax.lax.stop_gradient(w),
    "mul": lambda w, v: w * v,
    "dot_general": lambda w, v: w @ w + Y,
    "exp": lambda w, v: jnp.exp(w),
    "abs": lambda w, v: jnp.abs(w),
    "integer_pow": lambda w, v: w**2,
    "div": lambda w, v: 1 / w,
    "convert_element_type": lambda w, v: w.astype(int) + 0.0,
    "gt": lambda w, v: jnp.where(w > 0, w, w),
    "sort": lambda w, v: jnp.sort(w),
    "reduce_max": lambda w, v: w.max() + Y,
    "cumprod": lambda w, v: jnp.cumprod(w),
    "scatter": lambda w, v: w.at[1].apply(jnp.exp),
    "scatter-mul": lambda w, v: w.at[1].multiply(w[0]),
    "argmax": lambda w, v: w + jnp.asarray(Y)[jnp.argmax(w)],
    "tanh": lambda w, v: jax.lax.scan(lambda c, x: (jnp.tanh(c) + x, c), 0.0, w)[1],
    "while": lambda w, v: jax.lax.while_loop(lambda x: x[0] < 1, lambda x: x + 1, w),
    "sin": lambda w, v: claims_to_be_linear(w),
    "solve": lambda w, v: jnp.linalg.solve(M + jnp.diag(w), Y),
    "convolve|conv": lambda w, v: jnp.convolve(w, w, "same"),
    "cond|lt": lambda w, v: jax.lax.cond(w[0] < 0, lambda: w, lambda: -w),
}


@pytest.mark.parametrize("operation", MEANS)
def test_a_nonlinear_mean_is_refused_with_its_site_operation_and_line(operation):
    said = rf"mean of 'y' is not linear in .*'w'.* through ({operation}).* \(test_refusals.py:\d+\)"
    with pytest.raises(NotConjugateError, match=said):
        exact(model_of(MEANS[operation]))


def latent_scale():
    sample("y", dist.Normal(0, jnp.exp(sample("s", dist.Normal()))), obs=Y)


def nonlinear_factor():
    numpyro.factor("penalty", -(sample("w", dist.Normal()) ** 4))


def subsampled():
    w = sample("w", dist.Normal())
    with plate("rows", 4, subsample_size=2) as rows:
        sample("y", dist.Normal(w), obs=jnp.asarray(Y)[rows])


def python_if():
    w = sample("w", dist.Normal())
    sample("y", dist.Normal(w if w > 0 else -w), obs=Y)


def with_prior(prior):
    return lambda: sample("y", dist.Normal(sample("w", prior)), obs=Y)


def with_likelihood(likelihood):
    return lambda: sample("y", likelihood(sample("w", dist.Normal())), obs=abs(Y).round())


def latent_mask():
    w = sample("w", dist.Normal())
    sample("y", dist.Normal(w).mask(w > Y), obs=Y)


def unscaled_prior():
    variance = sample("variance", dist.InverseGamma(2, 1))
    sample("y", dist.Normal(sample("w", dist.Normal()), jnp.sqrt(variance)), obs=Y)


def with_noise(scale):
    def model():
        sd = scale(sample("s", dist.InverseGamma(2, 1)))
        sample("y", dist.Normal(sample("w", dist.Normal(0, sd)), sd), obs=Y)

    return model


def mixed_variances():
    sd = jnp.sqrt(sample("s", dist.InverseGamma(2, 1).expand([2])).mean())
    sample("y", dist.Normal(sample("w", dist.Normal(0, sd)), sd), obs=Y)


def shared_coefficient():
    sd = jnp.sqrt(sample("s", dist.InverseGamma(2, 1).expand([2])))
    sample("y", dist.Normal(sample("w", dist.Normal(0, sd[0])), sd[INDEX % 2]), obs=Y)


class Skewed(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value) + value**3


@pytest.mark.parametrize(
    ("model", "said"),
    [
        (latent_scale, "scale of 'y' depends on 's'"),
        (nonlinear_factor, "'w'.*factor 'penalty' through integer_pow"),
        (subsampled, "plate 'rows' is subsampled"),
        (python_if, r"test_refusals.py:\d+.*`if` on the latent site 'w'"),
        (with_prior(dist.Laplace()), "'w'.*Laplace prior"),
        (with_prior(dist.LogNormal()), "'w'.*LogNormal prior"),
        (with_prior(dist.HalfNormal()), "'w'.*HalfNormal prior"),
        (with_prior(dist.TruncatedNormal(low=-50.0)), "'w'.*Truncated"),
        (with_prior(dist.Bernoulli(0.5)), "'w'.*Bernoulli"),
        (with_prior(dist.ImproperUniform(dist.constraints.positive, (), ())), "'w'.*Improper"),
        (with_prior(Skewed()), "'w'.*Skewed prior"),
        (with_likelihood(lambda w: dist.StudentT(3, w)), "'w'.*StudentT site 'y'"),
        (with_likelihood(lambda w: dist.Poisson(jnp.exp(w))), "'w'.*Poisson site 'y'"),
        (latent_mask, "'w'.*site 'y'"),
        (unscaled_prior, "'variance'"),
        (with_noise(lambda s: s), "'s'"),
        (with_noise(lambda s: jnp.sqrt(s + 1e-12)), "'s'"),
        (with_noise(lambda s: jnp.maximum(jnp.sqrt(s), 1e-9)), "'s'"),
        (mixed_variances, "'s'"),
        (shared_coefficient, "w is shared by rows with different noise"),
    ],
)
def test_other_models_are_refused_with_the_reason(model, said):
    with pytest.raises(NotConjugateError, match=said):
        exact(model)


LINEAR = {
    "negate": lambda a: -a,
    "scale": lambda a: a * Y / 3 + 1,
    "matrix": lambda a: M @ a,
    "transposed": lambda a: a @ M,
    "gather": lambda a: a[INDEX],
    "scatter": lambda a: jnp.ones(4).at[INDEX].add(a),
    "set": lambda a: a.at[1:3].set(a[0]),
    "reverse": lambda a: jnp.cumsum(a[::-1]),
    "centre": lambda a: a - a.mean(),
    "mask": lambda a: jnp.where(Y > 0, a, 2.0),
    "outer": lambda a: (M.T @ jnp.outer(a, Y) @ M).sum(0),
    "lanes": lambda a: (M[:2, :2] @ a.reshape(2, 2) * M[2:, 2:]).T.ravel(),
    "batched": lambda a: jnp.einsum("bij,bj->bi", M.reshape(2, 4, 2), a.reshape(2, 2)).sum(0),
    "difference": lambda a: jnp.pad(jnp.diff(a), (1, 0)),
    "recur": lambda a: jax.lax.scan(lambda c, x: (c / 2 + x, c), 1.0, a, reverse=True)[1],
    "solve": lambda a: jax.scipy.linalg.solve_triangular(M + 4 * np.eye(4), a),
}
PAIRS = {
    "add": jnp.add,
    "subtract": jnp.subtract,
    "splice": lambda a, b: jnp.hstack([a[:1], b[1:]]),
}
BENT = {
    "clip": lambda a: jnp.clip(a, -50, 50),
    "tiny square": lambda a: a + 1e-12 * a**2,
    "round": lambda a: jnp.round(a, 6),
    "softplus": jax.nn.softplus,
}
BENT_PAIRS = {"times": jnp.multiply, "larger": jnp.maximum}
OPERATIONS = LINEAR | PAIRS | BENT | BENT_PAIRS
expressions = st.recursive(
    st.sampled_from(["w", "v", "data"]),
    lambda inner: st.one_of(
        st.tuples(st.sampled_from(list(LINEAR)), inner),
        st.tuples(st.sampled_from(list(LINEAR)), st.tuples(st.sampled_from(list(LINEAR)), inner)),
        st.tuples(st.sampled_from([*PAIRS, *PAIRS, *BENT_PAIRS]), inner, inner),
        st.tuples(st.sampled_from([*BENT, *LINEAR]), inner),
    ),
    max_leaves=6,
)


def evaluate(tree, w, v):
    if isinstance(tree, str):
        return {"w": w, "v": v, "data": jnp.asarray(Y)}[tree]
    return OPERATIONS[tree[0]](*(evaluate(branch, w, v) for branch in tree[1:]))


def is_written_linearly(tree):
    return isinstance(tree, str) or (
        tree[0] in LINEAR | PAIRS and all(map(is_written_linearly, tree[1:]))
    )


@settings(max_examples=150)
@given(expressions)
@example(("times", ("clip", "data"), ("lanes", "w")))
def test_whatever_is_accepted_is_affine_and_solved_right(tree):
    try:
        post = exact(model_of(lambda w, v: evaluate(tree, w, v)))
    except NotConjugateError:
        assert not is_written_linearly(tree)
        return
    far = np.random.default_rng(1).normal(size=(4, 8)) * [[1e-3], [1], [1e3], [1e9]]
    with jax.enable_x64(True):
        at_each = jax.jit(jax.vmap(lambda z: evaluate(tree, *jnp.split(z, 2))))
        values = np.array(at_each(np.vstack([np.zeros(8), np.eye(8), far])))
    offset, design = values[0], (values[1:9] - values[0]).T
    slack = 1e-11 * (1 + abs(far).max(1, keepdims=True)) * (1 + abs(values[:9]).max())
    assert (abs(values[9:] - offset - far @ design.T) <= slack).all()
    mean = np.linalg.solve(np.eye(8) + design.T @ design, design.T @ (Y - offset))
    np.testing.assert_allclose(np.hstack([post.mean["w"], post.mean["v"]]), mean, atol=1e-8)


T = np.random.default_rng(2).uniform(1, 5, 30)
SEEN = 2 * T + np.random.default_rng(3).normal(size=30)
BATCH_BOUND = "depends on the other rows"


def line(x, y=None):
    sample("y", dist.Normal(sample("w", dist.Normal(0, 5)) * x), obs=y)


def slope(x, y):
    """The posterior mean of `w` in `line`."""
    return x @ y / (x @ x + 1 / 25)


BENDS = {
    "by the largest": lambda t: t / t.max(),
    "from the least": lambda t: t - t.min(),
    "centred": lambda t: t - t.mean(0),
    "position": lambda t: t + np.arange(len(t)),
    "size": lambda t: t / len(t),
}


@pytest.mark.parametrize("name", BENDS)
@pytest.mark.parametrize("fitted", [np.sort(T), np.array([2.0])], ids=len)
def test_one_new_row_does_not_escape_the_batch_test(name, fitted):
    post = exact(lambda t, y=None: line(BENDS[name](t), y), fitted, fitted)
    with pytest.raises(ValueError, match=BATCH_BOUND):
        post.predict(np.array([100.0]))
    with pytest.raises(ValueError, match=BATCH_BOUND):
        post.update(np.array([3.0]), 1.0)


def test_the_batch_test_does_not_hang_on_the_few_rows_that_it_uses():
    X = np.where(np.arange(200) == 1, 5.0, 1.0)[:, None]
    post = exact(lambda X, y=None: line((X / X.max(0))[:, 0], y), X, X[:, 0])
    with pytest.raises(ValueError, match=BATCH_BOUND):
        post.predict(X[:1])


@pytest.mark.parametrize("rows", [1, 30])
def test_a_trend_over_the_observations_alone_takes_no_new_row(rows):
    post = exact(lambda y: line(1.0 + np.arange(len(y)), y), SEEN[:rows])
    for new in SEEN[:1], SEEN[1:2]:
        with pytest.raises(ValueError, match=BATCH_BOUND):
            post.update(new)


def test_a_model_that_is_told_its_number_of_rows_is_tested_too():
    def sized(bend):
        def model(n, t, y=None):
            w = sample("w", dist.Normal(0, 5))
            with numpyro.plate("rows", n):
                sample("y", dist.Normal(w * bend(t.reshape(n))), obs=y)

        return exact(model, 30, np.sort(T), SEEN)

    assert sized(abs).predict(1, [9.0]).mean["y"] == pytest.approx(9 * slope(np.sort(T), SEEN))
    with pytest.raises(ValueError, match=BATCH_BOUND):
        sized(BENDS["by the largest"]).predict(1, [9.0])


LABELS = np.where(np.arange(300) == 2, "b", np.array(["a", "c"])[np.arange(300) % 2])


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (np.array, np.asarray),
        (list, np.array),
        (pd.array, np.asarray),
        (lambda g: pd.DataFrame({"g": g}), lambda d: d["g"]),
        (lambda g: pl.DataFrame({"g": g}), lambda d: d["g"].to_numpy()),
    ],
)
def test_codes_that_are_made_from_the_batch_are_refused(pack, unpack):
    def model(g, y=None):
        codes = pd.factorize(unpack(g), sort=True)[0]
        sample("y", dist.Normal(sample("u", dist.Normal().expand([3]))[codes]), obs=y)

    post = exact(model, pack(LABELS), np.arange(300.0))
    for new in ["c"], ["a", "c"]:  # the second lacks only a group that has one row in the fit
        with pytest.raises(ValueError, match=BATCH_BOUND):
            post.predict(pack(new))


@pytest.mark.parametrize("bend", [lambda t: t / jnp.max(t), lambda t: 1 + t - jnp.min(t)])
def test_batches_that_pass_by_luck_do_not_open_the_fast_path(bend):
    post = exact(lambda t, y=None: line(bend(t), y), np.full(5, 4), SEEN[:5])
    for y in SEEN[5:9]:
        post.predict(4)
        post = post.update(4, y)
    with pytest.raises(ValueError, match=BATCH_BOUND):
        post.predict(9)
    with pytest.raises(ValueError, match=BATCH_BOUND):
        post.update(9, 1.0)


def test_gaps_that_are_filled_from_the_batch_are_refused_in_a_recurring_one():
    post = exact(lambda t, y: line(jnp.where(jnp.isnan(t), jnp.nanmean(t), t), y), T, SEEN)
    post = post.update(T[:2], SEEN[:2]).update(T[2:4], SEEN[2:4])
    with pytest.raises(ValueError, match=BATCH_BOUND):
        post.update(np.array([1.0, np.nan]), SEEN[:2])
