"""A warning names the user's line, however deep inside the package it arises."""

import inspect

import numpy as np
import pandas as pd
import pytest

from ppl_inference import exact
from ppl_inference.errors import warn
from ppl_models import linear_regression


def test_a_warning_names_the_line_that_called_the_package():
    rng = np.random.default_rng(0)
    X, y = pd.DataFrame(rng.normal(size=(9, 2))), pd.Series(rng.normal(size=9), range(1, 10))
    with pytest.warns(UserWarning, match="match only in part") as caught:
        _, line = exact(linear_regression, X, y), inspect.currentframe().f_lineno
    assert (caught[0].filename, caught[0].lineno) == (__file__, line)


def test_a_direct_warning_names_its_caller_and_keeps_its_category():
    with pytest.warns(RuntimeWarning, match="careful") as caught:
        warn("careful", RuntimeWarning)
    assert caught[0].filename == __file__
