"""JAX's common primitives in NumPy, so that reading a model compiles nothing.

Each form gives the values, shape and type that JAX gives on a CPU, except that float32 is read as
float64. A primitive without a form is run by JAX.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
from jax import lax
from scipy import special

from ..linalg import batched

_TYPES = frozenset(map(np.dtype, "?bhiqBHIQfd"))  # booleans, integers, float32 and float64


def numpy_form(eqn: Any) -> Callable[..., Any] | None:
    """A NumPy function of the operands that does what the equation does, if there is one."""
    name, p = eqn.primitive.name, eqn.params
    if any(v.aval.dtype not in _TYPES for v in (*eqn.invars, *eqn.outvars)):
        return None
    if name in _FOR_INTEGERS and eqn.outvars[0].aval.dtype.kind != "f":
        return _FOR_INTEGERS[name]
    if name in ("mul", "dot_general"):
        return _product(eqn)
    if name == "gather":
        one_hot = p["mode"] == lax.GatherScatterMode.ONE_HOT
        return None if one_hot else partial(gather, eqn, fill=p["fill_value"])
    if name == "call_hi_primitive" and type(p["_prim"]).__name__ == "Nonzero":
        plain = len(eqn.invars) == 1 and p["_prim"].axes == tuple(range(eqn.invars[0].aval.ndim))
        return partial(_nonzero, eqn.outvars[0].aval) if plain else None
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name]
    if name in _REDUCTIONS:
        return lambda x: _REDUCTIONS[name].reduce(x, tuple(p["axes"]), x.dtype)
    if name == "scatter" and p["update_jaxpr"] is not None:
        return None
    if name in ("scatter", "scatter-add"):
        return partial(_scatter, eqn)
    return None if name not in _SHAPED else partial(_SHAPED[name], p)


def is_entrywise(eqn: Any) -> bool:
    """Whether each entry of the result reads just the same entry of each operand."""
    name = eqn.primitive.name
    known = name in _ELEMENTWISE and name != "cholesky"
    return known or name in ("mul", "convert_element_type", "integer_pow")


def destinations(eqn: Any, indices: np.ndarray) -> np.ndarray:
    """For each update of a scatter, the flat position that it goes to, or -1 if it is dropped."""
    numbers = eqn.params["dimension_numbers"]
    shape, updates = eqn.invars[0].aval.shape, eqn.invars[2].aval.shape
    if 0 in shape:
        return np.full(updates, -1)
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = iter(numbers.update_window_dims)
    sizes = [1 if axis in single else updates[next(windows)] for axis in range(len(shape))]
    index, inside = _window_index(
        shape, indices, sizes, lax.GatherDimensionNumbers(*map(tuple, numbers))
    )
    if eqn.params["mode"] == lax.GatherScatterMode.CLIP:
        inside = np.array(True)
    flat = np.ravel_multi_index(index, shape) if shape else 0
    return np.broadcast_to(np.where(inside, flat, -1), updates)


def _window_index(shape: Sequence[int], starts: np.ndarray, sizes: Sequence[int], n: Any) -> tuple:
    """XLA's gather as a NumPy index, with the mask of the windows that lie inside the operand."""
    rank = starts.ndim - 1 + len(n.offset_dims)
    batch_axes = [axis for axis in range(rank) if axis not in n.offset_dims]
    offset_axes, starts = iter(n.offset_dims), _as_indices(starts)

    def along(axis: int, size: int) -> np.ndarray:
        return np.arange(size).reshape([-1 if a == axis else 1 for a in range(rank)])

    index, inside = [], np.array(True)
    for axis, size in enumerate(shape):
        position: Any = 0
        if axis in n.operand_batching_dims:
            source = n.start_indices_batching_dims[n.operand_batching_dims.index(axis)]
            position = along(batch_axes[source], size)
        elif axis not in n.collapsed_slice_dims:
            position = along(next(offset_axes), sizes[axis])
        if axis in n.start_index_map:
            start = np.expand_dims(starts[..., n.start_index_map.index(axis)], n.offset_dims)
            clipped = np.minimum(np.maximum(start, 0), size - sizes[axis])
            position, inside = position + clipped, inside & (clipped == start)
        index.append(position)
    return tuple(index), inside


def _as_indices(starts: np.ndarray) -> np.ndarray:
    """In a type that holds every position, so that no sum with an offset overflows."""
    if starts.dtype == np.uint64:
        starts = np.minimum(starts, np.iinfo(np.int64).max)
    return starts.astype(np.int64, copy=False)


def gather(eqn: Any, x: np.ndarray, starts: np.ndarray, *, fill: Any) -> np.ndarray:
    """Windows of `x`. In the mode that fills, one that lies outside `x` holds `fill`."""
    p, shape = eqn.params, eqn.outvars[0].aval.shape
    if 0 in shape:
        return np.zeros(shape, x.dtype)
    if (found := _along_one_axis(p, x, starts)) is not None:
        return found
    index, inside = _window_index(x.shape, starts, p["slice_sizes"], p["dimension_numbers"])
    out = x[index]
    if p["mode"] == lax.GatherScatterMode.FILL_OR_DROP and not inside.all():
        out = np.where(inside, out, np.asarray(fill).astype(x.dtype))
    return out if out.shape == shape else np.broadcast_to(out, shape)


