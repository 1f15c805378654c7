"""Every array among the arguments gets the same checks, whatever it is wrapped in."""

import pickle
import warnings
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpyro import sample

from ppl_inference import exact
from ppl_inference.model.prepare import prepare
from ppl_models import linear_regression

rng = np.random.default_rng(0)
T, GROUP, OFFSET = rng.uniform(1, 5, 30), np.arange(30) % 3, rng.uniform(40, 60, 30)
Y = 2 * T + rng.normal(size=30)
BATCH_BOUND = "depends on the other rows"


def line(x, y=None, offset=0.0):
    sample("y", dist.Normal(sample("w", dist.Normal(0, 5)) * x + offset), obs=y)


def slope(x, y):
    """The posterior mean of `w` in `line`."""
    return x @ y / (x @ x + 1 / 25)


class Pair(NamedTuple):
    x: Any
    y: Any = None
    offset: Any = 0.0


@dataclass(frozen=True, slots=True)
class Record:
    x: Any
    y: Any = None
    offset: Any = 0.0


@jax.tree_util.register_pytree_node_class
class Node:
    def __init__(self, x, y, factor=1.0):
        self.x, self.y, self.factor = x, y, factor

    def tree_flatten(self):
        return (self.x, self.y), self.factor

    @classmethod
    def tree_unflatten(cls, factor, leaves):
        return cls(*leaves, factor)


def dataset(x, y):
    columns = {"x": x} if y is None else {"x": x, "y": y}
    return xr.Dataset({k: ("row", v) for k, v in columns.items()}, {"row": np.arange(len(x))})


def by_field(d):
    return d.x, d.y


