"""A sampled site inside a reversed scan keeps the order in which NumPyro's density reads it."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.contrib.control_flow import scan

from ppl_inference import fit, nuts

Y = np.array([0.0, 0.2, 6.0])


def volatile(y, reverse):
    def step(_, value):
        spread, effect = sample("spread", dist.LogNormal()), sample("effect", dist.Normal(0, 0.5))
        return None, sample("y", dist.Normal(effect, spread), obs=value)

    scan(step, None, y, reverse=reverse)


@pytest.mark.parametrize(("backend", "method"), [(fit, "importance"), (nuts, "nuts")])
def test_a_reversed_scan_is_a_forward_scan_of_the_reversed_data(backend, method):
    backwards, forwards = backend(volatile, Y, True), backend(volatile, Y[::-1], False)
    assert method in backwards.method
    np.testing.assert_allclose(backwards.mean["spread"], forwards.mean["spread"], rtol=0.2)
    assert backwards.mean["spread"][0] > 2 * backwards.mean["spread"][2]