def _along_one_axis(p: dict, x: np.ndarray, starts: np.ndarray) -> np.ndarray | None:
    """The usual gather, of whole slices within bounds, for which `take` is several times faster."""
    n = p["dimension_numbers"]
    if len(n.start_index_map) != 1 or n.operand_batching_dims:
        return None
    (axis,), count = n.start_index_map, starts.ndim - 1
    whole = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    if (tuple(n.collapsed_slice_dims), tuple(p["slice_sizes"])) != ((axis,), whole):
        return None
    if starts.min() < 0 or starts.max() >= x.shape[axis]:
        return None
    out = np.asarray(x.take(_as_indices(starts[..., 0]), axis))
    batch_axes = [a for a in range(out.ndim) if a not in n.offset_dims]
    return np.moveaxis(out, range(axis, axis + count), batch_axes)


def _scatter(eqn: Any, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    where, out = destinations(eqn, indices), np.append(x, np.zeros(1, x.dtype))
    if eqn.primitive.name == "scatter":
        # XLA writes one window after another, so where two overlap the later one stays.
        windows = eqn.params["dimension_numbers"].update_window_dims
        order = sorted(range(where.ndim), key=lambda axis: axis in windows)
        out[where.transpose(order).ravel()] = updates.transpose(order).ravel()
    else:
        np.add.at(out, where, updates)
    return out[:-1].reshape(x.shape)


def _nonzero(result: Any, x: np.ndarray) -> list[np.ndarray]:
    """Cut or padded with zeros to a fixed size."""
    return [np.pad(i, (0, result.size))[: result.size].astype(result.dtype) for i in np.nonzero(x)]


def _window(shape: Sequence[int], starts: Sequence[Any], sizes: Sequence[int]) -> tuple:
    first = [min(max(int(s), 0), n - k) for s, n, k in zip(starts, shape, sizes, strict=True)]
    return tuple(slice(s, s + k) for s, k in zip(first, sizes, strict=True))


def _update_slice(p: dict, x: np.ndarray, update: np.ndarray, *starts: Any) -> np.ndarray:
    out = np.array(x)
    out[_window(x.shape, starts, update.shape)] = update
    return out


def _broadcast(p: dict, x: np.ndarray) -> np.ndarray:
    shape, axes = [1] * len(p["shape"]), p["broadcast_dimensions"]
    for axis, size in zip(axes, x.shape, strict=True):
        shape[axis] = size
    if len(axes) > 1:
        x = x.transpose(sorted(range(len(axes)), key=axes.__getitem__))
    x = x.reshape(shape)
    return x if x.shape == p["shape"] else np.broadcast_to(x, p["shape"])


def _pad(p: dict, x: np.ndarray, fill: np.ndarray) -> np.ndarray:
    for axis, (low, high, gap) in enumerate(p["padding_config"]):
        at = low + np.arange(x.shape[axis]) * (gap + 1)
        size = low + high + x.shape[axis] + max(x.shape[axis] - 1, 0) * gap
        kept = (at >= 0) & (at < size)
        out = np.full((*x.shape[:axis], size, *x.shape[axis + 1 :]), fill)
        np.moveaxis(out, axis, 0)[at[kept]] = np.moveaxis(x, axis, 0)[kept]
        x = out
    return x


def dot_axes(p: dict, side: int, rank: int) -> tuple[list[int], list[int], list[int]]:
    """One operand's batch, free and contracted axes in a dot product."""
    contracted, batch = (list(axes[side]) for axes in p["dimension_numbers"])
    return batch, [a for a in range(rank) if a not in (*batch, *contracted)], contracted


def _product(eqn: Any) -> Callable[..., np.ndarray] | None:
    """A product is taken in the type of its result, which may be wider than its operands'."""
    multiply: Any = np.multiply if eqn.primitive.name == "mul" else partial(_dot, eqn.params)
    result, given = eqn.outvars[0].aval.dtype, {v.aval.dtype for v in eqn.invars}
    if given == {result}:
        return multiply
    if not all(np.can_cast(dtype, _wide(result)) for dtype in given):
        return None
    return lambda *operands: multiply(*(x.astype(_wide(result)) for x in operands))


def _dot(p: dict, *operands: np.ndarray) -> np.ndarray:
    stacks, shapes = [], []
    for side, x in enumerate(operands):
        groups = dot_axes(p, side, x.ndim)
        shapes.append([[x.shape[a] for a in axes] for axes in groups])
        order = [a for axes in groups for a in axes]
        stacks.append(x.transpose(order).reshape([prod(s) for s in shapes[-1]]))
    out = stacks[0] @ stacks[1].transpose(0, 2, 1)
    return out.reshape(shapes[0][0] + shapes[0][1] + shapes[1][1])


def _triangular_solve(p: dict, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if p["unit_diagonal"]:
        a = np.where(np.eye(a.shape[-1], dtype=bool), 1.0, a)
    flip = p["transpose_a"] == p["left_side"]
    a, lower = (a.mT if flip else a), p["lower"] != flip
    if p["left_side"]:
        return batched.solve(a, b, lower=lower)
    return batched.solve(a, b.mT, lower=lower).mT


def _wide(dtype: Any) -> np.dtype:
    return np.dtype(np.float64 if dtype == np.float32 else dtype)


def _cast(p: dict, x: np.ndarray) -> np.ndarray:
    dtype = _wide(p["new_dtype"])
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    # XLA takes NaN to zero, and a number out of range to the nearest integer of the type.
    limits = np.iinfo(dtype)
    inside = np.where((x > limits.min) & (x < limits.max), x, 0).astype(dtype)
    return np.where(x >= limits.max, limits.max, np.where(x <= limits.min, limits.min, inside))


def _cumulative(ufunc: np.ufunc, p: dict, x: np.ndarray) -> np.ndarray:
    if p["reverse"]:
        return np.flip(ufunc.accumulate(np.flip(x, p["axis"]), p["axis"], x.dtype), p["axis"])
    return ufunc.accumulate(x, p["axis"], x.dtype)


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    """A number out of range selects the nearest case."""
    out = cases[0]
    for number, case in enumerate(cases[1:], 1):
        out = np.where(which if which.dtype == bool else which >= number, case, out)
    return out


def _integer_power(p: dict, x: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "f":
        return x ** p["y"]
    return (x.astype(np.int64) ** p["y"]).astype(x.dtype)  # the exponent may not fit the type


def _remainder(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.where(y == 0, x, np.fmod(x, y))


def _quotient(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Rounded towards zero. Division by zero sets every bit."""
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


_FOR_INTEGERS: dict[str, Callable[..., Any]] = {"div": _quotient, "rem": _remainder}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ["add", "exp", "log", "log1p", "expm1", "sqrt", "abs"]},
    **{name: getattr(np, name) for name in ["sin", "cos", "tan", "tanh", "floor", "ceil"]},
    **{"sub": np.subtract, "div": np.divide, "neg": np.negative},
    **{"pow": np.power, "square": np.square, "max": np.maximum, "min": np.minimum, "rem": np.fmod},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    **{"xor": np.bitwise_xor, "is_finite": np.isfinite, "add_any": np.add, "select_n": _select},
    **{name: getattr(special, name) for name in ["erf", "erfc", "digamma", "betaln", "log_ndtr"]},
    **{"logistic": special.expit, "atan": np.arctan, "cholesky": batched.cholesky},
    "sign": lambda x: np.where(x == 0, x, np.sign(x)),  # a zero keeps its sign
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, special.gammaln(x)),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "stop_gradient": lambda x: x,
}
_REDUCTIONS: dict[str, np.ufunc] = {
    **{"reduce_sum": np.add, "reduce_prod": np.multiply},
    **{"reduce_max": np.maximum, "reduce_min": np.minimum},
    **{"reduce_and": np.bitwise_and, "reduce_or": np.bitwise_or},
}
_SHAPED: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": lambda p, x: (
        x if p["dimensions"] is None else x.transpose(p["dimensions"])
    ).reshape(p["new_sizes"]),
    "squeeze": lambda p, x: x.squeeze(tuple(p["dimensions"])),
    "transpose": lambda p, x: x.transpose(p["permutation"]),
    "rev": lambda p, x: np.flip(x, p["dimensions"]),
    "slice": lambda p, x: x[
        tuple(
            map(
                slice,
                p["start_indices"],
                p["limit_indices"],
                p["strides"] or [1] * x.ndim,
                strict=True,
            )
        )
    ],
    "tile": lambda p, x: np.tile(x, p["reps"]),
    "split": lambda p, x: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"]),
    "unstack": lambda p, x: list(np.moveaxis(x, p["axis"], 0)),
    "concatenate": lambda p, *xs: np.concatenate(xs, p["dimension"]),
    "stack": lambda p, *xs: np.stack(xs, p["axis"]),
    "pad": _pad,
    "dynamic_slice": lambda p, x, *starts: x[_window(x.shape, starts, p["slice_sizes"])],
    "dynamic_update_slice": _update_slice,
    "iota": lambda p: _broadcast(
        {"shape": p["shape"], "broadcast_dimensions": [p["dimension"]]},
        _cast({"new_dtype": p["dtype"]}, np.arange(p["shape"][p["dimension"]])),
    ),
    "platform_index": lambda p: np.int32(
        next(i for i, names in enumerate(p["platforms"]) if names is None or "cpu" in names)
    ),
    "empty2": lambda p: np.zeros((), _wide(p["dtype"])),
    "convert_element_type": _cast,
    "integer_pow": _integer_power,
    "cumsum": partial(_cumulative, np.add),
    "cumprod": partial(_cumulative, np.multiply),
    "triangular_solve": _triangular_solve,
}
