"""Labelled data are matched with each other by row, and with the fit by column."""

import warnings

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpyro import sample

from model.cases import BATCH_BOUND, OFFSET, T, Y, line, slope
from ppl_inference import exact
from ppl_inference.model.prepare import prepare
from ppl_models import linear_regression

DESIGN = xr.DataArray(np.c_[T, OFFSET], {"row": np.arange(30), "col": ["a", "b"]})
SIGNAL = xr.DataArray(Y, {"row": np.arange(30)})


def by_values(X, y=None):
    w = sample("w", dist.Normal().expand([2]))
    sample("y", dist.Normal(X.values @ w), obs=None if y is None else y.values)


def as_matrix(X, y=None):
    sample("y", dist.Normal(X @ sample("w", dist.Normal().expand([2]))), obs=y)


@pytest.mark.parametrize("model", [linear_regression, by_values, as_matrix])
def test_the_axes_of_a_data_array_are_matched_by_name_and_label(model):
    post = exact(model, DESIGN, SIGNAL)
    wanted = post.predict().mean["y"]
    for new in DESIGN[:2], DESIGN[:2].sel(col=["b", "a"]), DESIGN[:2, ::-1].T:
        np.testing.assert_allclose(post.predict(new).mean["y"], wanted[:2])
    np.testing.assert_allclose(post.predict(DESIGN[3, ::-1]).mean["y"], wanted[3:4])
    with pytest.raises(ValueError, match="X lacks the column 'b'"):
        post.predict(DESIGN.assign_coords(col=["a", "c"]))
    with pytest.raises(ValueError, match="X and y have different row labels"):
        exact(model, DESIGN, SIGNAL[::-1])
    with pytest.raises(ValueError, match="X and y have row labels that match only in part"):
        post.update(DESIGN[1:5], SIGNAL[2:6])


def test_a_coordinate_is_data_too():
    def elapsed(start):
        return lambda y: line((y.day - start(y)).values / np.timedelta64(1, "D"), y.values)

    y = xr.DataArray(Y, {"day": pd.date_range("2020-01-01", periods=30)})
    post = exact(elapsed(lambda y: np.datetime64("2020-01-01")), y[:20]).update(y[20:])
    assert post.mean["w"] == pytest.approx(slope(np.arange(30.0), Y))
    with pytest.raises(ValueError, match=BATCH_BOUND):
        exact(elapsed(lambda y: y.day.min()), y[:20]).update(y[20:21])


def by_column(X, y):
    line(X["x"].values, y["y"].values)


TABLE = pd.DataFrame({"x": T, "y": Y}, pd.date_range("2020-01-01", periods=30))


@pytest.mark.parametrize("model", [linear_regression, by_column])
def test_row_labels_that_contradict_the_positions_are_refused(model):
    X, y = TABLE[["x"]], TABLE[["y"]]
    with pytest.raises(ValueError, match=r"X and y .* only in part: row 0 is labelled 2020-01-01"):
        exact(model, X[:-1], y[1:])
    with pytest.raises(ValueError, match="the same ones, in another order"):
        exact(model, X, y[::-1])
    with pytest.raises(ValueError, match="only in part"):
        exact(model, X, y).update(X[:3], y[1:4])


def test_a_default_index_that_partly_matches_gets_a_warning_at_the_callers_line():
    table = TABLE.reset_index(drop=True)
    with pytest.warns(UserWarning, match="only in part.*paired by position") as said:
        post = exact(line, table.x[:-1], table.y[1:])
    assert [warning.filename for warning in said] == [__file__]
    assert post.mean["w"] == pytest.approx(slope(T[:-1], Y[1:]))


def test_labels_that_agree_or_are_unrelated_pass_in_silence():
    gaps = pd.Index([np.nan, *range(29)])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        prepare(line, (TABLE.x, pd.Series(Y)), {})
        prepare(line, (pd.Series(T, gaps), pd.Series(Y, gaps)), {})
        other = TABLE.rename(columns={"y": "z"})
        prepare(linear_regression, (TABLE, other), {})


def test_a_frame_that_the_model_gets_has_its_columns_in_the_fits_order():
    post = exact(lambda X, y=None: line(X.values[:, 0], y), TABLE, Y)
    np.testing.assert_allclose(post.predict(TABLE[["y", "x"]]).mean["y"], slope(T, Y) * T)
