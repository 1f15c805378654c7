"""What JAX's primitives mean. No other file knows their names.

Each primitive has a role in the affinity proof; one without a role is nonlinear. The common ones
also have a NumPy form, so that reading a model compiles nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from math import prod
from typing import Any

import numpy as np
from jax import lax
from scipy import special

from ..gaussian import batched


class Role(Enum):
    MOVE = auto()  # each output entry is one entry of a data operand
    SELECT = auto()  # a move whose first operand chooses
    ADD = auto()
    SUBTRACT = auto()
    NEGATE = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    SUM = auto()
    DOT = auto()
    SCATTER_ADD = auto()
    LINEAR = auto()  # linear in any one data operand, if all other operands are constant
    SCAN = auto()
    BRANCH = auto()
    NONLINEAR = auto()


_ALL = slice(None)
_FIRST = slice(1)
_ROLES: dict[str, tuple[Role, slice]] = {  # the role, and the operands that carry data
    "add": (Role.ADD, _ALL),
    "add_any": (Role.ADD, _ALL),
    "sub": (Role.SUBTRACT, _ALL),
    "neg": (Role.NEGATE, _ALL),
    "mul": (Role.MULTIPLY, _ALL),
    "div": (Role.DIVIDE, _FIRST),
    "reduce_sum": (Role.SUM, _ALL),
    "dot_general": (Role.DOT, _ALL),
    "scatter-add": (Role.SCATTER_ADD, slice(0, 3, 2)),
    "select_n": (Role.SELECT, slice(1, None)),
    "scatter": (Role.MOVE, slice(0, 3, 2)),
    "dynamic_update_slice": (Role.MOVE, slice(2)),
    "scan": (Role.SCAN, _ALL),
    "cond": (Role.BRANCH, slice(1, None)),
    "cumsum": (Role.LINEAR, _ALL),
    "reduce_window_sum": (Role.LINEAR, _ALL),
    "conv_general_dilated": (Role.LINEAR, _ALL),
    "triangular_solve": (Role.LINEAR, slice(1, 2)),
    **dict.fromkeys(["concatenate", "stack", "pad"], (Role.MOVE, _ALL)),
    **dict.fromkeys(
        [
            *["broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "tile"],
            *["split", "unstack", "gather", "dynamic_slice"],
        ],
        (Role.MOVE, _FIRST),
    ),
}
_RESHAPES = ("broadcast_in_dim", "reshape", "squeeze")
_CALLS = ("jit", "closed_call", "core_call", "remat2", "custom_jvp_call", "custom_vjp_call")
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0, "abs": 1.0, "cholesky": 0.5}


def role(eqn: Any) -> tuple[Role, range]:
    """An equation's role, and the positions of the operands in which it can be linear."""
    name, operands = eqn.primitive.name, range(len(eqn.invars))
    if name == "custom_linear_solve":
        return Role.LINEAR, operands[sum(eqn.params["const_lengths"]) :]
    if name not in _ROLES or (name == "scatter" and eqn.params["update_jaxpr"] is not None):
        return Role.NONLINEAR, range(0)
    return _ROLES[name][0], operands[_ROLES[name][1]]


def is_identity(eqn: Any) -> bool:
    """Whether the output is the input. All floats are read as float64, so their casts are."""
    name = eqn.primitive.name
    if name == "convert_element_type":
        source, target = eqn.invars[0].aval.dtype, eqn.params["new_dtype"]
        return source == target or {str(source), str(target)} == {"float32", "float64"}
    if name in _RESHAPES and eqn.params.get("dimensions") is None:
        return eqn.invars[0].aval.shape == eqn.outvars[0].aval.shape
    if name == "device_put":
        return len(eqn.invars) == 1
    return name in ("copy", "name") or (name == "integer_pow" and eqn.params["y"] == 1)


def keeps_order(eqn: Any) -> bool:
    """Whether a move only gives the entries another shape."""
    same_size = eqn.invars[0].aval.size == eqn.outvars[0].aval.size
    transposes = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
    return eqn.primitive.name in _RESHAPES and same_size and not transposes


