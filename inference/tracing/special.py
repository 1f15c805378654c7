"""Special functions that JAX writes out in hundreds of operations, as one primitive each.

SciPy then computes them in one call, and batching or differentiating them costs next to nothing.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.scipy import special

_WRITTEN_OUT = 600  # operations, about


class _Special(NamedTuple):
    primitive: Primitive
    arguments: tuple[str, ...]


def _primitive(function: Callable[..., Any], *slopes: Callable[..., Any]) -> Primitive:
    """Each slope is a function of the result and the operands."""
    primitive = Primitive(function.__name__)
    primitive.def_impl(function)
    primitive.def_abstract_eval(
        lambda *x: jax.core.ShapedArray(np.broadcast_shapes(*(v.shape for v in x)), x[0].dtype)
    )
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    (batching.defbroadcasting if len(slopes) > 1 else batching.defvectorized)(primitive)
    ad.defjvp2(primitive, *(lambda g, *x, slope=slope: g * slope(*x) for slope in slopes))
    return primitive


_BETALN = _primitive(
    special.betaln,
    lambda _, a, b: special.digamma(a) - special.digamma(a + b),
    lambda _, a, b: special.digamma(b) - special.digamma(a + b),
)
_LOG_NDTR = _primitive(
    special.log_ndtr, lambda log, x: jnp.exp(-(x**2) / 2 - log) / np.sqrt(2 * np.pi)
)
_BY_CALL = {"_betaln": _Special(_BETALN, ("a", "b")), "log_ndtr": _Special(_LOG_NDTR, ("x",))}


def compiled_size(eqns: Iterable[Any]) -> int:
    """About the number of operations that the compiler gets for these equations."""
    return sum(_WRITTEN_OUT if eqn.primitive in (_BETALN, _LOG_NDTR) else 1 for eqn in eqns)


def in_one_step(eqn: Any, within: Iterable[Any]) -> Any | None:
    """For a call of such a function, a jaxpr with its primitive. `within` is the call's equations.

    A call keeps its name under JAX's transformations. Differentiating takes away its arguments'
    names, and `vmap` shows in axes that an operand lacks or has in another order.
    """
    found, origin = _BY_CALL.get(eqn.params["name"]), eqn.params["jaxpr"].jaxpr.debug_info
    if found is None or origin.arg_names != found.arguments or len(eqn.outvars) != 1:
        return None
    result, operands = eqn.outvars[0].aval, [v.aval for v in eqn.invars]
    if (
        not origin.func_filename.startswith(jax.__path__[0])
        or any(x.ndim not in (0, result.ndim) or x.dtype != np.float64 for x in operands)
        or np.broadcast_shapes(*(x.shape for x in operands)) != result.shape
        or any(inner.primitive.name == "transpose" for inner in within)
    ):
        return None

    def one_step(*x: Any) -> Any:
        return found.primitive.bind(*jnp.broadcast_arrays(*x))

    one_step.__name__ = found.primitive.name  # which messages show
    with jax.enable_x64(True):
        return jax.make_jaxpr(one_step)(*operands)
