"""Compute each distinct entry of a program's arrays only once.

A design of factors has few distinct rows, however many it has in all, and a count takes few values.
Two entries are the same, whatever the inputs, if one operation makes them from the same entries.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from . import numpy_forms, primitives
from .primitives import Role
from .program import Op, Program, apply_numpy, trace

_WORTH_A_LOOK = 3000  # entries of work, under which a second tracing costs more than it can save
_MOST_LEFT = 0.7  # of the work; lookups cost more for an entry than arithmetic does


class _Entries(NamedTuple):
    """An array that depends on the inputs. It equals `values[index]`."""

    values: Any  # a vector, which JAX traces
    index: np.ndarray


def without_repeats(program: Program, *example: np.ndarray) -> Program:
    """The same function with less work, if it has repeats. It is not fit to be differentiated."""
    program = program.folded()
    if program.work < _WORTH_A_LOOK:
        return program

    def shorter(*inputs: Any) -> list[Any]:
        return [_whole(x) for x in program.run(list(map(_all_distinct, inputs)), _apply)]

    with np.errstate(all="ignore"):
        found = trace(shorter, *example)[0]
    return found if found.work < _MOST_LEFT * program.work else program


def distinct_sparse_rows(matrix: Any) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct row first stands, and each row's number. A few repeats count as none."""
    every = np.arange(matrix.shape[0])
    if len(every):
        hashes = matrix.sorted_indices() @ np.random.default_rng(0).random((matrix.shape[1], 1))
        first, number = _distinct_rows(hashes)
        if len(first) < _MOST_LEFT * len(every) and not (matrix[first[number]] != matrix).nnz:
            return first, number
    return every, every


