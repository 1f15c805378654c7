"""A traced function as a flat list of operations, which runs in NumPy or on any other values."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpyro
from jax.extend.core import Literal
from jax.interpreters.partial_eval import dce_jaxpr

from . import primitives
from .numpy_forms import numpy_form
from .primitives import Role

_LIBRARIES = tuple(str(Path(m.__path__[0])) for m in (jax, numpyro, np))
_OWN = str(Path(__file__).parents[1])
_UNUSED = -1  # the variable of an input that nothing reads


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    """One equation of a jaxpr, on numbered variables."""

    eqn: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    role: Role
    data: range  # the operands in which it can be linear
    numpy: Callable[..., Any] | None
    bodies: tuple[Program, ...]
    written: Any  # the outermost call that holds it, which is what the user wrote

    def bind(self, operands: Sequence[Any]) -> list[Any]:
        """Apply the primitive itself, to arrays or tracers."""
        eqn = self.eqn
        typed = [
            x if x.dtype == v.aval.dtype else x.astype(v.aval.dtype)
            for x, v in zip(operands, eqn.invars, strict=True)
        ]
        with jax.enable_x64(True):
            if self.role is Role.CUSTOM:  # its rule is Python code, written for JAX's arrays
                typed = list(map(jax.numpy.asarray, typed))
            out = eqn.primitive.bind(*typed, **eqn.primitive.get_bind_params(eqn.params))
        return list(out) if eqn.primitive.multiple_results else [out]

    def describe(self) -> str:
        """Such as "exp (model.py:12)"."""
        called = primitives.callee(self.written)
        name = self.written.primitive.name if called is None else _origin(called).func_name
        traceback = self.written.source_info.traceback
        lines = [(f.file_name, f.line_num) for f in traceback.frames] if traceback else []
        return f"{name.strip('_')}{user_line(lines)}"


def user_line(lines: Iterable[tuple[str, int | None]]) -> str:
    """The innermost of these lines that is the model's own, as " (model.py:12)"."""
    for file, line in lines:
        if file.startswith(_OWN):
            break
        if not file.startswith(_LIBRARIES):
            return f" ({Path(file).name}:{line})"
    return ""


Apply = Callable[[Op, list[Any]], Sequence[Any]]


@dataclass(eq=False)
class Program:
    """Operations in the order in which they run. Each variable is a number."""

    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    constants: dict[int, Any] = field(default_factory=dict)
    ops: list[Op] = field(default_factory=list)

    def run(self, arguments: Sequence[Any], apply: Apply) -> list[Any]:
        """The outputs, where `apply` says what an operation does to its operands."""
        values = self.constants | dict(zip(self.inputs, arguments, strict=True))
        for op in self.ops:
            values.update(zip(op.outputs, apply(op, [values[v] for v in op.inputs]), strict=True))
        return [values[v] for v in self.outputs]

    def __call__(self, *arguments: Any, apply: Apply | None = None) -> list[np.ndarray]:
        with np.errstate(all="ignore"):
            return self.run([widen(a) for a in arguments], apply or apply_numpy)

    def traced(self, *arguments: Any) -> list[Any]:
        """The same in JAX, to be batched or differentiated."""
        return self.run(arguments, Op.bind)

    def operations(self) -> Iterator[Op]:
        """Its own, and those in their bodies."""
        for op in self.ops:
            yield op
            for body in op.bodies:
                yield from body.operations()

    @property
    def work(self) -> int:
        """The entries that its operations compute, which is roughly what a run costs."""
        return sum(
            sum(v.aval.size for v in op.eqn.outvars)
            + op.eqn.params.get("length", 1) * sum(body.work for body in op.bodies)
            for op in self.ops
        )

    @property
    def steps(self) -> int:
        """The operations that a run makes, for each of which Python has a cost."""
        return sum(
            1 + op.eqn.params.get("length", 1) * sum(body.steps for body in op.bodies)
            for op in self.ops
        )

    @property
    def is_narrow(self) -> bool:
        """Whether JAX would round some step to single precision, where NumPy does not."""
        narrow = np.float16, np.float32
        return any(v.aval.dtype in narrow for op in self.operations() for v in op.eqn.outvars)

    @property
    def variables(self) -> set[int]:
        """Those that are read or returned."""
        return {*self.outputs, *(v for op in self.ops for v in op.inputs)}

    def only(self, outputs: Iterable[int]) -> Program:
        """The part that these variables need."""
        outputs = list(outputs)
        live, ops = set(outputs), []
        for op in reversed(self.ops):
            if live.intersection(op.outputs):
                live.update(op.inputs)
                ops.append(op)
        constants = {v: c for v, c in self.constants.items() if v in live}
        return replace(self, outputs=outputs, constants=constants, ops=ops[::-1])

    def cut(self, variables: Sequence[int]) -> Program:
        """The program that takes these variables as further inputs, wherever it would use them."""
        new = {v: _UNUSED - 1 - number for number, v in enumerate(variables)}
        ops = [
            op
            if new.keys().isdisjoint(op.inputs)
            else replace(op, inputs=tuple(new.get(v, v) for v in op.inputs))
            for op in self.ops
        ]
        return replace(self, inputs=[*self.inputs, *new.values()], ops=ops)

    def folded(self, apply: Apply | None = None) -> Program:
        """The same function, with all that reads no input computed now."""
        known, ops = dict(self.constants), []
        with np.errstate(all="ignore"):
            for op in self.ops:
                if all(v in known for v in op.inputs):
                    results = (apply or apply_numpy)(op, [known[v] for v in op.inputs])
                    known.update(zip(op.outputs, results, strict=True))
                else:
                    ops.append(op)
        return replace(self, constants=known, ops=ops).only(self.outputs)