def callee(eqn: Any) -> Any | None:
    """The jaxpr that a call runs. A custom derivative rule has no bearing on its values."""
    if eqn.primitive.name not in _CALLS:
        return None
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def bodies(eqn: Any) -> Sequence[Any]:
    """The jaxprs inside a scan or a branch."""
    name = eqn.primitive.name
    return {"scan": [eqn.params.get("jaxpr")], "cond": eqn.params.get("branches")}.get(name, ())


def scan_layout(eqn: Any) -> tuple[int, int]:
    """How many operands of a scan are fixed, and how many are carried."""
    if "num_consts" in eqn.params:  # JAX 0.10
        return eqn.params["num_consts"], eqn.params["num_carry"]
    fixed, carried, _ = eqn.params["ft_in"].update(range(len(eqn.invars))).unpack()
    return len(list(fixed)), len(list(carried))


def degree(eqn: Any, degrees: Sequence[float], constants: Sequence[Any]) -> float | None:
    """For operands that scale as s^degree, how a power or a factorisation scales, if it does."""
    name = eqn.primitive.name
    if name in _POWERS:
        return degrees[0] * _POWERS[name]
    if name == "integer_pow":
        return degrees[0] * eqn.params["y"]
    if name == "pow" and constants[1] is not None and np.size(constants[1]) == 1:
        return degrees[0] * constants[1].item()
    return degrees[1] - degrees[0] if name == "triangular_solve" else None


def destinations(eqn: Any, indices: np.ndarray) -> np.ndarray:
    """For each update of a scatter, the flat position that it goes to, or -1 if it is dropped."""
    numbers = eqn.params["dimension_numbers"]
    shape, updates = eqn.invars[0].aval.shape, eqn.invars[2].aval.shape
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = iter(numbers.update_window_dims)
    sizes = [1 if axis in single else updates[next(windows)] for axis in range(len(shape))]
    index, inside = _window_index(
        shape, indices, sizes, lax.GatherDimensionNumbers(*map(tuple, numbers))
    )
    if eqn.params["mode"] == lax.GatherScatterMode.CLIP:
        inside = np.array(True)
    return np.broadcast_to(np.where(inside, np.ravel_multi_index(index, shape), -1), updates)


def check_bounds(eqn: Any, operands: Sequence[Any]) -> None:
    """Refuse an index past the end, which JAX would silently move to the last entry."""
    if eqn.primitive.name == "gather" and eqn.params["mode"] != lax.GatherScatterMode.CLIP:
        axes = eqn.params["dimension_numbers"].start_index_map
        starts = [(axis, operands[1][..., i]) for i, axis in enumerate(axes)]
    elif eqn.primitive.name == "dynamic_slice":
        starts = list(enumerate(operands[1:]))
    else:
        return
    shape = eqn.invars[0].aval.shape
    for axis, start in starts:
        outside = (start < 0) | (start >= shape[axis])
        if outside.any():
            raise IndexError(
                f"index {np.asarray(start)[outside][0]} is out of range for {shape[axis]} latent "
                "values. Number the groups from 0, and size the site for every group, also for "
                "those that only later data will have."
            )


def numpy_form(eqn: Any) -> Callable[..., Any] | None:
    """A NumPy function of the operands that does what the equation does, if there is one."""
    name, p = eqn.primitive.name, eqn.params
    kinds = {getattr(v.aval.dtype, "kind", "key") for v in (*eqn.invars, *eqn.outvars)}
    if not kinds <= set("fib") or (name == "div" and "i" in kinds):
        return None
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name]
    if name in _REDUCTIONS:
        return lambda x: _REDUCTIONS[name](x, tuple(p["axes"]))
    if name == "scatter" and p["update_jaxpr"] is not None:
        return None
    if name in ("scatter", "scatter-add"):
        return lambda *operands: _scatter(eqn, *operands)
    return None if name not in _SHAPED else lambda *operands: _SHAPED[name](p, *operands)


def _window_index(shape: Sequence[int], starts: np.ndarray, sizes: Sequence[int], n: Any) -> tuple:
    """XLA's gather as a NumPy index, with the mask of the windows that lie inside the operand."""
    rank = starts.ndim - 1 + len(n.offset_dims)
    batch_axes = [axis for axis in range(rank) if axis not in n.offset_dims]
    offset_axes = iter(n.offset_dims)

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