def _numbered(*columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For columns of counts: where each distinct row first stands, and each row's number."""
    key = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        if (int(key.max()) + 1) * (base := int(column.max()) + 1) >= 2**62:
            key = np.unique(key, return_inverse=True)[1]
        key = key * base + column
    _, first, number = np.unique(key, return_index=True, return_inverse=True)
    order = np.argsort(first)  # so that rows which all differ keep their places
    return first[order], np.argsort(order)[number]


def _apply(op: Op, operands: list[Any]) -> Sequence[Any]:
    varying = [i for i, x in enumerate(operands) if type(x) is _Entries]
    if not varying:
        return apply_numpy(op, operands)
    if op.role is Role.CUSTOM:
        return op.bodies[0].run(operands, _apply)
    rule = _RULES.get(op.role) if set(varying) <= set(op.data) else None
    rule = rule or (_entrywise if numpy_forms.is_entrywise(op.eqn) else None)
    avals = [v.aval for v in (*op.eqn.invars, *op.eqn.outvars)]
    if rule and op.numpy and all(x.size for x in avals) and (found := rule(op, operands)):
        return found
    return list(map(_all_distinct, op.bind(list(map(_whole, operands)))))


def _entrywise(op: Op, operands: list[Any]) -> list[_Entries] | None:
    shape = op.eqn.outvars[0].aval.shape
    if any(type(x) is _Entries and x.index.shape == shape and _in_order(*x) for x in operands):
        return None
    parts = [_as_entries(x) for x in operands]
    indices = [np.broadcast_to(x.index, shape).ravel() for x in parts]
    first, number = _numbered(*indices)
    picked = [
        taken(x.values, index[first[:1] if len(parts) == 2 and x.index.size == 1 else first])
        for x, index in zip(parts, indices, strict=True)
    ]
    return [_Entries(op.bind(picked)[0], number.reshape(shape))]


def _moved(op: Op, operands: list[Any]) -> list[_Entries] | None:
    """The operation moves the indices instead."""
    parts = [_as_entries(operands[i]) for i in op.data]
    starts = accumulate((len(x.values) for x in parts), initial=0)
    given = dict(enumerate(operands))
    given.update(zip(op.data, (x.index + next(starts) for x in parts), strict=True))
    if primitives.fill_value(op.eqn) is None:
        indices = apply_numpy(op, list(given.values()))
    elif (indices := [numpy_forms.gather(op.eqn, *given.values(), fill=-1)])[0].min() < 0:
        return None
    values = jnp.concatenate([x.values for x in parts]) if len(parts) > 1 else parts[0].values
    return [_Entries(values, np.asarray(index)) for index in indices]


def _summed(op: Op, operands: list[Any]) -> list[_Entries]:
    ((values, index),), axes, shape = operands, op.eqn.params["axes"], op.eqn.outvars[0].aval.shape
    rows = np.moveaxis(index, axes, range(-len(axes), 0)).reshape(prod(shape), -1)
    first, number = _distinct_rows(rows)
    rows = rows[first]
    kept, same = _distinct_rows(rows.T)
    terms = taken(values, rows[:, kept])
    if len(kept) < len(same):
        terms = terms * np.bincount(same).astype(terms.dtype)
    return [_Entries(lax.reduce_sum(terms, [1]), number.reshape(shape))]


def _scattered(op: Op, operands: list[Any]) -> list[_Entries] | None:
    """The same entry, sent to one place several times, goes there once with a factor."""
    updates, where = _as_entries(operands[2]), numpy_forms.destinations(op.eqn, operands[1])
    where, index = where[where >= 0], updates.index[where >= 0]
    if not len(where):
        return None
    (first, number), start = _numbered(where, index), jnp.asarray(_whole(operands[0]))
    terms = taken(updates.values, index[first]) * np.bincount(number).astype(start.dtype)
    return [_all_distinct(start.ravel().at[where[first]].add(terms).reshape(start.shape))]


def _multiplied(op: Op, operands: list[Any]) -> list[_Entries] | None:
    """A design matrix times a vector."""
    design, vector = operands
    if type(design) is _Entries or (design.ndim, vector.index.ndim) != (2, 1):
        return None
    if numpy_forms.dot_axes(op.eqn.params, 0, 2) != ([], [0], [1]):
        return None
    first, number = _distinct_rows(design)
    return [_Entries(op.bind([design[first], _whole(vector)])[0], number)]


_RULES: dict[Role, Callable[[Op, list[Any]], list[_Entries] | None]] = {
    Role.MOVE: _moved,
    Role.SUM: _summed,
    Role.SCATTER_ADD: _scattered,
    Role.DOT: _multiplied,
}


def _distinct_rows(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `_numbered`. Rows are compared bit by bit, so that −0 is not 0 and a NaN is itself."""
    matrix = np.ascontiguousarray(matrix)
    size = matrix.itemsize * matrix.shape[1]
    bits = matrix.view("u8" if size == 8 else f"V{size}").ravel()
    return _numbered(np.unique(bits, return_inverse=True)[1])


def _as_entries(x: Any) -> _Entries:
    if type(x) is _Entries:
        return x
    flat = np.ravel(x)
    first, number = _distinct_rows(flat[:, None])
    return _Entries(flat[first], number.reshape(np.shape(x)))


def _all_distinct(x: Any) -> Any:
    if not isinstance(x.dtype, np.dtype):  # a random key
        return x
    return _Entries(lax.reshape(x, [x.size]), np.arange(x.size).reshape(x.shape))


def _whole(x: Any) -> Any:
    return taken(*x) if type(x) is _Entries else x


def _in_order(values: Any, index: np.ndarray) -> bool:
    return len(values) == index.size and bool((index.ravel() == np.arange(index.size)).all())


def taken(values: Any, index: np.ndarray) -> Any:
    """`values[index]`, by the cheapest operation that gives it."""
    if not isinstance(values, jax.core.Tracer):
        return np.asarray(values)[index]
    if _in_order(values, index):
        return lax.reshape(values, index.shape)
    if len(values) == 1:
        return lax.broadcast_in_dim(lax.reshape(values, ()), index.shape, ())
    numbers = lax.GatherDimensionNumbers((), (0,), (0,))
    return lax.gather(values, index[..., None], numbers, (1,), mode="promise_in_bounds")
