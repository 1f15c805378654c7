import numpy as np
from arviz_base import from_dict
from arviz_stats import summary
from diagnostics.cases import OTHER_FORMULA, autoregressive
from hypothesis import given, settings
from hypothesis import strategies as st

from ppl_inference.samplers.convergence import by_parameter, diagnose


@settings(max_examples=20)
@given(st.integers(2, 4), st.integers(20, 300), st.floats(-0.9, 0.99), st.integers(0, 99))
def test_diagnostics_are_those_of_arviz(chains, draws, rho, seed):
    x = autoregressive(np.random.default_rng(seed), 3, rho, (chains, draws))
    x[..., 1] = np.exp(x[..., 1]) + np.arange(chains)[:, None]
    x[:, 1::2, 2] = x[:, :-1:2, 2]  # ties, as after rejected proposals
    theirs = summary(from_dict({"posterior": {"x": x}}), kind="diagnostics", round_to="none")
    for name, values in diagnose(by_parameter(x)).items():
        if name not in OTHER_FORMULA:
            np.testing.assert_allclose(values, theirs[name], rtol=1e-8, err_msg=name)


def test_standard_errors_are_the_spread_over_repeated_runs():
    x = autoregressive(np.random.default_rng(0), 600, rho=0.5, shape=(4, 400))
    x = by_parameter(x + 0.2 * x**2)
    found = diagnose(x)
    np.testing.assert_allclose(found["mcse_mean"].mean(), x.mean((1, 2)).std(), rtol=0.1)
    np.testing.assert_allclose(found["mcse_sd"].mean(), x.std((1, 2)).std(), rtol=0.1)
