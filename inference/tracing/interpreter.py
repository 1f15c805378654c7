"""Run a program on forms, to get the design of outputs that were proved affine.

No derivative is taken and no probe is made: each linear operation is applied to the coefficients
themselves, so `X @ w` gives `X`, and `u[group]` stays sparse.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import forms, numpy_forms, primitives, walks
from .affinity import dependence
from .forms import Block, Form, PerEntry
from .monomials import GATE, OVER, TIMES, Monomials
from .primitives import Role
from .program import Op, Program, apply_numpy, evaluate, trace, unroll

DENSE_OPERATOR_LIMIT = 2 * 10**8  # entries of the matrix of a cumsum, convolution or solve


@dataclass(frozen=True, slots=True)
class Taped:
    """A value that depends on the sampled sites alone: a variable of the tape."""

    variable: int
    form: Form


class Interpreter:
    """Values are arrays (constant), `Taped`, `Form` (affine in the block) or None (nonlinear).

    The operations on sampled values go on a tape, which computes the coefficients.
    """

    def __init__(self, size: int) -> None:
        self.monomials = Monomials(size)
        self.tape = Program()
        self._numbers = count()

    def sampled_input(self, shape: tuple[int, ...]) -> Taped:
        """A new input of the tape, for a sampled site of this shape."""
        self.tape.inputs.append(variable := next(self._numbers))
        return Taped(variable, self.monomials.entries(variable, shape))

    def run(self, program: Program, arguments: Sequence[Any]) -> list[Any]:
        """The program's outputs, each in the simplest of the four kinds of value."""
        with np.errstate(all="ignore"):
            return program.run(arguments, self._apply)

    def form(self, value: Any) -> Form:
        """An array, a `Taped` or a `Form` as a form."""
        if type(value) is Form:
            return value
        return value.form if type(value) is Taped else self.monomials.constant(value)

    def single(self, scale: Any) -> PerEntry:
        """A scale as one number times one coefficient for each entry, whose logs can be added."""
        found = self._factor(scale)
        if type(scale) is Taped and (found.values < 0).any():  # as in -2 * log(p)
            return self._factor(Taped(scale.variable, self._entries(scale)))
        return found

    def _entries(self, value: Taped) -> Form:
        return self.monomials.entries(value.variable, value.form.shape)

    def _factor(self, value: Any) -> PerEntry:
        """A value that is free of the block, as one coefficient for each entry."""
        form = self.form(value)
        if len(form.terms) > 1 or not isinstance(form.terms[0], PerEntry):
            form = self._entries(value)
        assert isinstance(form.terms[0], PerEntry)
        return form.terms[0]

    def _apply(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        kinds = set(map(type, operands))
        if kinds.isdisjoint(_VARYING):
            return apply_numpy(op, operands)
        if op.role is Role.SCAN and not op.eqn.params["length"]:
            fixed, carried = primitives.scan_layout(op.eqn)
            stacked = (v.aval for v in op.eqn.outvars[carried:])
            return [
                *operands[fixed : fixed + carried],
                *(np.zeros(a.shape, a.dtype) for a in stacked),
            ]
        if op.role is Role.SCAN and (Form in kinds or type(None) in kinds):
            return unroll(op, operands, self._apply, self._step, self._stack)
        if op.role is Role.CUSTOM and (Form in kinds or type(None) in kinds):
            return op.bodies[0].run(operands, self._apply)
        if op.role is Role.BRANCH and type(operands[0]) not in _VARYING:
            return op.bodies[int(operands[0])].run(operands[1:], self._apply)
        if type(None) in kinds:
            return [None] * len(op.outputs)
        if Form in kinds:
            return self._linear(op, operands, Form) or (None,) * len(op.outputs)
        return self._record(op, operands)

    def _record(self, op: Op, operands: list[Any]) -> list[Any]:
        """Put an operation on sampled values on the tape."""
        outputs = tuple(next(self._numbers) for _ in op.outputs)
        inputs = tuple(map(self._variable, operands))
        self.tape.ops.append(replace(op, inputs=inputs, outputs=outputs))
        real = op.eqn.outvars[0].aval.dtype in (np.float32, np.float64)
        found = self._linear(op, operands, Taped) if real and op.role is not Role.LINEAR else None
        shapes = [v.aval.shape for v in op.eqn.outvars]
        found = found or list(map(self.monomials.entries, outputs, shapes, strict=True))
        results = list(map(Taped, outputs, found, strict=True))
        if op.role in (Role.SCAN, Role.CUSTOM) and _has_constant_output(op, operands):
            # Such as a mask that a scan stacks: the proof took it for data, so it must be data.
            known = self._apply(op, [None if type(x) is Taped else x for x in operands])
            return [new if x is None else x for x, new in zip(known, results, strict=True)]
        return results

    def _variable(self, value: Any) -> int:
        if type(value) is Taped:
            return value.variable
        self.tape.constants[variable := next(self._numbers)] = value
        return variable

    def _linear(self, op: Op, operands: list[Any], kind: type) -> list[Form] | None:
        """The outputs as forms, if the operation is linear in the operands of this kind."""
        role, shape = op.role, op.eqn.outvars[0].aval.shape
        if role is Role.ADD or role is Role.SUBTRACT:
            second = self.form(operands[1])
            if role is Role.SUBTRACT:
                second = forms.scaled(second, _MINUS, second.shape)
            return [forms.added(self.form(operands[0]), second, shape)]
        varying = [i for i, x in enumerate(operands) if type(x) is kind]
        if any(i not in op.data for i in varying):
            return None
        if role is Role.MULTIPLY or role is Role.DIVIDE or role is Role.DOT:
            if len(varying) > 1:
                return None
            form, other = self.form(operands[varying[0]]), operands[1 - varying[0]]
            if role is Role.DOT:
                return [forms.reshaped(self._dot(op, form, other, varying[0]), shape)]
            how = OVER if role is Role.DIVIDE else TIMES
            if type(other) is Taped:
                return [self.monomials.times(form, self._factor(other), how, shape)]
            return [forms.scaled(form, other if how == TIMES else 1 / other, shape)]
        if role is Role.NEGATE:
            return [forms.scaled(self.form(operands[0]), _MINUS, shape)]
        if role is Role.SUM:
            return [forms.summed(self.form(operands[0]), op.eqn.params["axes"])]
        if role is Role.SELECT and type(operands[0]) is Taped:
            return [self._choose(op, operands, shape)] if kind is Form else None
        if any(type(x) in _VARYING for i, x in enumerate(operands) if i not in op.data):
            return None
        if role is Role.SCATTER_ADD:
            where = numpy_forms.destinations(op.eqn, operands[1])
            updates = forms.collected(self.form(operands[2]), where, shape)
            return [forms.added(self.form(operands[0]), updates, shape)]
        if role is Role.MOVE or role is Role.SELECT:
            return self._move(op, operands)
        if (axis := primitives.running_axis(op.eqn)) is not None:
            sums, others = walks.telescoped(operands[0], axis)
            found = self._by_columns(op, [others], 0)
            return [forms.added(sums, found, shape) if sums.terms[0].keys.size else found]
        if role is Role.LINEAR and sum(type(x) in _VARYING for x in operands) == 1:
            return [self._by_columns(op, operands, varying[0])]
        return None

    def _move(self, op: Op, operands: list[Any]) -> list[Form]:
        """The outputs of an operation that only picks out and rearranges entries."""
        parts = [self.form(operands[i]) for i in op.data]
        if primitives.keeps_order(op.eqn):
            return [forms.reshaped(parts[0], op.eqn.outvars[0].aval.shape)]
        primitives.check_bounds(op.eqn, operands)
        if (fill := primitives.fill_value(op.eqn)) is not None:
            return [self._gather_or_fill(op, parts[0], operands[1], fill)]

        def outputs(arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
            replaced = dict(zip(op.data, arrays, strict=True))
            return apply_numpy(op, [replaced.get(i, x) for i, x in enumerate(operands)])

        if len(parts) == 1 and len(op.outputs) == 1:
            return [forms.moved(parts[0], lambda array: outputs([array])[0])]
        whole = forms.joined(parts)
        flat = np.split(np.arange(whole.size), np.cumsum([part.size for part in parts])[:-1])
        sources = outputs([f.reshape(p.shape) for f, p in zip(flat, parts, strict=True)])
        return [forms.moved(whole, _taking(source)) for source in sources]

    def _gather_or_fill(self, op: Op, form: Form, starts: np.ndarray, fill: np.ndarray) -> Form:
        positions = np.arange(form.size).reshape(form.shape)
        source = numpy_forms.gather(op.eqn, positions, starts, fill=form.size)
        if (source == form.size).any():
            return forms.moved(forms.joined([form, self.form(fill)]), _taking(source))
        return forms.moved(forms.reshaped(form, (form.size,)), _taking(source))

    def _dot(self, op: Op, form: Form, other: Any, side: int) -> Form:
        """A dot product in which `form` is on the given side; the shape is left to the caller."""
        batch, free, inner = numpy_forms.dot_axes(op.eqn.params, side, len(form.shape))
        rank = len(op.eqn.invars[1 - side].aval.shape)
        other_batch, other_free, other_inner = numpy_forms.dot_axes(op.eqn.params, 1 - side, rank)
        lanes, depth = (prod(form.shape[a] for a in axes) for axes in (free, inner))
        if not batch and type(other) is not Taped:
            if inner + free != sorted(inner + free):
                form = forms.moved(form, lambda x: x.transpose(inner + free))
            rows = prod(other.shape[a] for a in other_free)
            matrix = other.transpose(other_free + other_inner).reshape(rows, depth)
            matrix = matrix.astype(np.float64, copy=False)
            out = forms.multiplied(matrix, forms.reshaped(form, (depth, lanes)))
            return out if side == 1 or lanes == 1 else forms.moved(out, np.transpose)

        def aligned(axes: list[int], own: int) -> Callable[[np.ndarray], np.ndarray]:
            """Into the layout (batch, left free, right free, contracted)."""

            def move(x: np.ndarray) -> np.ndarray:
                x = x.transpose(axes)
                sizes = prod(x.shape[:n]), prod(x.shape[n : x.ndim - len(inner)]), depth
                return np.expand_dims(x.reshape(sizes), 2 - own)

            return move

        n = len(batch)
        factor = Form(op.eqn.invars[1 - side].aval.shape, (self._factor(other),))
        factor = forms.moved(factor, aligned(other_batch + other_free + other_inner, 1 - side))
        form = forms.moved(form, aligned(batch + free + inner, side))
        assert isinstance(factor.terms[0], PerEntry)
        shape = np.broadcast_shapes(form.shape, factor.shape)
        return forms.summed(self.monomials.times(form, factor.terms[0], TIMES, shape), [3])

    def _choose(self, op: Op, operands: list[Any], shape: tuple[int, ...]) -> Form:
        """A choice that the sampled sites make. A NaN in a case counts only where it is chosen."""
        count, dtype = len(operands) - 1, op.eqn.invars[0].aval.dtype

        def where_chosen(number: int, value: Any) -> Taped:
            def select(which: Any) -> Any:
                cases = (jnp.full(shape, value if n == number else 0.0) for n in range(count))
                return jax.lax.select_n(which, *cases)

            return self._helper(select, operands[:1], dtype)

        total = self.monomials.constant(np.zeros(()))
        for number, case in enumerate(map(self.form, operands[1:])):
            if not forms.is_finite(case):
                case, undefined = _finite_part(case)
                nans = where_chosen(number, np.where(undefined, np.nan, 0.0))
                total = forms.added(total, nans.form, shape)
            part = self.monomials.times(case, self._factor(where_chosen(number, 1.0)), GATE, shape)
            total = forms.added(total, part, shape)
        return total

    def _by_columns(self, op: Op, operands: list[Any], position: int) -> Form:
        """Apply a linear primitive to the column of each monomial."""
        form, shape = operands[position], op.eqn.outvars[0].aval.shape
        matrix, keys = forms.gathered(form.size, *forms.entries(form))
        if len(keys) * max(form.size, prod(shape)) > DENSE_OPERATOR_LIMIT:
            raise ValueError(
                f"{op.describe()} of {len(keys):,} latent values needs a dense matrix past the "
                f"limit of {DENSE_OPERATOR_LIMIT:,} entries. Write the prior on the result "
                "itself, such as with GaussianRandomWalk or scan, which stays sparse."
            )

        def one(column: Any) -> Any:
            return op.bind([*operands[:position], column, *operands[position + 1 :]])[0]

        columns = evaluate(jax.vmap(one), matrix.T.toarray().reshape(len(keys), *form.shape))
        return Form(shape, (Block(columns.reshape(len(keys), prod(shape)).T, keys),))

    def _step(self, stacked: Any, t: int) -> Any:
        if type(stacked) is Taped:
            return self.run(_indexing(stacked.form.shape), [stacked, np.asarray(t)])[0]
        if type(stacked) is Form:
            return forms.moved(stacked, lambda array: array[t])
        return None if stacked is None else stacked[t]

    def _stack(self, steps: list[Any]) -> Any:
        kinds = set(map(type, steps))
        if type(None) in kinds:
            return None
        if Form in kinds:
            parts = list(map(self.form, steps))
            return forms.reshaped(forms.joined(parts), (len(parts), *parts[0].shape))
        if Taped not in kinds:
            return np.stack(steps) if isinstance(steps[0].dtype, np.dtype) else None
        if all(step is steps[0] for step in steps):
            shape = (len(steps), *steps[0].form.shape)
            return self._helper(lambda x: jnp.broadcast_to(x, shape), steps[:1], float)
        return self._helper(lambda *x: jnp.stack(x), steps, float)

    def _helper(self, function: Callable[..., Any], values: list[Any], dtype: Any) -> Any:
        """Apply a JAX function of our own to sampled values."""
        shapes: list[Any] = [np.zeros(self.form(value).shape, dtype) for value in values]
        return self.run(trace(function, *shapes)[0], values)[0]


_VARYING = (Form, Taped, type(None))
_MINUS = np.asarray(-1.0)


def _has_constant_output(op: Op, operands: list[Any]) -> bool:
    """Whether some output of a scan or a call is proved free of its sampled operands."""
    inputs = list(range(len(operands)))
    outputs = list(range(len(inputs), len(inputs) + len(op.outputs)))
    alone = Program(inputs, outputs, {}, [replace(op, inputs=(*inputs,), outputs=(*outputs,))])
    found = dependence(alone, ["sampled" if type(x) is Taped else None for x in operands])
    return not all(output.reads for output in found.values())


def _finite_part(form: Form) -> tuple[Form, np.ndarray]:
    """A form without its NaN and infinite numbers, and the entries that held one."""
    rows, keys, values = forms.entries(form)
    finite, undefined = np.isfinite(values), np.zeros(form.size, bool)
    undefined[rows[~finite]] = True
    block = forms.gathered(form.size, rows[finite], keys[finite], values[finite])
    return Form(form.shape, (block,)), undefined.reshape(form.shape)


def _taking(source: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    return lambda array: array[source]


@cache
def _indexing(shape: tuple[int, ...]) -> Program:
    return trace(
        lambda x, t: jax.lax.dynamic_index_in_dim(x, t, keepdims=False), np.zeros(shape), 0
    )[0]