WRAPPERS = {  # how to pack x and y, how the model unpacks them, and the name of x in an error
    "tuple": (lambda x, y: (x, y), tuple, r"d\[0\]"),
    "nested dict": (
        lambda x, y: {"in": {"x": x}, "y": y},
        lambda d: (d["in"]["x"], d["y"]),
        r"d\['in'\]\['x'\]",
    ),
    "list of pairs": (
        lambda x, y: [(x, 1), (y, "y")],
        lambda d: (d[0][0] * d[0][1], d[1][0]),
        r"d\[0\]\[0\]",
    ),
    "ordered dict": (lambda x, y: OrderedDict(x=x, a=y), lambda d: d.values(), r"d\['x'\]"),
    "default dict": (
        lambda x, y: defaultdict(float, x=x, y=y),
        lambda d: (d["x"] + d["absent"], d["y"]),
        r"d\['x'\]",
    ),
    "named tuple": (Pair, by_field, r"d\.x"),
    "dataclass": (Record, by_field, r"d\.x"),
    "namespace": (lambda x, y: SimpleNamespace(x=x, y=y), by_field, r"d\.x"),
    "registered pytree": (Node, by_field, r"d\[0\]"),
    "list of DataArrays": (
        lambda x, y: [xr.DataArray(x), y],
        lambda d: (d[0].values, d[1]),
        r"d\[0\]",
    ),
    "Dataset": (dataset, lambda d: (d.x.values, d.y.values if "y" in d else None), r"d\['x'\]"),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_arrays_in_a_container_are_fitted_streamed_and_checked(name):
    pack, unpack, place = WRAPPERS[name]
    post = exact(lambda d: line(*unpack(d)), pack(T[:26], Y[:26]))
    for i in range(26, 30):
        post = post.update(pack(T[i : i + 1], Y[i : i + 1]))
    assert post.mean["w"] == pytest.approx(slope(T, Y), rel=1e-12)
    np.testing.assert_allclose(post.predict(pack(T[:2], None)).mean["y"], slope(T, Y) * T[:2])
    with pytest.raises(ValueError, match=f"{place} has nan at row 1"):
        post.update(pack(np.array([1, np.nan]), Y[:2]))

    def centred(d):
        x, y = unpack(d)
        line(x - x.mean(), y)

    with pytest.raises(ValueError, match=BATCH_BOUND):
        exact(centred, pack(T, Y)).predict(pack(T[:2], None))


def test_a_list_of_groups_with_their_sizes():
    def model(groups, y=None):
        effects = (
            sample(f"u{k}", dist.Normal().expand([n]))[index] for k, (index, n) in enumerate(groups)
        )
        sample("y", dist.Normal(sum(effects)), obs=y)

    other = np.arange(30) // 15
    design = np.hstack([np.eye(3)[GROUP], np.eye(2)[other]])
    wanted = design @ np.linalg.solve(design.T @ design + np.eye(5), design.T @ Y)
    post = exact(model, [(GROUP, 3), (other, 2)], Y)
    found = post.predict([(GROUP[:4], 3), (other[:4], 2)]).mean["y"]
    np.testing.assert_allclose(found, wanted[:4])
    with pytest.raises(ValueError, match=r"Pass groups\[1\]\[0\] for the new rows"):
        post.predict([(GROUP[:4], 3)])


def test_what_the_model_receives():
    @dataclass
    class Doubled:
        x: Any

        def __post_init__(self):
            self.x = 2 * self.x

    @dataclass
    class Options:
        depth: int = 2

    seen, options, prior = {}, Options(), dist.Normal(np.zeros(2))
    given = {
        "numbers": [1, 2],
        "rows": [T[:2], T[2:4]],
        "mixed": [T, GROUP],
        "ragged": [[1, 2], [3]],
        "shape": (2, 3),
        "options": options,
        "prior": prior,
        "doubled": Doubled(T),
        "series": pd.Series(T),
    }
    prepare(lambda **kwargs: seen.update(kwargs), (), given).run()
    assert seen["numbers"].dtype == np.int64
    assert seen["rows"].shape == (2, 2)
    assert [x.dtype.kind for x in seen["mixed"]] == ["f", "i"]
    assert [list(x) for x in seen["ragged"]] == [[1, 2], [3]]
    assert seen["shape"] == (2, 3)
    assert seen["options"] is options
    assert seen["prior"] is prior
    np.testing.assert_array_equal(seen["doubled"].x, 2 * T)
    assert type(seen["series"]) is np.ndarray


def test_a_model_that_needs_its_series_or_its_stacked_rows_gets_them():
    post = exact(lambda x, y=None: line(x.values, y), pd.Series(T), Y)
    assert post.predict(pd.Series([2.0])).mean["y"] == pytest.approx(2 * slope(T, Y))
    post = exact(lambda table, y: line(table.x.values, y), pd.DataFrame({"x": T}), pd.Series(Y))
    assert post.mean["w"] == pytest.approx(slope(T, Y))
    post = exact(lambda rows, y: line(rows[:, 0], y), [np.array([1]), np.array([2.5])], Y[:2])
    assert post.mean["w"] == pytest.approx(slope(np.array([1, 2.5]), Y[:2]))


def from_record(d):
    line(d["rows"].x * d["options"]["factor"], d["rows"].y)


def test_nested_settings_carry_over_and_containers_survive_pickling():
    post = exact(from_record, {"rows": Record(T, Y), "options": {"factor": np.array(3.0)}})
    found = pickle.loads(pickle.dumps(post)).predict({"rows": Record(T[:2])}).mean["y"]
    np.testing.assert_allclose(found, slope(3 * T, Y) * 3 * T[:2])


def test_a_recurring_batch_sees_the_static_part_of_a_pytree():
    post = exact(lambda d: line(d.x * d.factor, d.y), Node(T[:26], Y[:26]))
    factors = np.r_[np.ones(29), 7.0]
    for i in range(26, 30):
        post = post.update(Node(T[i], Y[i], float(factors[i])))
    assert post.mean["w"] == pytest.approx(slope(T * factors, Y), rel=1e-12)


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


@pytest.mark.parametrize("rows", [1, 30])
def test_a_per_row_argument_that_is_left_out_is_named(rows):
    post = exact(line, T[:rows], Y[:rows], offset=OFFSET[:rows])
    wanted = slope(T[:rows], (Y - OFFSET)[:rows]) * T
    np.testing.assert_allclose(post.predict(T, offset=OFFSET).mean["y"], wanted + OFFSET)
    np.testing.assert_allclose(post.predict(T, offset=0.0).mean["y"], wanted)
    for leave_out in lambda: post.predict(T[:rows]), lambda: post.update(T[:2], Y[:2]):
        with pytest.raises(ValueError, match="Pass offset for the new rows"):
            leave_out()


@pytest.mark.parametrize(
    ("pack", "unpack", "said"),
    [
        (dict, lambda d: d, r"Pass d\['offset'\]"),
        (Pair, Pair._asdict, r"Pass d\.offset"),
        (Record, lambda d: {"x": d.x, "y": d.y, "offset": d.offset}, r"Pass d\.offset"),
        (
            lambda **columns: pd.DataFrame(columns),
            lambda d: {name: d[name].values for name in d},
            "d lacks the column 'offset'",
        ),
    ],
)
def test_a_per_row_entry_that_is_left_out_is_named(pack, unpack, said):
    post = exact(lambda d: line(**unpack(d)), pack(x=T, y=Y, offset=OFFSET))
    found = post.predict(pack(x=T[:2], offset=OFFSET[:2])).mean["y"]
    np.testing.assert_allclose(found, slope(T, Y - OFFSET) * T[:2] + OFFSET[:2])
    with pytest.raises(ValueError, match=said):
        post.predict(pack(x=T[:2]))


def test_an_argument_that_shifts_the_observations_is_needed_only_with_them():
    def model(x, y=None, baseline=0.0):
        line(x, None if y is None else y - baseline)

    post = exact(model, T, Y, OFFSET)
    assert post.predict(T[:1]).mean["y"] == pytest.approx(slope(T, Y - OFFSET) * T[0])
    with pytest.raises(ValueError, match="Pass baseline for the new rows"):
        post.update(T, Y)


def test_an_argument_with_its_rows_on_another_axis_is_not_taken_over():
    def model(x, y=None, offsets=(0.0, 0.0)):
        line(x, y, offsets[0] + offsets[1])

    with pytest.raises(ValueError, match="If offsets has an entry for each row, pass it"):
        exact(model, T, Y, [OFFSET, T]).predict(T[::-1])


def test_two_sites_take_new_rows_in_different_numbers():
    def model(parts):
        w = sample("w", dist.Normal(0, 5))
        for k, (x, y) in enumerate(parts):
            sample(f"y{k}", dist.Normal(w * x), obs=y)

    parts = list(zip(*(np.split(x, [10, 20, 21]) for x in (T, Y)), strict=True))
    assert exact(model, parts[:2]).update(parts[2:]).mean["w"] == pytest.approx(slope(T, Y))


def test_a_model_of_fixed_size_takes_new_rows_of_that_size():
    post = exact(lambda x, y: line(x.reshape(30), y), T, Y).update(T[::-1], Y)
    assert post.mean["w"] == pytest.approx(slope(np.r_[T, T[::-1]], np.r_[Y, Y]))
    with pytest.raises(ValueError, match=BATCH_BOUND):
        exact(lambda x, y: line(x.reshape(30) - x.mean(), y), T, Y).update(T + 1, Y)


def test_a_new_frame_may_hold_its_numbers_in_another_type():
    post = exact(lambda d, y=None: line(d["x"].to_numpy(), y), pl.DataFrame({"x": T}), Y)
    assert post.predict(pl.DataFrame({"x": [2]})).mean["y"] == pytest.approx(2 * slope(T, Y))


def test_transformed_observations_may_be_left_out():
    post = exact(lambda x, n=None: line(x, None if n is None else np.log1p(n)), T, GROUP)
    assert post.predict(T[:1]).mean["y"] == pytest.approx(slope(T, np.log1p(GROUP)) * T[0])


@pytest.mark.parametrize("rows", [1, 2])
def test_a_setting_as_long_as_the_rows_by_chance_carries_over(rows):
    def model(x, y=None, powers=(0,)):
        w = sample("w", dist.Normal().expand([len(powers)]))
        sample("y", dist.Normal(x[:, None] ** np.array(powers) @ w), obs=y)

    powers = (1, 2)[:rows]
    post = exact(model, T[:rows], Y[:rows], powers).update(T[rows:], Y[rows:])
    np.testing.assert_allclose(post.mean["w"], exact(model, T, Y, powers).mean["w"])


def test_rows_may_get_their_own_value_of_a_setting():
    post = exact(line, T, Y, offset=1.0)
    found = post.predict(T[:3], offset=OFFSET[:3]).mean["y"]
    np.testing.assert_allclose(found, slope(T, Y - 1) * T[:3] + OFFSET[:3])


def test_a_sound_model_is_no_longer_run_from_the_third_batch():
    post = exact(lambda d: line(d.x, d.y), Pair(T, Y))
    for i in range(2):
        post = post.update(Pair(T[i], Y[i]))
    traced = []

    def listen(event, *_, **__):
        traced.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    post.update(Pair(T[2], Y[2]))
    quiet = not traced
    post.update(Pair(T[:2], Y[:2]))
    jax.monitoring.unregister_event_duration_listener(listen)
    assert quiet
    assert traced


def test_a_pseudo_observation_counts_once_if_the_model_refuses_made_up_data():
    def model(share, y):
        if (share > 1).any():
            raise ValueError("a share is at most 1")
        w = sample("w", dist.Normal())
        sample("anchor", dist.Normal(w), obs=0.0)
        sample("y", dist.Normal(w * share), obs=y)

    post = exact(model, [1.0, 0.5], Y[:2]).update([1.0], Y[2:3])
    assert post.std["w"] ** -2 == pytest.approx(1 + 1 + 2.25)