def trace(function: Callable[..., Any], *arguments: Any) -> tuple[Program, Any]:
    """The function's program, and its output with the variables' numbers for leaves."""
    with jax.enable_x64(True):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    program = program_of(closed)
    return program, jax.tree.unflatten(jax.tree.structure(shapes), program.outputs)


def program_of(closed: Any) -> Program:
    """The program of a closed jaxpr, without the operations that no output needs."""
    with jax.enable_x64(True):
        jaxpr, _ = dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars), instantiate=True)
    return _flatten(jaxpr, closed.consts)


def evaluate(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)` in float64 NumPy, without compiling anything."""
    program, tree = trace(function, *arguments)
    return jax.tree.unflatten(jax.tree.structure(tree), program(*jax.tree.leaves(arguments)))


def widen(value: Any) -> Any:
    """A value as a NumPy array, in float64 if it is float32. Random keys stay as they are."""
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
        return value
    array = np.asarray(value)
    return array.astype(np.float64) if array.dtype == np.float32 else array


def apply_numpy(op: Op, operands: list[Any]) -> Sequence[Any]:
    """An operation's results."""
    if op.numpy is not None:
        out = op.numpy(*operands)
        return out if op.eqn.primitive.multiple_results else (out,)
    if op.role is Role.CUSTOM:
        return op.bodies[0].run(operands, apply_numpy)
    if op.role is Role.BRANCH:
        return op.bodies[int(operands[0])].run(operands[1:], apply_numpy)
    if op.role is Role.SCAN and op.eqn.params["length"] and all(map(_is_plain, op.eqn.outvars)):
        return unroll(op, operands, apply_numpy, lambda x, t: x[t], np.stack)
    with jax.enable_x64(True):
        return [widen(x) for x in op.bind(operands)]


def unroll(
    op: Op,
    operands: list[Any],
    apply: Apply,
    step: Callable[[Any, int], Any],
    stack: Callable[[list[Any]], Any],
) -> list[Any]:
    """Run a scan one step at a time. What no step changes is computed once."""
    fixed, carried = primitives.scan_layout(op.eqn)
    body, carry = op.bodies[0], operands[fixed : fixed + carried]
    known = body.constants | dict(zip(body.inputs[:fixed], operands, strict=False))
    body = replace(body, inputs=body.inputs[fixed:], constants=known).folded(apply)
    order = -1 if op.eqn.params["reverse"] else 1
    steps = []
    for t in range(op.eqn.params["length"])[::order]:
        out = body.run([*carry, *(step(x, t) for x in operands[fixed + carried :])], apply)
        carry = out[:carried]
        steps.append(out[carried:])
    return [*carry, *(stack(list(column)) for column in zip(*steps[::order], strict=True))]


def _origin(called: Any) -> Any:
    return getattr(called, "jaxpr", called).debug_info


def _is_plain(variable: Any) -> bool:
    return isinstance(variable.aval.dtype, np.dtype)


def _literal(literal: Any) -> Any:
    """A Python integer takes the type that JAX gave it, so that it overflows as JAX's does."""
    dtype = literal.aval.dtype
    whole = isinstance(dtype, np.dtype) and dtype.kind in "iu"
    return np.asarray(literal.val, dtype) if whole else literal.val


def _blamed(called: Any, outer: Any, written: Any) -> Any:
    """The user's own jitted helpers are looked into; a library's function is named."""
    return outer if user_line([(_origin(called).func_filename or _OWN, 0)]) else written


def _custom_body(eqn: Any, outer: Any) -> Program:
    """The values of a call with its own derivative rule, from all of the call's operands."""
    called = primitives.callee(eqn)
    body = _flatten(called, None, _blamed(called, outer, outer or eqn))
    used = dict(zip(primitives.callee_operands(eqn), body.inputs, strict=True))
    return replace(body, inputs=[used.get(i, _UNUSED) for i in range(len(eqn.invars))])


def _flatten(jaxpr: Any, constants: Sequence[Any] | None = None, within: Any = None) -> Program:
    program, numbers = Program(), count()

    def constant(value: Any) -> int:
        program.constants[number := next(numbers)] = widen(value)
        return number

    def inline(closed: Any, known: Sequence[Any] | None, inputs: list[int], outer: Any) -> list:
        inner = getattr(closed, "jaxpr", closed)
        known = getattr(closed, "consts", ()) if known is None else known
        names = dict(
            zip([*inner.constvars, *inner.invars], [*map(constant, known), *inputs], strict=True)
        )

        def read(v: Any) -> int:
            return constant(_literal(v)) if isinstance(v, Literal) else names[v]

        for eqn in inner.eqns:
            operands, written = [read(v) for v in eqn.invars], outer or eqn
            if primitives.is_plain_call(eqn):
                called = primitives.callee(eqn)
                results = inline(called, None, operands, _blamed(called, outer, written))
            elif primitives.is_identity(eqn):
                results = operands[:1]
            else:
                results = [next(numbers) for _ in eqn.outvars]
                role, data = primitives.role(eqn)
                bodies = tuple(map(_flatten, primitives.bodies(eqn)))
                if role is Role.CUSTOM:
                    bodies = (_custom_body(eqn, outer),)
                numpy = numpy_form(eqn)
                op = Op(eqn, tuple(operands), tuple(results), role, data, numpy, bodies, written)
                program.ops.append(op)
            names.update(zip(eqn.outvars, results, strict=True))
        return [read(v) for v in inner.outvars]

    program.inputs = [next(numbers) for _ in getattr(jaxpr, "jaxpr", jaxpr).invars]
    return program.only(inline(jaxpr, constants, program.inputs, within))
