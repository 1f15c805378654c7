"""Two proofs about a program, which look at no value.

The first finds the latent sites in which each output is affine. The second finds the power of
one site that each output is proportional to.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import primitives
from .primitives import Role
from .program import Op, Program


@dataclass(frozen=True)
class Dependence:
    """The sites that a value reads. It is affine in any set of them that holds no clash.

    A clash is one site in which the value is nonlinear, or two that multiply each other.
    """

    reads: frozenset[str] = frozenset()
    clashes: Mapping[frozenset[str], Op] = field(default_factory=dict)  # one site, or two

    def __or__(self, other: Dependence) -> Dependence:
        return Dependence(self.reads | other.reads, {**other.clashes, **self.clashes})


_CONSTANT = Dependence()


def dependence(program: Program, names: Sequence[str | None]) -> dict[int, Dependence]:
    """How each output variable depends on the inputs, which have these names or are data."""
    found = program.run(
        [_CONSTANT if n is None else Dependence(frozenset([n])) for n in names], _depend
    )
    return dict(zip(program.outputs, map(_lift, found), strict=True))


def _lift(value: Any) -> Dependence:
    return value if isinstance(value, Dependence) else _CONSTANT


def _depend(op: Op, operands: list[Any]) -> Sequence[Dependence]:
    given = [_lift(x) for x in operands]
    reading = [i for i, x in enumerate(given) if x.reads]
    if not reading:
        return [_CONSTANT] * len(op.outputs)
    if op.role is Role.SCAN:
        return _fixed_point(op, given, _depend, lambda a, b: _lift(a) | _lift(b))
    if op.role is Role.CUSTOM:
        return _through_custom(op, given)
    if op.role is Role.BRANCH and 0 not in reading:
        outcomes = [body.run(given[1:], _depend) for body in op.bodies]
        return [_union(column) for column in zip(*outcomes, strict=True)]

    whole = _union(given)
    steering = _union([x for i, x in enumerate(given) if i not in op.data]).reads
    pairs = [(a, a) for a in steering]
    if op.role in (Role.MULTIPLY, Role.DOT):
        pairs = [(a, b) for a in given[0].reads for b in given[1].reads]
    elif op.role not in (Role.DIVIDE, Role.SELECT) and (
        steering or (op.role is Role.LINEAR and len(reading) > 1)
    ):
        pairs = [(a, a) for a in whole.reads]
    return [whole | Dependence(clashes={frozenset(pair): op for pair in pairs})] * len(op.outputs)


def _through_custom(op: Op, given: list[Dependence]) -> list[Dependence]:
    """A call with its own derivative rule is opened only if it is linear in each site.

    Otherwise the rule may be needed, and it holds only for the call as a whole.
    """
    found = op.bodies[0].run([Dependence(x.reads) for x in given], _depend)
    bent = [inner for sites, inner in _union(found).clashes.items() if len(sites) == 1]
    if not bent:
        return list(map(_lift, op.bodies[0].run(given, _depend)))
    whole = _union(given)
    clashes = {frozenset([site]): bent[0] for site in whole.reads}
    return [whole | _union(found) | Dependence(clashes=clashes)] * len(op.outputs)


def _union(values: Sequence[Any]) -> Dependence:
    whole = _CONSTANT
    for value in values:
        whole = whole | _lift(value)
    return whole


def _fixed_point(op: Op, operands: list[Any], apply: Any, merge: Callable[..., Any]) -> list[Any]:
    """A scan's outputs, once another step adds nothing to what is known of the carry."""
    fixed, carried = primitives.scan_layout(op.eqn)
    carry = operands[fixed : fixed + carried]
    while True:
        out = op.bodies[0].run([*operands[:fixed], *carry, *operands[fixed + carried :]], apply)
        merged = [merge(old, new) for old, new in zip(carry, out, strict=False)]
        if merged == carry:
            return [*merged, *out[carried:]]
        carry = merged


_ZERO = "zero"  # proportional to every power
Degree = float | str | None  # None where the value is no power of the site


def degrees(program: Program, position: int) -> dict[int, float | None]:
    """For each output, the p with output(c·s) = cᵖ output(s), where s is one of the inputs."""
    inputs = [float(i == position) for i in range(len(program.inputs))]
    found = map(_degree_of, program.run(inputs, _scale))
    return {v: 0.0 if d == _ZERO else d for v, d in zip(program.outputs, found, strict=True)}  # type: ignore[misc]


def _degree_of(value: Any) -> Any:
    if isinstance(value, Degree):
        return value
    # NaN marks a failed factorisation, which no scaling changes.
    plain = isinstance(value, np.ndarray) and value.size == 1
    return _ZERO if plain and (value == 0 or value != value) else 0.0


def _common(*values: Any) -> Degree:
    distinct = set(map(_degree_of, values)) - {_ZERO}
    return distinct.pop() if len(distinct) == 1 else None if distinct else _ZERO


def _scale(op: Op, operands: list[Any]) -> Sequence[Degree]:
    given = [_degree_of(x) for x in operands]
    if op.role is Role.SCAN:
        return _fixed_point(op, given, _scale, _common)
    if op.role is Role.CUSTOM:
        return list(map(_degree_of, op.bodies[0].run(operands, _scale)))
    plain = [0.0 if d == _ZERO else d for d in given]
    out: Degree
    if None in given:
        out = None
    elif op.role in (Role.MULTIPLY, Role.DOT):
        out = _ZERO if _ZERO in given else plain[0] + plain[1]
    elif op.role is Role.DIVIDE:
        out = plain[0] - plain[1]
    elif op.role in (Role.NONLINEAR, Role.LINEAR, Role.BRANCH):
        constants = [x if isinstance(x, np.ndarray) else None for x in operands]
        out = primitives.degree(op.eqn, plain, constants) if any(plain) else 0.0
    elif any(d for i, d in enumerate(plain) if i not in op.data):
        out = None
    else:
        fill = primitives.fill_value(op.eqn)
        out = _common(*(given[i] for i in op.data), _ZERO if fill is None else fill)
    return [out] * len(op.outputs)
