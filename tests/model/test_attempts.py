"""A model may refuse made-up data with any exception, and a fault of the package still shows."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import sample

from ppl_inference import exact
from ppl_inference.model.attempts import attempt


class Refusal(Exception):
    pass


def strict(X, y=None):
    if not isinstance(X, np.ndarray) or X.shape[1] != 2:
        raise Refusal("two columns of NumPy's, please")
    sample("y", dist.Normal(X @ sample("w", dist.Normal().expand([2]))), obs=y)


def test_a_model_with_checks_of_its_own_is_labelled_and_streamed():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(12, 2)), rng.normal(size=12)
    post = exact(strict, pd.DataFrame(X[:6], columns=["a", "b"]), y[:6])
    assert list(post.summary().index) == ["w[a]", "w[b]"]
    for row, value in zip(X[6:], y[6:], strict=True):
        post = post.update(row, value)
    np.testing.assert_allclose(post.mean["w"], np.linalg.solve(X.T @ X + np.eye(2), X.T @ y))


def test_running_out_of_memory_is_no_refusal():
    def probe():
        raise MemoryError

    with pytest.raises(MemoryError):
        attempt(probe)
