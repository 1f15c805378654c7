"""The values of Python, NumPy, SciPy, JAX and networkx that a file can hold, as simpler parts.

A type is matched exactly, since a subclass may behave otherwise.
"""

import datetime as dt
import sys
from collections import OrderedDict
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import partial
from operator import itemgetter
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import jax
import numpy as np
from scipy import sparse

from ppl_models.frames import is_xarray
from ppl_models.sparse import SparseDesign

from ..model.containers import Container
from . import tables
from .tables import Parts

_COLLECTIONS: dict[type, str] = {tuple: "tuple", set: "set", frozenset: "frozenset"}
_MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered dict"}
_CONTAINERS = {list: "list", tuple: "tuple"} | _MAPPINGS
_FROM_TEXT: dict[type, str] = {Decimal: "decimal", Fraction: "fraction", UUID: "uuid"}
_FROM_TEXT |= {complex: "complex", float: "float"}
_SPARSE_FORMATS = ("csr", "csc", "coo", "lil", "dok", "dia", "bsr")
_NETWORKS = {
    (False, False): "Graph",
    (True, False): "DiGraph",
    (False, True): "MultiGraph",
    (True, True): "MultiDiGraph",
}


def taken_apart(value: Any) -> Parts | None:
    """A tag, and the keywords from which `BUILDERS[tag]` makes the value again."""
    return _of_python(value) or _of_numbers(value) or tables.taken_apart(value) or _of_others(value)


