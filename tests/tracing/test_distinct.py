"""A program without its repeats gives what the program gives, for less work."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from ppl_inference.tracing.distinct import distinct_sparse_rows, without_repeats
from ppl_inference.tracing.program import trace

ROWS = 2000


def functions(rng):
    """Of four weights, on data that repeat."""
    group, counts = rng.integers(4, size=ROWS), rng.poisson(2, ROWS)
    X = rng.choice([-0.0, 0.0, 1.5], (ROWS, 4))
    gappy, cuts = np.where(group == 1, np.nan, 1.0), np.array([-1.0, 0.5, 2.0])
    return {
        "design": lambda w: dist.Poisson(jnp.exp(X @ w)).log_prob(counts).sum(),
        "lookup": lambda w: dist.BetaBinomial(jnp.exp(w[group]), 2.0, 20).log_prob(counts),
        "ordinal": lambda w: dist.OrderedLogistic(w[group], cuts).log_prob(counts % 4).sum(),
        "signed zero": lambda w: 1 / (X[:, 0] * jnp.exp(w[group])),
        "nan": lambda w: jnp.where(group == 1, 0.0, jnp.sin(gappy * w[group])).sum(),
        "row sums": lambda w: jnp.tanh((jnp.cos(X * w) ** 2).sum(1)),
        "segments": lambda w: jax.ops.segment_sum(jnp.exp(w[group]) * counts, counts - 1, 3),
        "gradient": jax.grad(lambda w: jax.nn.softplus(w[group] * counts).sum()),
        "joined": lambda w: jnp.exp(jnp.concatenate([w[group], counts, -w])[::-1]).sum(),
        "filled": lambda w: jnp.take(jnp.exp(w[group] + counts), counts * 400, fill_value=7.0),
        "position": lambda w: (jnp.cos(jnp.exp(w[group])) * (np.arange(ROWS) > 700)).sum(),
    }


@pytest.mark.parametrize("name", functions(np.random.default_rng(0)))
@settings(max_examples=2, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000))
def test_the_values_are_those_of_jax(name, seed):
    rng = np.random.default_rng(seed)
    function, w = functions(rng)[name], rng.normal(size=4)
    program = trace(function, w)[0]
    shorter = without_repeats(program, w)
    assert shorter.work < 0.7 * program.folded().work
    with jax.enable_x64(True):
        np.testing.assert_allclose(shorter(w)[0], jax.jit(function)(w), rtol=1e-11)


def test_rows_that_a_hash_cannot_tell_apart_stay_apart():
    rows = np.tile([[1e20, 1.0], [1e20, 2.0]], (50, 1))
    first, number = distinct_sparse_rows(sparse.csr_array(rows))
    np.testing.assert_array_equal(rows[first][number], rows)
    assert len(distinct_sparse_rows(sparse.csr_array(rows[:, 1:]))[0]) == 2
