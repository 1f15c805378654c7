"""The summary's diagnostics, where a plain call of ArviZ would go wrong."""

import numpy as np
import pytest
from diagnostics.cases import autoregressive

from ppl_inference.diagnostics.summary import diagnostics
from ppl_inference.samplers.convergence import by_parameter


@pytest.mark.parametrize("rho", [0.5, -0.5])
def test_standard_errors_are_the_spread_over_repeated_runs(rho):
    x = autoregressive(np.random.default_rng(0), 600, rho, shape=(4, 400))
    x = by_parameter(x + 0.2 * x**2)
    found = diagnostics(x[:100])
    np.testing.assert_allclose(found["mcse_mean"].mean(), x.mean((1, 2)).std(), rtol=0.1)
    np.testing.assert_allclose(found["mcse_sd"].mean(), x.std((1, 2)).std(), rtol=0.1)


def test_diagnostics_do_not_depend_on_the_unit():
    x, unit = by_parameter(autoregressive(np.random.default_rng(0), 2, 0.9)), 2.0**-70
    small = diagnostics(unit * x)
    for name, values in diagnostics(x).items():
        np.testing.assert_allclose(small[name], values * (unit if "mcse" in name else 1))


def test_one_chain_has_an_r_hat_that_shows_a_drift():
    x = np.random.default_rng(0).normal(size=(2, 1, 1001))
    x[1] += np.linspace(0, 3, 1001)
    steady, drifting = diagnostics(x)["r_hat"]
    assert steady < 1.01 and drifting > 1.1


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_constant_has_no_r_hat_and_no_error():
    found = diagnostics(np.full((1, 4, 100), 2.0))
    assert np.isnan(found["r_hat"]) and found["mcse_mean"] == 0 and found["ess_bulk"] == 400
