"""A lag written as an update in place, which a compiler can turn into a loop that overwrites it."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax import lax
from numpyro import deterministic, sample

from ppl_inference import exact, nuts
from ppl_inference.tracing.compiled import compile_with_data

LAGS = {
    "shift": lambda u: u.at[1:].set(u[:-1]),
    "scaled": lambda u: u.at[1:].set(0.5 * u[:-1]),
    "window": lambda u: lax.dynamic_update_slice(u, -u[:2], (1,)),
}
Y = np.array([0.3, 0.1, 1.2, 0.4, 2.0, 1.1])


@pytest.mark.parametrize("lag", LAGS.values(), ids=LAGS)
def test_compiled_values_and_gradients_are_the_uncompiled_ones(lag):
    def both(v):
        return lag(jnp.cumsum(v)), jax.grad(lambda v: (lag(jnp.cumsum(v)) ** 2).sum())(v)

    with jax.enable_x64(True):
        wanted = both(Y)
    np.testing.assert_allclose(compile_with_data(both, Y)(Y), wanted, rtol=1e-12)


def lagged(y):
    steps = sample("steps", dist.Normal(0, 1).expand([len(y)]))
    sample("y", dist.Normal(deterministic("level", LAGS["shift"](jnp.cumsum(steps))), 1), obs=y)


def test_a_model_with_a_lag_has_its_true_posterior():
    design = np.tri(6)[[0, 0, 1, 2, 3, 4]]
    mean = np.linalg.solve(design.T @ design + np.eye(6), design.T @ Y)
    np.testing.assert_allclose(exact(lagged, Y).mean["steps"], mean, atol=1e-12)
    np.testing.assert_allclose(nuts(lagged, Y, progress=False).mean["steps"], mean, atol=0.08)