def _gather(p: dict, x: np.ndarray, starts: np.ndarray) -> np.ndarray:
    index, inside = _window_index(x.shape, starts, p["slice_sizes"], p["dimension_numbers"])
    if p["mode"] == lax.GatherScatterMode.FILL_OR_DROP and not inside.all():
        return np.where(inside, x[index], p["fill_value"])
    return x[index]


def _scatter(eqn: Any, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    where, out = destinations(eqn, indices), np.append(x, np.zeros(1, x.dtype))
    if eqn.primitive.name == "scatter":
        out[where] = updates
    else:
        np.add.at(out, where, updates)
    return out[:-1].reshape(x.shape)


def _window(shape: Sequence[int], starts: Sequence[Any], sizes: Sequence[int]) -> tuple:
    first = [min(max(int(s), 0), n - k) for s, n, k in zip(starts, shape, sizes, strict=True)]
    return tuple(slice(s, s + k) for s, k in zip(first, sizes, strict=True))


def _update_slice(p: dict, x: np.ndarray, update: np.ndarray, *starts: Any) -> np.ndarray:
    out = np.array(x)
    out[_window(x.shape, starts, update.shape)] = update
    return out


def _broadcast(p: dict, x: np.ndarray) -> np.ndarray:
    shape = [1] * len(p["shape"])
    for axis, size in zip(p["broadcast_dimensions"], x.shape, strict=True):
        shape[axis] = size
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


def _cast(p: dict, x: np.ndarray) -> np.ndarray:
    wide = p["new_dtype"] == np.float32
    return x.astype(np.float64 if wide else p["new_dtype"])


def _cumulative(f: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda p, x: (
        np.flip(f(np.flip(x, p["axis"]), p["axis"]), p["axis"]) if p["reverse"] else f(x, p["axis"])
    )


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return np.where(which, cases[1], cases[0]) if len(cases) == 2 else np.choose(which, cases)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ["add", "exp", "log", "log1p", "expm1", "sqrt", "abs"]},
    **{name: getattr(np, name) for name in ["sin", "cos", "tan", "tanh", "sign", "floor", "ceil"]},
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"pow": np.power, "square": np.square, "max": np.maximum, "min": np.minimum, "rem": np.fmod},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    **{"xor": np.bitwise_xor, "is_finite": np.isfinite, "add_any": np.add, "select_n": _select},
    **{"logistic": special.expit, "lgamma": special.gammaln, "erf": special.erf},
    **{"erfc": special.erfc, "atan": np.arctan, "cholesky": batched.cholesky},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "stop_gradient": lambda x: x,
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    **{"reduce_sum": np.sum, "reduce_prod": np.prod, "reduce_max": np.max, "reduce_min": np.min},
    **{"reduce_and": np.all, "reduce_or": np.any},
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
        tuple(map(slice, p["start_indices"], p["limit_indices"], p["strides"] or [1] * x.ndim))
    ],
    "tile": lambda p, x: np.tile(x, p["reps"]),
    "split": lambda p, x: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"]),
    "unstack": lambda p, x: list(np.moveaxis(x, p["axis"], 0)),
    "concatenate": lambda p, *xs: np.concatenate(xs, p["dimension"]),
    "stack": lambda p, *xs: np.stack(xs, p["axis"]),
    "pad": _pad,
    "gather": _gather,
    "dynamic_slice": lambda p, x, *starts: x[_window(x.shape, starts, p["slice_sizes"])],
    "dynamic_update_slice": _update_slice,
    "iota": lambda p: _broadcast(
        {"shape": p["shape"], "broadcast_dimensions": [p["dimension"]]},
        _cast({"new_dtype": p["dtype"]}, np.arange(p["shape"][p["dimension"]])),
    ),
    "convert_element_type": _cast,
    "integer_pow": lambda p, x: x ** p["y"],
    "cumsum": _cumulative(np.cumsum),
    "cumprod": _cumulative(np.cumprod),
    "dot_general": _dot,
    "triangular_solve": _triangular_solve,
}
