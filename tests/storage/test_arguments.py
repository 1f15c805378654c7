"""Every form of argument goes through a file, or is asked for again."""

import datetime as dt
import enum
import pickle
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace
from uuid import UUID
from zoneinfo import ZoneInfo

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpyro import sample
from scipy import sparse

from ppl_inference import exact, load
from ppl_inference.storage import archive
from ppl_inference.storage.values import decode, encode

from .cases import FITTED, LATER, Rows, X, Y

DAYS = pd.date_range("2024-03-30", periods=3, tz="Europe/Paris", name="day")
TABLE = pd.DataFrame(
    {
        "number": np.float32([1, np.nan, 3]),
        "text": ["a", None, "é"],
        "string": pd.array(["a", None, ""], "string"),
        "objects": pd.Series(["a", "b", "c"], dtype=object),
        "mixed": [1, "a", (2, None)],
        "category": pd.Categorical(["x", None, "y"], ["y", "x", "unused"], ordered=True),
        "bins": pd.cut([1, 2, 3], 2),
        "count": pd.array([1, None, 2**62 + 1], "Int64"),
        "flag": pd.array([True, None, False], "boolean"),
        "naive": pd.to_datetime(["2024-01-01", None, "2024-01-03"]),
        "zoned": DAYS,
        "date": [dt.date(2024, 1, day) for day in (1, 2, 3)],
        "span": pd.to_timedelta([1, 2, None], "h"),
        "month": pd.period_range("2024-01", periods=3, freq="M"),
        "arrow": pd.array([1.5, None, 2], "double[pyarrow]"),
        "rare": pd.arrays.SparseArray([0, 0, 1]),
    }
)
INDEXES = [DAYS, pd.RangeIndex(2, 8, 2), pd.MultiIndex.from_frame(TABLE[["text", "zoned"]])]
INDEXES += [pd.Index(TABLE[name]) for name in ("mixed", "category", "month", "objects", "text")]
POLARS = pl.DataFrame(
    {"x": [1.0, None], "day": [dt.date(2024, 1, 1)] * 2, "text": ["a", None]}
).with_columns(level=pl.Series(["b", "a"], dtype=pl.Enum(["b", "a"])))
VALUES = [
    *[
        None,
        True,
        2**80,
        -0.0,
        float("nan"),
        float("-inf"),
        1 + 2j,
        "\ud800",
        b"\0a",
        range(1, 9, 2),
    ],
    *[slice(None, 3), {1: (2, [3.5])}, {"$": "array"}, OrderedDict(b=1, a=2), {4}, frozenset([5])],
    *[Decimal("1.10"), Fraction(1, 3), UUID(int=5), dt.timedelta(1, 2, 3), dt.time(1, 2)],
    *[dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")), DAYS[1]],
    *[dt.datetime(2024, 1, 1, tzinfo=dt.UTC), pd.NA, pd.NaT, pd.Period("2024Q1"), pd.Timedelta(5)],
    *[
        np.float32(0.1),
        np.int8(0),
        np.longdouble(1) / 3,
        np.timedelta64("NaT", "s"),
        np.str_(""),
        np.str_("é"),
        np.datetime64("2024-01"),
        np.True_,
    ],
    *[np.array(["a", "bc"]), np.array([[1, "a"], [(2, 3), None]], object), np.zeros((0, 2), bool)],
    *[np.array(["a"], np.dtypes.StringDType()), np.rec.fromarrays([[1], [2.0]]), np.array(2.5)],
    *[
        {"a/b": np.ones(1), "a": {"b": np.zeros(1)}, "": np.ones(2)},
        jnp.arange(3),
        jax.random.key(4),
    ],
    *[TABLE["text"].array, TABLE["category"].array, POLARS, POLARS["level"], pa.table({"a": [1]})],
    xr.DataArray(np.eye(2), {"a": ["x", "y"]}, ("a", "b"), "name", {"unit": "m"}),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.npz"


def through_a_file(value, path):
    header = {"library": archive.LIBRARY, "format": archive.FORMAT}
    archive.write(path, encode(header | {"value": value}, for_pickle=False))
    stored = archive.read(path)
    return decode(stored.metadata["value"], stored)


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_with_its_type(value, path):
    found = through_a_file(value, path)
    assert (type(found), repr(found)) == (type(value), repr(value))


@pytest.mark.parametrize("index", INDEXES, ids=lambda index: type(index).__name__)
def test_a_frame_comes_back_with_its_types_and_its_index(index, path):
    frame = TABLE.set_axis(index)
    for value in (frame, frame[:0], frame.iloc[:, [0, 0, 1]], frame.iloc[:, :0]):
        pd.testing.assert_frame_equal(through_a_file(value, path), value, check_exact=True)
    pd.testing.assert_series_equal(through_a_file(frame["category"], path), frame["category"])


def test_many_labels_are_stored_as_whole_arrays(path):
    hours = pd.date_range("2024-10-26", periods=500, freq="h", tz="Europe/Paris")
    local = hours.tz_localize(None)
    pairs = pd.MultiIndex.from_arrays([local, hours])
    for labels in (hours.to_numpy(), pairs.to_numpy(), local.to_period("h").to_numpy(), hours.date):
        assert list(map(repr, through_a_file(labels, path))) == list(map(repr, labels))
        assert path.stat().st_size < 20 * len(labels)
    mixed = np.array([hours[0], hours[0].tz_convert("UTC"), hours[0].as_unit("s")], object)
    assert [(x.tz, x.unit) for x in through_a_file(mixed, path)] == [(x.tz, x.unit) for x in mixed]


def test_sparse_matrices_and_networks_come_back(path):
    for matrix in (sparse.coo_array(np.eye(2, 3)), sparse.csc_matrix(np.eye(2, dtype=bool))):
        found = through_a_file(matrix, path)
        assert (type(found), found.dtype, (found != matrix).nnz) == (type(matrix), matrix.dtype, 0)
    for graph in (nx.grid_2d_graph(2, 3), nx.MultiDiGraph([(2, 1, {"weight": 0.5}), (2, 1)])):
        found = through_a_file(graph, path)
        assert (type(found), list(found)) == (type(graph), list(graph))
        assert nx.utils.graphs_equal(found, graph)


@dataclass(frozen=True)
class Data:
    x: np.ndarray
    y: np.ndarray | None = None
    scale: float = 2.0

    def squares(self):
        return self.x**2


@dataclass
class Settings:
    power: int
    shift = 0.5


class Link(enum.Enum):
    PLAIN, SQUARE = 1, 2


@jax.tree_util.register_pytree_node_class
class Tree:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def tree_flatten(self):
        return (self.x, self.y), None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


def observe(x, y):
    sample("y", dist.Normal(x * sample("w", dist.Normal(0, 3))), obs=y)


def by_field(data):
    observe(data.x, data.y)


def by_key(data):
    observe(np.asarray(data["x"]), np.asarray(data["y"]))


def by_method(data):
    observe(data.squares(), data.y)


def by_kind(frame):
    observe(frame["x"].to_numpy() * (frame["kind"] == "a").to_numpy(), frame["y"].to_numpy())


def kinds(x):
    return np.where(x > 0.5, "b", "a")


def dataset(x, y):
    return xr.Dataset({"x": ("t", x), "y": ("t", y)}, {"t": np.arange(len(x))}, {"gain": 2.0})


FORMS = {
    "named tuple": (by_field, Rows),
    "dataclass": (by_field, Data),
    "namespace": (by_field, lambda x, y: SimpleNamespace(x=x, y=y)),
    "ordered dict": (by_key, lambda x, y: OrderedDict(x=x, y=y)),
    "nested": (lambda d: observe(d[1][0].x, d[2]), lambda x, y: {1: [Rows(x), "text"], 2: y}),
    "pair": (lambda pair: observe(*pair), lambda x, y: (jnp.asarray(x), y)),
    "settings": (lambda d: observe(d[0] ** d[2].power, d[1]), lambda x, y: (x, y, Settings(2))),
    "dataset": (lambda d: observe(d.x.values * d.gain, d.y.values), dataset),
    "polars": (by_kind, lambda x, y: pl.DataFrame({"x": x, "y": y, "kind": kinds(x)})),
    "pandas": (
        by_kind,
        lambda x, y: pd.DataFrame(
            {"x": x, "y": y, "kind": pd.Categorical(kinds(x), ["a", "b"])},
            pd.date_range("2024", periods=len(x), tz="Asia/Tokyo"),
        ),
    ),
}
ASKED_FOR_AGAIN = {
    "method": (by_method, Data),
    "class attribute": (
        lambda d: observe(d[0] + getattr(d[2], "shift", 0), d[1]),
        lambda x, y: (x, y, Settings(2)),
    ),
    "function": (
        lambda d: observe(d["f"](d["x"]), d["y"]),
        lambda x, y: {"x": x, "y": y, "f": np.sin},
    ),
    "enum": (
        lambda d: observe(d["x"] ** (2 if d["link"] is Link.SQUARE else 1), d["y"]),
        lambda x, y: {"x": x, "y": y, "link": Link.SQUARE},
    ),
    "enum key": (lambda d: observe(d[Link.PLAIN], d["y"]), lambda x, y: {Link.PLAIN: x, "y": y}),
    "pytree": (by_field, Tree),
    "defaultdict": (by_key, lambda x, y: defaultdict(list, x=x, y=y)),
}


def assert_alike(found, post, later):
    assert found.loo().elpd == post.loo().elpd
    np.testing.assert_array_equal(found.predict(later).std["y"], post.predict(later).std["y"])
    assert found.update(later).mean["w"] == post.update(later).mean["w"]


@pytest.mark.parametrize("name", FORMS)
def test_the_file_holds_these_arguments(name, path):
    model, form = FORMS[name]
    post, later = exact(model, form(X[FITTED, 0], Y[FITTED])), form(X[LATER, 0], Y[LATER])
    post.save(path)
    load(path, model).save(path)
    assert_alike(load(path, model), post, later)
    if model in (by_field, by_key, by_kind):  # pickle takes no lambda
        assert_alike(pickle.loads(pickle.dumps(load(path, model))), post, later)


@pytest.mark.parametrize("name", ASKED_FOR_AGAIN)
def test_load_asks_for_what_a_file_cannot_hold(name, path):
    model, form = ASKED_FOR_AGAIN[name]
    post, later = exact(model, form(X[FITTED, 0], Y[FITTED])), form(X[LATER, 0], Y[LATER])
    post.save(path)
    assert load(path).mean["w"] == post.mean["w"]
    parameter = model.__code__.co_varnames[0]
    with pytest.raises(ValueError, match=rf"arguments=\{{'{parameter}': \.\.\.\}}"):
        load(path, model)
    assert_alike(load(path, model, arguments={parameter: later}), post, later)
    restore, parts = post.__reduce__()
    assert_alike(restore(*parts), post, later)


def test_arguments_that_are_given_again_are_checked(path):
    def model(x, y, link):
        observe(link(x), y)

    exact(model, X[:, 0], Y, np.sin).save(path)
    with pytest.raises(ValueError, match="not the model"):
        load(path, model, arguments={"link": np.cos})
    with pytest.raises(ValueError, match="holds all of 'x'"):
        load(path, model, arguments={"link": np.sin, "x": X[:, 1]})
    with pytest.raises(ValueError, match="Pass model= too"):
        load(path, arguments={"link": np.sin})
