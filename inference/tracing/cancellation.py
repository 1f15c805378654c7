"""Find where a log density is only rounding error, because its terms are huge and cancel.

A negative binomial of shape e⁷⁰⁰ gets a log probability in the thousands that way. Stock NUTS
never walks so far, but a search or a wide proposal jumps there.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from ..linalg.accurate import EPSILON
from .primitives import Role
from .program import Op, Program

_MOST_ERROR = 0.3  # nats, for a bound that is some ten times the usual error
_RELATIVE = 1e-6  # of a density so low that its error does not matter
_ADDING = (Role.ADD, Role.SUBTRACT, Role.NEGATE, Role.SUM, Role.SELECT, Role.MOVE)


def trusted(program: Program, arguments: Sequence[Any], count: int = 1) -> list[Any]:
    """In JAX, the program's outputs. The first `count` are −∞ where rounding decides them."""
    makers = {v: op for op in program.ops for v in op.outputs}
    every = [*program.inputs, *program.constants, *makers]
    values = dict(zip(every, replace(program, outputs=every).traced(*arguments), strict=True))
    sums, ops = set(program.outputs[:count]), []
    for op in reversed(program.ops):
        if op.outputs[0] in sums and _adds(op):
            sums.update(op.inputs[i] for i in op.data)
            ops.append(op)
    sizes: dict[int, Any] = {}  # of each partial sum, were all its terms positive

    def size(v: int) -> Any:
        if v not in sizes:
            sizes[v] = jnp.abs(jax.lax.stop_gradient(values[v]))
        return sizes[v]

    for op in reversed(ops):
        given = [size(v) if i in op.data else values[v] for i, v in enumerate(op.inputs)]
        signed = op.role in (Role.SUBTRACT, Role.NEGATE)
        sizes[op.outputs[0]] = sum(given[1:], given[0]) if signed else op.bind(given)[0]
    found = [values[v] for v in program.outputs]
    for number, v in enumerate(program.outputs[:count]):
        lost = EPSILON * size(v) > _MOST_ERROR + _RELATIVE * jnp.maximum(-found[number], 0)
        found[number] = found[number] - jnp.where(lost, jnp.inf, 0.0)
    return found


def _adds(op: Op) -> bool:
    return op.role in _ADDING and len(op.outputs) == 1