def _of_python(value: Any) -> Parts | None:
    kind = type(value)
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind], {"items": list(value)}
    if kind in _MAPPINGS:
        return _MAPPINGS[kind], {"keys": list(value), "values": list(value.values())}
    if kind in _FROM_TEXT:
        return _FROM_TEXT[kind], {"text": str(value)}
    if kind in (range, slice):
        return kind.__name__, {"start": value.start, "stop": value.stop, "step": value.step}
    if kind is bytes:
        return "bytes", {"text": value.hex()}
    if kind is dt.date:
        return "date", {"text": value.isoformat()}
    if kind in (dt.datetime, dt.time) and tables.is_known_zone(value.tzinfo):
        local = value.replace(tzinfo=None).isoformat()
        return kind.__name__, {"text": local, "zone": value.tzinfo, "fold": value.fold}
    if kind is dt.timedelta:
        return "timedelta", {"microseconds": value // dt.timedelta(microseconds=1)}
    if kind is dt.timezone:
        return "utc offset", {"offset": value.utcoffset(None)}
    if isinstance(value, dt.tzinfo) and (key := tables.zone_name(value)):
        return "time zone", {"key": key}
    return None


def _of_numbers(value: Any) -> Parts | None:
    if type(value) is np.ndarray and value.dtype == object:
        items = value.ravel().tolist()
        alike = _of_labels(items) if value.ndim == 1 else None
        return alike or ("objects", {"shape": list(value.shape), "items": items})
    if type(value) is np.ndarray and value.dtype == np.dtypes.StringDType():
        return "strings", {"items": value.astype(object)}
    if type(value) is np.recarray:
        return "record array", {"array": np.asarray(value)}
    if isinstance(value, np.generic) and value.dtype.kind in "biufcmMSU":
        item = value.view(np.int64).item() if value.dtype.kind in "mM" else value.item()
        wide = isinstance(item, np.generic)  # a long double has no Python type
        return "scalar", {"dtype": value.dtype.str, "value": np.asarray(value) if wide else item}
    if isinstance(value, jax.Array):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            data, impl = np.asarray(jax.random.key_data(value)), str(jax.random.key_impl(value))
            return "random key", {"data": data, "impl": impl}
        return "jax array", {"array": np.asarray(value)}
    if sparse.issparse(value) and value.ndim <= 2:
        if type(value) is not SparseDesign and not type(value).__module__.startswith("scipy."):
            return None
        rows = sparse.csr_array(value)
        form = {"shape": [*map(int, rows.shape)], "layout": value.format}
        form["matrix"] = isinstance(value, sparse.spmatrix)
        return "sparse", form | {"data": rows.data, "indices": rows.indices, "indptr": rows.indptr}
    return None


def _of_labels(items: list[Any]) -> Parts | None:
    """Row labels of one type as whole arrays, since there may be millions of them."""
    kinds = set(map(type, items))
    if kinds == {tuple} and len(set(map(len, items))) == 1 and items[0]:
        levels = [list(map(itemgetter(i), items)) for i in range(len(items[0]))]
        return "tuples", {"levels": [_objects([len(items)], level) for level in levels]}
    if kinds == {dt.date}:
        return "dates", {"ordinals": np.fromiter(map(dt.date.toordinal, items), int)}
    return tables.of_times(items) if len(kinds) == 1 else None


def _of_others(value: Any) -> Parts | None:
    if type(value) is Container:
        if value.kind in _CONTAINERS:
            return "container", {"kind": _CONTAINERS[value.kind], "steps": value.steps}
        if value.attrs is not None and value.kind.__module__.startswith("xarray."):
            return "container", {"kind": value.kind.__name__.lower(), "attrs": value.attrs}
    if is_xarray(value) and type(value) is sys.modules["xarray"].DataArray and not value.chunks:
        coords = {k: (x.dims, x.values, x.attrs) for k, x in value.coords.items()}
        about = {"dims": value.dims, "name": value.name, "attrs": value.attrs}
        return "data array", {"data": value.values, "coords": coords} | about
    networkx = sys.modules.get("networkx")
    if networkx and type(value) in [getattr(networkx, name) for name in _NETWORKS.values()]:
        keys = {"keys": True} if value.is_multigraph() else {}
        return "network", {
            "directed": value.is_directed(),
            "multiple": value.is_multigraph(),
            "nodes": [list(node) for node in value.nodes(data=True)],
            "edges": [list(edge) for edge in value.edges(data=True, **keys)],
            "attrs": value.graph,
        }
    return None


def _objects(shape: list[int], items: list[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _jax_array(array: np.ndarray) -> jax.Array:
    with jax.enable_x64(True):  # or else 64 bits would silently become 32
        return jax.device_put(array)


def _sparse(shape: list[int], layout: str, matrix: bool, **csr: np.ndarray) -> Any:
    kind = sparse.csr_matrix if matrix else sparse.csr_array
    rows = kind((csr["data"], csr["indices"], csr["indptr"]), tuple(shape))
    rows.check_format()  # compiled code trusts the indices
    return rows.asformat(_SPARSE_FORMATS[_SPARSE_FORMATS.index(layout)])


def _container(kind: str, steps: tuple | None = None, attrs: Any = None) -> Container:
    if attrs is None:
        return Container({name: own for own, name in _CONTAINERS.items()}[kind], steps)
    import xarray as xr

    return Container({"dataset": xr.Dataset, "dataarray": xr.DataArray}[kind], attrs=attrs)


def _data_array(**parts: Any) -> Any:
    import xarray as xr

    return xr.DataArray(**parts)


def _network(directed: bool, multiple: bool, nodes: list, edges: list, attrs: dict) -> Any:
    import networkx

    graph = getattr(networkx, _NETWORKS[directed, multiple])()
    graph.graph.update(attrs)
    graph.add_nodes_from(map(tuple, nodes))
    graph.add_edges_from(map(tuple, edges))
    return graph


def _moment(kind: Any, text: str, zone: dt.tzinfo | None, fold: int) -> Any:
    return kind.fromisoformat(text).replace(tzinfo=zone, fold=fold)


def _converted(kind: type, **only: Any) -> Any:
    (part,) = only.values()
    return kind(part)


def _mapping(kind: type, keys: list[Any], values: list[Any]) -> Any:
    return kind(zip(keys, values, strict=True))


BUILDERS: dict[str, Callable[..., Any]] = {
    **{tag: partial(_converted, kind) for kind, tag in (_COLLECTIONS | _FROM_TEXT).items()},
    **{tag: partial(_mapping, kind) for kind, tag in _MAPPINGS.items()},
    "range": lambda start, stop, step: range(start, stop, step),
    "slice": lambda start, stop, step: slice(start, stop, step),
    "bytes": lambda text: bytes.fromhex(text),
    "date": lambda text: dt.date.fromisoformat(text),
    "datetime": partial(_moment, dt.datetime),
    "time": partial(_moment, dt.time),
    "timedelta": dt.timedelta,
    "utc offset": dt.timezone,
    "time zone": ZoneInfo,
    "objects": _objects,
    "tuples": lambda levels: np.fromiter(zip(*levels, strict=True), object),
    "dates": lambda ordinals: np.fromiter(map(dt.date.fromordinal, ordinals.tolist()), object),
    "strings": lambda items: items.astype(np.dtypes.StringDType()),
    "record array": lambda array: array.view(np.recarray),
    "scalar": lambda dtype, value: np.array(value, dtype)[()],
    "random key": lambda data, impl: jax.random.wrap_key_data(data, impl=impl),
    "jax array": _jax_array,
    "sparse": _sparse,
    "container": _container,
    "data array": _data_array,
    "network": _network,
    **tables.BUILDERS,
}
