"""The statistics of the inner loops are ArviZ's."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from diagnostics.cases import autoregressive
from hypothesis import given, settings
from hypothesis import strategies as st

from ppl_inference.samplers.convergence import by_parameter, ess, r_hat
from ppl_inference.samplers.psis import leave_one_out, pareto_k


@settings(max_examples=20)
@given(st.integers(2, 4), st.integers(20, 300), st.floats(-0.9, 0.99), st.integers(0, 99))
def test_effective_size_and_r_hat_are_those_of_arviz(chains, draws, rho, seed):
    x = autoregressive(np.random.default_rng(seed), 3, rho, (chains, draws))
    x[..., 1] = np.exp(x[..., 1]) + np.arange(chains)[:, None]
    x[:, 1::2, 2] = x[:, :-1:2, 2]  # ties, as after rejected proposals
    x = by_parameter(x)
    np.testing.assert_allclose(ess(x), array_stats.ess(x, method="mean"), rtol=1e-8)
    np.testing.assert_allclose(r_hat(x), array_stats.rhat(x, method="split"), rtol=1e-8)


@pytest.mark.parametrize("draws", [100, 4000])
def test_psis_is_that_of_arviz_from_light_tails_to_hopeless_ones(draws):
    rng = np.random.default_rng(0)
    terms = -0.5 * rng.normal(1, np.geomspace(0.05, 1.5, 150), (draws, 150)) ** 2
    below = rng.random(terms.shape)
    elpd, lpd, pit, k = leave_one_out(terms, below)
    their_elpd, their_k, their_p = array_stats.loo(terms.T[:, None])
    weights = np.exp(array_stats.psislw(terms.T.copy())[0])
    assert k.min() < 0.3 and k.max() > 1
    np.testing.assert_allclose([elpd, k, lpd - elpd], [their_elpd, their_k, their_p], atol=1e-9)
    np.testing.assert_allclose(pit, (weights * below.T).sum(1), atol=1e-9)
    assert pareto_k(-terms[:, -1]) == pytest.approx(their_k[-1], abs=1e-9)
