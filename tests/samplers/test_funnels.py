"""Coordinates without a funnel describe the same posterior."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer.util import constrain_fn, log_density, potential_energy

from ppl_inference.model.prepare import prepare
from ppl_inference.samplers.funnels import non_centred, without_funnels
from ppl_inference.samplers.unconstrained import Unconstrained
from ppl_inference.tracing.program import evaluate


def model(y):
    tau = numpyro.sample("tau", dist.LogNormal())
    with numpyro.plate("groups", 3):
        u = numpyro.sample("u", dist.MultivariateNormal(1.0, tau**2 * (jnp.eye(2) + 0.5)))
        with handlers.scale(scale=2.0):
            weighted = numpyro.sample("weighted", dist.Normal(0, tau))
        numpyro.sample("y", dist.Normal(u.sum(1) + weighted, 5), obs=y)


def test_the_density_changes_by_the_jacobian_alone():
    rng, call = np.random.default_rng(0), prepare(model, (np.arange(3.0),), {})
    tau, u, weighted = rng.lognormal(size=200), *rng.normal(size=(2, 200, 3, 2))
    near = {"tau": tau, "u": 1 + tau[:, None, None] * u, "weighted": (tau * weighted.T[0]).T}
    mapped = without_funnels(call, near)

    def sites(x):
        return {"tau": x[0], "u": x[1:7].reshape(3, 2), "weighted": x[7:]}

    def both(x):
        def values(x):
            return constrain_fn(mapped, (), {}, sites(x))

        jacobian = jax.jacfwd(lambda x: jnp.hstack([v.ravel() for v in values(x).values()]))(x)
        own = log_density(call.run, (), {}, values(x))[0]
        return -potential_energy(mapped, (), {}, sites(x)) - own, jacobian

    change, jacobian = evaluate(both, rng.normal(size=10) + 1)
    np.testing.assert_allclose(change, np.linalg.slogdet(jacobian)[1], rtol=1e-10)
    assert np.abs(jacobian[1:7, 0]).min() > 0  # u does follow tau


def test_a_sample_shape_counts_once():
    def shaped():
        tau = numpyro.sample("tau", dist.LogNormal())
        numpyro.sample("u", dist.StudentT(4, 1, tau), sample_shape=(3,))

    space = Unconstrained(non_centred(prepare(shaped, (), {})))
    assert space.shapes == {"tau": (), "u": (3,)}
    values = evaluate(space.constrain, np.array([np.log(2), -1, 0, 1]))
    np.testing.assert_allclose(values["u"], [-1, 1, 3])
