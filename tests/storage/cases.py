"""One result of each kind, and the questions that it must answer alike after it is stored.

The fixtures name these models, so they must stay as they are. This file also runs under the first
release, which made the fixtures of format 1.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import networkx as nx
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro import deterministic, plate, sample
from scipy import sparse

from ppl_inference import exact, fit, learn_graph, nuts
from ppl_models import (
    GraphNormal,
    graph_factor_analysis,
    linear_regression,
    log_degree,
    smooth_signals,
)


def noise(*shape, seed=0):
    """Irregular numbers that no release of NumPy will change."""
    return 1.4 * np.cos((np.arange(np.prod(shape)) + 1.0 + 1000 * seed) ** 2).reshape(shape)


X, GROUP = noise(30, 3), np.arange(30) % 4
Y = X @ [1.0, -2.0, 0.5] + 0.5 * GROUP + noise(30, seed=1)
FRAME = pd.DataFrame(X, columns=["age", "dose", "mass"], index=[f"r{i}" for i in range(30)])
TABLE = FRAME.assign(group=GROUP, y=Y)
WIDE = noise(30, 40, seed=2)
SPARSE = sparse.csr_array(WIDE[:, :8] * (WIDE[:, :8] > 0.8))
KNOWN = {"prior_scale": 2.0, "noise_scale": 1.0}
RUN = {"draws": 100, "chains": 2, "progress": False}

STEPS = noise(60, 5, seed=3)
SIGNALS = pd.DataFrame(STEPS.cumsum(1) + 0.2 * noise(60, 5, seed=4), columns=list("abcde"))
SIGNALS.iloc[3, 1] = np.nan


class Rows(NamedTuple):
    x: np.ndarray
    y: np.ndarray | None = None


def areal(group, X, y=None):
    u = sample("u", GraphNormal(nx.path_graph(4), loc=1.0))
    w = sample("w", dist.ZeroSumNormal(2.0, (3,)))
    deterministic("contrast", w[0] - w[1] + 1)
    deterministic("ratio", jnp.exp(w[0]))
    sample("y", dist.Normal(deterministic("mu", u[group] + X @ w), 1.0), obs=y)


def multilevel(group, X, y=None):
    tau = sample("tau", dist.HalfNormal(1.0))
    deterministic("tau2", tau**2)
    with plate("group", 4):
        u = sample("u", dist.Normal(0, tau))
    w = sample("w", dist.Normal(0, 3).expand([X.shape[1]]))
    sample("y", dist.Normal(u[group] + X @ w, 1.0), obs=y)


def from_table(table):
    w = sample("w", dist.Normal(0, 3).expand([4]))
    mean = w[table["group"].to_numpy()] * table["age"].to_numpy()
    sample("y", dist.Normal(mean, 1.0), obs=table["y"].to_numpy())


def from_dict(data):
    w = sample("w", dist.Normal(0, data["scale"]).expand([3]))
    sample("y", dist.Normal(data["x"] @ w, 1.0), obs=data["y"])


def from_xarray(X, y):
    w = sample("w", dist.Normal(0, 3).expand([3]))
    sample("y", dist.Normal(X.values @ w, 1.0), obs=y.values)


def from_record(rows):
    w = sample("w", dist.Normal(0, 3).expand([3]))
    sample("y", dist.Normal(rows.x @ w, 1.0), obs=rows.y)


def around_the_default(X, y=None):
    linear_regression(X, y)


def lazy(values):
    import dask.array as da

    return da.from_array(np.asarray(values), chunks=(10, *np.shape(values)[1:]))


def _cut(*arrays):
    return lambda part: tuple(x[part] for x in arrays)


class Case(NamedTuple):
    """`make(model, *rows(FITTED))` is the result."""

    model: object
    rows: object
    make: object = exact
    has_rows: bool = True


def _streamed(model, X, y):
    return exact(model, X[:10], y[:10]).update(X[10:], y[10:])


FITTED, LATER = slice(0, 24), slice(24, 30)
POSTERIORS = {
    "plain": Case(linear_regression, _cut(FRAME, Y), partial(exact, **KNOWN)),
    "bound": Case(partial(linear_regression, prior_scale=[1, 2, 3], noise_scale=1), _cut(X, Y)),
    "default_prior": Case(linear_regression, _cut(X, Y)),
    "outputs": Case(linear_regression, _cut(X, np.c_[Y, noise(30, seed=5)])),
    "wide": Case(linear_regression, _cut(WIDE, Y), partial(exact, **KNOWN)),
    "sparse": Case(linear_regression, _cut(SPARSE, Y), partial(exact, **KNOWN)),
    "areal": Case(areal, _cut(GROUP, FRAME, Y)),
    "table": Case(from_table, _cut(TABLE)),
    "dict": Case(from_dict, lambda part: ({"x": X[part], "y": Y[part], "scale": 2.0},)),
    "record": Case(from_record, lambda part: (Rows(X[part], Y[part]),)),
    "streamed": Case(linear_regression, _cut(X, Y), _streamed, False),
    "wrapped": Case(around_the_default, _cut(X, Y), _streamed, False),
    "forgotten": Case(areal, _cut(GROUP, X, Y), lambda *a: exact(*a).forget(0.5), False),
    "empty": Case(linear_regression, _cut(X, Y), lambda m, X, y: exact(m, X[:0], y[:0], **KNOWN)),
    "dask": Case(
        linear_regression, _cut(X, Y), lambda m, X, y: exact(m, lazy(X), lazy(y), **KNOWN), False
    ),
    "fit": Case(multilevel, _cut(GROUP, FRAME, Y), partial(fit, **RUN)),
    "nuts": Case(multilevel, _cut(GROUP, X, Y), partial(nuts, **RUN)),
}
GRAPHS = {
    "factor": lambda: learn_graph(graph_factor_analysis, SIGNALS, forbidden=nx.Graph(["ae"])),
    "smooth": lambda: learn_graph(smooth_signals, SIGNALS, degree=2).with_stability(2),
    "log_degree": lambda: learn_graph(
        log_degree, SIGNALS.to_numpy(), allowed=~np.eye(5, dtype=bool)
    ),
    "dask_graph": lambda: learn_graph(smooth_signals, lazy(SIGNALS), degree=2),
    "dask_factor": lambda: learn_graph(graph_factor_analysis, lazy(SIGNALS)),
}
NAMES = [*POSTERIORS, *GRAPHS, "graph_posterior"]


def make(name):
    if name in GRAPHS:
        return GRAPHS[name]()
    if name == "graph_posterior":
        return fit(graph_factor_analysis, SIGNALS.iloc[4:24, :3], **RUN | {"draws": 20})
    case = POSTERIORS[name]
    return case.make(case.model, *case.rows(FITTED))


def users_model(name):
    """The model that `load` must be given; None for a built-in one."""
    model = POSTERIORS[name].model if name in POSTERIORS else None
    return model if getattr(model, "__module__", None) == __name__ else None


def answers(name, result, *, lazy_rows=True):
    """Arrays by question. `lazy_rows` asks for Dask readings too, which a file does not hold."""
    if name in GRAPHS:
        return _of_graph(result, lazy_rows or not name.startswith("dask"))
    if name == "graph_posterior":
        return _of_table(result.edges) | {"weights": result.mean["weights"]}
    case, found = POSTERIORS[name], {}
    for site in {"w", "u", "intercept", "contrast", "tau2", "noise_variance"} & set(result.mean):
        if name != "empty" or site == "w":
            found |= {f"mean {site}": result.mean[site], f"std {site}": result.std[site]}
    if name != "empty":
        found["labels"] = np.array(list(result.summary(sites="w").index))
        prediction = result.predict(*case.rows(LATER))
        found |= {"predicted": prediction.mean["y"], "predicted sd": prediction.std["y"]}
    if name not in ("empty", "forgotten"):
        found["loo"] = result.loo(*(() if case.has_rows else case.rows(FITTED))).elpd
    if name not in ("fit", "nuts"):
        later = result.update(*case.rows(LATER))
        found |= {"updated": later.mean["w"], "updated sd": later.std["w"]}
        found["forgotten"] = later.forget(0.7).mean["w"]
    return {question: np.asarray(value) for question, value in found.items()}


def _of_graph(graph, with_rows):
    rows = SIGNALS[:5] if graph.nodes[0] == "a" else SIGNALS[:5].to_numpy()
    found = _of_table(graph.edges) | {"denoised": graph.denoise(rows).mean["signals"]}
    if with_rows:
        found |= {"signals": np.asarray(graph.signals), "readings": np.asarray(graph.readings)}
    if isinstance(graph.readings, np.ndarray):
        found["stability"] = graph.with_stability(1).stability.toarray()
    return found | {"objective": graph.objective, "text": np.array(repr(graph))}


def _of_table(table):
    return {f"edges {column}": np.array(table[column].tolist()) for column in table}


def assert_same(found, wanted, rtol=1e-9):
    assert found.keys() == wanted.keys()
    for question, value in wanted.items():
        if np.asarray(value).dtype.kind == "U":
            np.testing.assert_array_equal(found[question], value, err_msg=question)
        else:
            np.testing.assert_allclose(found[question], value, rtol, rtol / 100, err_msg=question)


def assert_as_recorded(name, found, recorded):
    """Against answers that another release, of this package or of SciPy, gave."""
    found, recorded = dict(found), dict(recorded)
    if "edges sign" in found.keys() - recorded.keys():  # before format 3, every edge was positive
        assert (found.pop("edges sign") == 1).all()
    if name == "factor":  # its stability is not stored, but learned anew by today's learner
        assert found.pop("stability").shape == np.shape(recorded.pop("stability"))
    if name in ("smooth", "log_degree", "dask_graph"):
        # `denoise` first fits three scales by finite differences. Fresh fits under SciPy 1.17 and
        # 1.18 differ there by 5e-6, with no storage involved.
        np.testing.assert_allclose(found.pop("denoised"), recorded.pop("denoised"), atol=1e-4)
    assert_same(found, recorded)
