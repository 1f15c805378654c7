"""Name each entry that a program computes by the expression that gives it.

Two traces of one model on other rows number their values differently. Entries with equal names
are the same function of the inputs, which equal values at some point would not prove: every
`t > change` is alike where `change` lies below all the times.
"""

from collections.abc import Iterator, Sequence
from hashlib import blake2b
from math import prod
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np

from . import numpy_forms
from .primitives import Role, fill_value
from .program import Op, Program, apply_numpy


def expression(*parts: bytes) -> bytes:
    """The name of an expression, from the names of its operation and its operands."""
    return blake2b(b"".join(len(p).to_bytes(8) + p for p in parts), digest_size=20).digest()


def _constants_inside(op: Op) -> Iterator[Any]:
    for body in op.bodies:
        yield from body.constants.values()
        for inner in body.ops:
            yield from _constants_inside(inner)


class _Named(NamedTuple):
    """An array that depends on the inputs, as places in the table of names."""

    places: np.ndarray


class Expressions:
    """A table of names, and the runs that fill it."""

    def __init__(self) -> None:
        self._names: list[bytes] = []

    def of(self, program: Program, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
        """For inputs of these shapes, each output as a flat array of names."""
        inputs = [self._entries(b"input %d" % n, shape) for n, shape in enumerate(shapes)]
        outputs = [self._places(value) for value in program.run(inputs, self._apply)]
        table = np.array(self._names, dtype=object)
        return [table[places.ravel()] for places in outputs]

    def _apply(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        varying = [i for i, x in enumerate(operands) if type(x) is _Named]
        if not varying:
            return apply_numpy(op, operands)
        if op.role is Role.CUSTOM:
            return op.bodies[0].run(operands, self._apply)
        if op.role in (Role.MOVE, Role.SELECT) and op.numpy and set(varying) <= set(op.data):
            moved = [self._places(x) if i in op.data else x for i, x in enumerate(operands)]
            if (fill := fill_value(op.eqn)) is not None:
                return [_Named(numpy_forms.gather(op.eqn, *moved, fill=self._places(fill)))]
            return [_Named(np.asarray(x)) for x in apply_numpy(op, moved)]
        given, shape = list(map(self._places, operands)), op.eqn.outvars[0].aval.shape
        name = op.eqn.primitive.name.encode()
        if op.role is Role.SUM:
            axes = op.eqn.params["axes"]
            last = np.moveaxis(given[0], axes, range(-len(axes), 0))
            return [self._by_last_axis(name, last.reshape(*shape, prod(last.shape[len(shape) :])))]
        if op.role is Role.DOT:
            left, right = (self._dot_operand(op, side, x) for side, x in enumerate(given))
            pairs = np.stack(np.broadcast_arrays(left[:, :, None], right[:, None]), -1)
            return [self._by_last_axis(name, pairs.reshape(*shape, 2))]
        name += repr(op.eqn.params).encode()
        if numpy_forms.is_entrywise(op.eqn):
            return [self._by_last_axis(name, np.stack(np.broadcast_arrays(*given), -1))]
        # Any entry of the result may read all entries of the operands.
        given += [self._places(value) for value in _constants_inside(op)]
        whole = [expression(b"%r" % (x.shape,), *(self._names[p] for p in x.flat)) for x in given]
        if not op.bodies and any(callable(p) or hasattr(p, "eqns") for p in op.eqn.params.values()):
            name = uuid4().bytes  # a callback or a `while` may hide data, so it equals nothing
        return [
            self._entries(expression(name, b"%d" % n, *whole), v.aval.shape)
            for n, v in enumerate(op.eqn.outvars)
        ]

    def _dot_operand(self, op: Op, side: int, places: np.ndarray) -> np.ndarray:
        """One place for each vector that enters a dot product, of shape (batch, free)."""
        axes = numpy_forms.dot_axes(op.eqn.params, side, places.ndim)
        sizes = [prod(places.shape[a] for a in group) for group in axes]
        ordered = places.transpose([a for group in axes for a in group])
        return self._by_last_axis(b"vector", ordered.reshape(sizes)).places

    def _by_last_axis(self, name: bytes, operands: np.ndarray) -> _Named:
        flat = operands.reshape(prod(operands.shape[:-1]), operands.shape[-1])
        distinct, place = np.unique(flat, axis=0, return_inverse=True)
        names = [expression(name, *(self._names[p] for p in row)) for row in distinct.tolist()]
        return _Named(self._added(names)[place].reshape(operands.shape[:-1]))

    def _entries(self, name: bytes, shape: tuple[int, ...]) -> _Named:
        names = [expression(name, b"%d" % n) for n in range(prod(shape))]
        return _Named(self._added(names).reshape(shape))

    def _places(self, value: Any) -> np.ndarray:
        if type(value) is _Named:
            return value.places
        distinct, place = np.unique(value, return_inverse=True)
        names = [repr(number).encode() for number in distinct.tolist()]
        return np.asarray(self._added(names)[place]).reshape(np.shape(value))

    def _added(self, names: list[bytes]) -> np.ndarray:
        self._names += names
        return np.arange(len(self._names) - len(names), len(self._names))
