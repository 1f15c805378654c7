"""Recursions stay cheap to read: a `cumsum` telescopes, and a branching one is given up."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.contrib.control_flow import scan
from scipy import stats

from ppl_inference import exact, fit, marginalize
from ppl_inference.linalg.arrays import NUMPY
from ppl_inference.model.prepare import prepare
from ppl_inference.model.structure import read
from ppl_inference.rows.collapsed import Collapsed
from ppl_inference.rows.varying import VaryingReader
from ppl_inference.tracing.program import evaluate

STEPS = 60
Y = np.random.default_rng(0).normal(size=(STEPS, 2)).cumsum(0)
WALKS = {
    "plain": lambda q, e, a: jnp.cumsum(q * e, 0),
    "scaled afterwards": lambda q, e, a: q * jnp.cumsum(e, 0) + e,
    "with a drift": lambda q, e, a: jnp.cumsum(a - e / q, 0),
    "from a start": lambda q, e, a: jnp.cumsum(jnp.concatenate([a * np.ones((1, 2)), q * e]), 0)[
        1:
    ],
    "across": lambda q, e, a: jnp.cumsum(q * e, 1),
    "twice": lambda q, e, a: jnp.cumsum(jnp.cumsum(q * e, 0), 0),
    "both ways": lambda q, e, a: jnp.cumsum(q * e, 0) + jnp.cumsum(e, 1),
}


@pytest.mark.parametrize("name", WALKS)
def test_a_summed_walk_has_the_density_and_the_draws_of_the_dense_form(name):
    def model():
        steps = sample("e", dist.Normal().expand(Y.shape))
        level = WALKS[name](sample("q", dist.HalfNormal()), steps, sample("a", dist.Normal()))
        sample("y", dist.Normal(level, 0.5), obs=Y)

    collapsed = Collapsed(VaryingReader(read(prepare(model, (), {}))))
    phi = np.tile(evaluate(collapsed.coefficients, {"q": np.array(0.7)})[:, None], 2000)
    logs, z = collapsed.log_density(NUMPY, phi, np.random.default_rng(0))
    wanted = exact(handlers.condition(model, {"q": 0.7}))
    assert logs[0] + stats.halfnorm.logpdf(0.7) == pytest.approx(wanted.log_evidence, abs=1e-7)
    gaps = (collapsed.block(phi, z)["e"].mean(0) - wanted.mean["e"]) / wanted.std["e"]
    assert abs(gaps).max() < 0.1
    assert name == "twice" or collapsed.system.matrix.nnz < 10 * Y.size


def smoothing(y):
    a, b = sample("a", dist.Beta(1, 1)), sample("b", dist.Beta(1, 1))

    def step(state, value):
        level, trend = state
        sample("y", dist.Normal(level + trend, 1), obs=value)
        new = a * value + (1 - a) * (level + trend)
        return (new, b * (new - level) + (1 - b) * trend), None

    scan(step, (sample("level", dist.Normal()), sample("trend", dist.Normal())), y)


def test_smoothing_with_a_trend_is_sampled_whole():
    post = fit(smoothing, Y[:30, 0])
    assert post.method.startswith("importance") and "exponential" in post.structure.reasons["trend"]
    with pytest.raises(ValueError, match="exponential time"):
        handlers.seed(marginalize(smoothing), 0)(Y[:30, 0])
