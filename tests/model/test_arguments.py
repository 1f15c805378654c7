"""Every array among the arguments gets the same checks, whatever it is wrapped in."""

import pickle
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpyro import sample

from model.cases import BATCH_BOUND, GROUP, Pair, Record, T, Y, line, slope
from ppl_inference import exact
from ppl_inference.model.prepare import prepare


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


def test_a_model_may_be_annotated_with_a_type_that_is_not_imported():
    def mean(y: OnlyForTheTypeChecker):  # noqa: F821
        sample("y", dist.Normal(sample("mu", dist.Normal()), 1), obs=y)

    assert exact(mean, np.array([3.0, 3.0])).mean["mu"] == pytest.approx(2.0)
