"""Rows and codes that reach the model by less usual ways get the same checks."""

from collections import UserDict
from types import MappingProxyType

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import sample

from ppl_inference import exact, nuts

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


def test_a_missing_row_with_no_group_gets_no_prediction():
    post = exact(grouped, np.append(GROUP, -1), np.append(T, np.nan))
    with pytest.raises(IndexError, match="pandas' code"):
        post.predict()


def test_a_nan_that_is_cast_to_an_index_is_no_group():
    def cast(group, y=None):
        grouped(jnp.asarray(group).astype(int), y)

    post = exact(cast, np.append(GROUP, np.nan), np.append(T, np.nan))
    np.testing.assert_allclose(post.mean["u"], exact(grouped, GROUP, T).mean["u"])
    with pytest.raises(IndexError, match="group has NaN at row 1"):
        post.predict([0.0, np.nan])
    with pytest.raises(IndexError, match="group has NaN at row 12"):
        exact(cast, np.append(GROUP, np.nan), np.append(T, 1.0))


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


def test_nuts_checks_indices_that_the_model_closes_over():
    with pytest.raises(IndexError, match="index 3 is out of range"):
        nuts(lambda y: grouped(GROUP + 1, y), T / 7)


def test_a_missing_code_is_not_added_to_the_last_group():
    def totals(group):
        parts = sample("parts", dist.Normal().expand([len(group)]))
        sample("y", dist.Normal(jnp.zeros(3).at[group].add(parts), 1), obs=np.ones(3))

    assert exact(totals, GROUP).mean["parts"] == pytest.approx(0.2)
    with pytest.raises(IndexError, match="pandas' code"):
        exact(totals, np.append(GROUP, -1))
