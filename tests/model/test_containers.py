"""Rows that reach the model inside objects, mappings or frames get the same checks."""

from collections import UserDict
from types import MappingProxyType

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import sample

from ppl_inference import exact

T, GROUP = np.arange(1.0, 13), np.arange(12) % 3


class Record:
    def __init__(self, x, y=None):
        self.x, self.y = x, y


def line(x, y):
    sample("y", dist.Normal(sample("w", dist.Normal(0, 10)) * x, 0.01), obs=y)


def test_an_object_of_the_users_own_class_is_taken_apart():
    post = exact(lambda d: line(d.x, d.y), Record(T, 2 * T))
    assert post.predict(Record(np.array([20.0]))).mean["y"] == pytest.approx([40], rel=1e-5)
    post = exact(lambda d: line(d.x / d.x.max(), d.y), Record(T, 2 * T))
    with pytest.raises(ValueError, match="depends on the other rows"):
        post.predict(Record(np.array([20.0])))


def test_new_rows_inside_a_function_are_refused():
    def loader(x):
        return lambda: x

    post = exact(lambda load, y=None: line(load() / load().max(), y), loader(T), 2 * T)
    with pytest.raises(ValueError, match="load holds rows inside a function"):
        post.predict(loader(2 * T))


def test_a_series_may_be_observed_and_used_again():
    def model(table):
        x = sample("x", dist.Normal(sample("mu", dist.Normal()), 1), obs=table["x"])
        line(x, table["y"])

    assert exact(model, pd.DataFrame({"x": T, "y": 2 * T})).mean["w"] == pytest.approx(2, rel=1e-5)


def grouped(group, y=None):
    sample("y", dist.Normal(sample("u", dist.Normal().expand([3]))[group], 1), obs=y)


@pytest.mark.parametrize("kind", [UserDict, MappingProxyType])
def test_any_plain_mapping_is_taken_apart(kind):
    def model(data):
        grouped(data["group"], data["y"])

    found = exact(model, kind({"group": GROUP, "y": T})).mean["u"]
    np.testing.assert_allclose(found, exact(grouped, GROUP, T).mean["u"])
    with pytest.raises(IndexError, match=r"data\['group'\] has -1"):
        exact(model, kind({"group": GROUP - 1, "y": T}))


def test_other_categories_than_the_fits_are_named():
    def coded(table, y=None):
        grouped(table["c"].cat.codes.values, y)

    post = exact(coded, pd.DataFrame({"c": pd.Categorical(list("abc") * 4)}), T)
    with pytest.raises(ValueError, match="other categories"):
        post.predict(pd.DataFrame({"c": pd.Categorical(["c", "b"])}))
