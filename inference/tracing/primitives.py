"""What JAX's primitives mean. Only this file, `numpy_forms.py` and `special.py` know their names.

Each primitive has a role in the affinity proof; one without a role is nonlinear.
"""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import chain
from typing import Any

import jax
import numpy as np
from jax import lax

from . import special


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
    CUSTOM = auto()  # a call with a derivative rule of its own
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
    "custom_jvp_call": (Role.CUSTOM, _ALL),
    "custom_vjp_call": (Role.CUSTOM, _ALL),
    "custom_linear_solve": (Role.CUSTOM, _ALL),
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
_CALLS = ("jit", "closed_call", "core_call", "remat2")
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0, "abs": 1.0, "cholesky": 0.5}


def role(eqn: Any) -> tuple[Role, range]:
    """An equation's role, and the positions of the operands in which it can be linear."""
    name, operands = eqn.primitive.name, range(len(eqn.invars))
    if name not in _ROLES or _has_nonlinear_option(eqn):
        return Role.NONLINEAR, range(0)
    return _ROLES[name][0], operands[_ROLES[name][1]]


def _has_nonlinear_option(eqn: Any) -> bool:
    """Whether its parameters make a primitive do more than its role says."""
    name = eqn.primitive.name
    if name in ("mul", "dot_general"):  # the result may be rounded to another type
        return eqn.outvars[0].aval.dtype not in (np.float32, np.float64)
    if name == "gather":
        return eqn.params["mode"] == lax.GatherScatterMode.ONE_HOT
    return name == "scatter" and eqn.params["update_jaxpr"] is not None


def is_identity(eqn: Any) -> bool:
    """Whether the output is the input. All floats are read as float64, so their casts are."""
    name = eqn.primitive.name
    if name == "convert_element_type":
        source, target = eqn.invars[0].aval.dtype, eqn.params["new_dtype"]
        return source == target or {str(source), str(target)} == {"float32", "float64"}
    if name in _RESHAPES:
        return eqn.invars[0].aval.shape == eqn.outvars[0].aval.shape and keeps_order(eqn)
    if name == "device_put":
        return len(eqn.invars) == 1
    return name in ("copy", "name") or (name == "integer_pow" and eqn.params["y"] == 1)


def keeps_order(eqn: Any) -> bool:
    """Whether a move only gives the entries another shape."""
    name = eqn.primitive.name
    if name not in _RESHAPES or eqn.invars[0].aval.size != eqn.outvars[0].aval.size:
        return False
    axes = eqn.params["broadcast_dimensions" if name == "broadcast_in_dim" else "dimensions"]
    return name == "squeeze" or axes is None or list(axes) == sorted(axes)


def is_plain_call(eqn: Any) -> bool:
    """Whether a call may be replaced by its body, for derivatives as well as for values."""
    return eqn.primitive.name in (*_CALLS, "polynomial")


def callee(eqn: Any) -> Any | None:
    """The jaxpr that gives a call's values."""
    name = eqn.primitive.name
    if name == "custom_linear_solve":
        return eqn.params["jaxprs"].solve
    if name == "polynomial":  # written out, it is seen to be linear in its coefficients
        operands = (jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars)
        with jax.enable_x64(True):
            return jax.make_jaxpr(_polynomial)(*operands)
    if name == "jit" and (short := special.in_one_step(eqn, _equations(eqn.params["jaxpr"]))):
        return short
    if name not in (*_CALLS, "custom_jvp_call", "custom_vjp_call"):
        return None
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def _polynomial(x: Any, *coefficients: Any) -> Any:
    """By Horner's rule. The constant term comes first."""
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return jax.numpy.broadcast_to(total, np.broadcast_shapes(total.shape, x.shape))


def callee_operands(eqn: Any) -> list[int]:
    """The positions of the operands that a call hands to its callee."""
    positions = list(range(len(eqn.invars)))
    if eqn.primitive.name != "custom_linear_solve":
        return positions
    lengths = eqn.params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    return positions[start : start + lengths.solve] + positions[sum(lengths) :]


def bodies(eqn: Any) -> Sequence[Any]:
    """The jaxprs inside a scan or a branch."""
    name = eqn.primitive.name
    return {"scan": [eqn.params.get("jaxpr")], "cond": eqn.params.get("branches")}.get(name, ())


def running_axis(eqn: Any) -> int | None:
    """The axis along which a cumulative sum runs forwards; None for anything else."""
    forwards = eqn.primitive.name == "cumsum" and not eqn.params["reverse"]
    return eqn.params["axis"] if forwards else None


def joins(eqn: Any) -> bool:
    """Whether an equation lays its operands end to end."""
    return eqn.primitive.name == "concatenate"


def written_axes(eqn: Any) -> Sequence[int]:
    """The axes on which a scatter writes by index; none for anything else."""
    if not eqn.primitive.name.startswith("scatter"):
        return ()
    return eqn.params["dimension_numbers"].scatter_dims_to_operand_dims


def draws_in_64_bits(jaxpr: Any) -> bool:
    """Whether a jaxpr draws random numbers that would be others in single precision."""
    return any(
        (eqn.primitive.name == "random_bits" and eqn.params["bit_width"] == 64)
        or (eqn.primitive.name == "random_gamma" and eqn.outvars[0].aval.dtype == np.float64)
        for eqn in _equations(jaxpr)
    )


def has_lookups(jaxpr: Any) -> bool:
    """Whether a jaxpr reads or writes entries of an array by index."""
    reads = ("gather", "dynamic_slice")
    return any(eqn.primitive.name in reads or written_axes(eqn) for eqn in _equations(jaxpr))


def loops_until_done(eqn: Any) -> bool:
    """Whether an equation holds a loop whose length depends on values, as a solver's does."""
    inner = (_equations(body) for body in (*bodies(eqn), callee(eqn)) if body is not None)
    return any(x.primitive.name == "while" for x in chain([eqn], *inner))


def _equations(jaxpr: Any) -> Iterator[Any]:
    """The equations of a jaxpr, with those inside its calls, loops and branches."""
    for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield eqn
        for body in (*bodies(eqn), callee(eqn), eqn.params.get("body_jaxpr")):
            if body is not None:
                yield from _equations(body)


def scan_layout(eqn: Any) -> tuple[int, int]:
    """How many operands of a scan are fixed, and how many are carried."""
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
    if name == "triangular_solve" and not (eqn.params["unit_diagonal"] and degrees[0]):
        return degrees[1] - degrees[0]
    return None


def fill_value(eqn: Any) -> np.ndarray | None:
    """What a gather gives for an index out of range, if it is in the mode that fills."""
    if eqn.primitive.name != "gather" or eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return None
    return np.asarray(eqn.params["fill_value"])


def _allows_any_index(eqn: Any) -> bool:
    """Whether the model says what a gather out of range means: clip it, or give this value."""
    fill, dtype = fill_value(eqn), eqn.outvars[0].aval.dtype
    if fill is None or not isinstance(dtype, np.dtype):
        return eqn.params["mode"] == lax.GatherScatterMode.CLIP
    # `take` fills unasked: with the extreme integer, with True, or with NaN.
    if dtype.kind in "iu":
        return bool(fill != (np.iinfo(dtype).min if dtype.kind == "i" else np.iinfo(dtype).max))
    return not (fill if dtype.kind == "b" else np.isnan(fill))


def check_bounds(eqn: Any, operands: Sequence[Any]) -> None:
    """Refuse an index past the end, which JAX would silently move to the last entry."""
    if eqn.primitive.name == "gather" and not _allows_any_index(eqn):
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
