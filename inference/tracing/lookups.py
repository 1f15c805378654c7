"""Find where a program looks up entries by index, and which of its indices are amiss."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .primitives import Role, check_bounds, written_axes
from .program import Op, Program, apply_numpy, unroll

# JAX turns a negative index into the position p = index + size before it looks it up. `Run` passes
# MARK − p on instead, so that the lookup can tell. That still fits JAX's 32-bit indices.
MARK = -(2**30)


class Fault(NamedTuple):
    """A lookup with indices that are out of range, or else that count from the end."""

    op: Op
    wraps: bool  # whether they count from the end
    first: int  # the first such index
    size: int  # of the axis
    entries: int  # how many there are


class RangeTest(NamedTuple):
    """A test, of a program's inputs, that no index is out of range or negative."""

    passes: Callable[..., bool]
    quick: bool  # if not, it runs the program's loops one step at a time


def line_of(op: Op) -> str:
    """The model's line that an operation comes from, such as " (model.py:12)"."""
    return "".join(op.describe().partition(" (")[1:])


def range_test(program: Program) -> RangeTest | None:
    """The test of a program's indices, or None if there is nothing to test.

    If the program has inputs, the test covers only the indices that they can change.
    """
    own, sources = set(map(id, program.ops)), _sources(program)
    written, sizes = [], []  # the indices as the model wrote them, which are often the inputs
    for op in lookups(program):
        axes = _indexed_axes(op)
        if id(op) in own and program.inputs and not _reads_inputs(program, _index_inputs(op)):
            continue
        wraps = list(_wrappings(op, sources)) if id(op) in own else []
        if id(op) in own and not wraps and written_axes(op.eqn):
            continue  # it drops a negative index, as `segment_sum` does
        if len(wraps) != len(axes):  # it is in a loop or a branch, or has literal indices
            return _test_by_running(program)
        written += [wrap.inputs[1] for wrap in wraps]
        sizes += [op.eqn.invars[0].aval.shape[axis] for axis in axes]
    indices = program.only(written)

    def in_range(*data: np.ndarray) -> bool:
        pairs = zip(
            indices(*data) if indices.ops else indices.run(data, apply_numpy), sizes, strict=True
        )
        return all(not x.size or (x.min() >= 0 and x.max() < size) for x, size in pairs)

    return RangeTest(in_range, quick=True) if written else None


def _test_by_running(program: Program) -> RangeTest:
    holders = (op for op in program.ops if any(lookups(Program(ops=[op]))))
    needed = program.only(variable for op in holders for variable in op.outputs)
    return RangeTest(lambda *data: not Run(needed)(*data).faults, quick=False)


def _reads_inputs(program: Program, variables: Sequence[int]) -> bool:
    read = {v for op in program.only(variables).ops for v in op.inputs}
    return not read.union(variables).isdisjoint(program.inputs)


def _indexed_axes(op: Op) -> Sequence[int]:
    """The axes on which an operation reads or writes single entries by index; none for most."""
    if axes := written_axes(op.eqn):
        return axes
    if op.role is not Role.MOVE or "slice_sizes" not in op.eqn.params:
        return ()
    numbers = op.eqn.params.get("dimension_numbers")
    return range(len(op.inputs) - 1) if numbers is None else numbers.start_index_map


def _index_inputs(op: Op) -> Sequence[int]:
    return op.inputs[1:2] if written_axes(op.eqn) else op.inputs[1:]


def lookups(program: Program) -> Iterator[Op]:
    """The operations that read or write entries by index, with those inside loops and branches."""
    for op in program.ops:
        if _indexed_axes(op):
            yield op
        for body in op.bodies:
            yield from lookups(body)


def _sources(program: Program) -> dict[int, Op]:
    return {variable: op for op in program.ops for variable in op.outputs}


def _wrappings(op: Op, sources: dict[int, Op], inputs: Sequence[int] | None = None) -> Iterator[Op]:
    """The steps `where(i < 0, i + size, i)` that JAX puts before a lookup, one for each axis."""
    for variable in _index_inputs(op) if inputs is None else inputs:
        source = sources.get(variable)
        if source is None or _indexed_axes(source):
            continue
        if source.role is Role.SELECT:
            shifted = sources.get(source.inputs[-1])
            if shifted and shifted.role is Role.ADD and shifted.inputs[0] == source.inputs[1]:
                yield source
        elif source.role is Role.MOVE or "new_dtype" in source.eqn.params:
            yield from _wrappings(source, sources, source.inputs)


class Run:
    """A run of a program that notes the faulty lookups.

    Args:
        altered: a fault whose entries are to get other values, to see whether they matter.

    Attributes:
        faults: by the `id` of the operation, and by whether the indices count from the end.
        negatives: by the `id` of each lookup, its negative indices with 0 for all the others.
    """

    def __init__(self, program: Program, altered: Fault | None = None) -> None:
        self.program, self.altered = program, altered
        self.faults: dict[tuple[int, bool], Fault] = {}
        self.negatives: dict[int, list[np.ndarray]] = {}
        self._wrappings: set[int] = set()
        self._loops: set[int] = set()  # and branches, that have lookups inside
        self._survey(program)

    def __call__(self, *data: np.ndarray) -> Run:
        self.outputs = self.program(*data, apply=self._apply)
        return self

    def _survey(self, program: Program) -> None:
        sources = _sources(program)
        for op in program.ops:
            if _indexed_axes(op):
                self._wrappings.update(map(id, _wrappings(op, sources)))
            for body in op.bodies:
                self._survey(body)
                if any(lookups(body)):
                    self._loops.add(id(op))

    def _apply(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        if id(op) in self._wrappings:
            position = apply_numpy(op, operands)[0]
            wraps = (operands[1] < 0) & (position >= 0)
            return [np.where(wraps, MARK - position.astype(np.int64), position)]
        if id(op) in self._loops and op.role is Role.BRANCH:
            return op.bodies[int(operands[0])].run(operands[1:], self._apply)
        if id(op) in self._loops and op.role is Role.SCAN and op.eqn.params["length"]:
            return unroll(op, operands, self._apply, lambda x, t: x[t], _stack)
        if _indexed_axes(op) and isinstance(operands[0], np.ndarray):
            operands = self._looked_up(op, operands)
        return apply_numpy(op, operands)

    def _looked_up(self, op: Op, operands: list[Any]) -> list[Any]:
        """Note what is wrong with a lookup, and give the operands to run it on."""
        axes, table = _indexed_axes(op), operands[0]
        packed = "dimension_numbers" in op.eqn.params
        starts = list(np.moveaxis(operands[1], -1, 0)) if packed else operands[1:]
        sizes = [table.shape[axis] for axis in axes]
        positions = [MARK - start.astype(np.int64) for start in starts]
        marks = [(p >= 0) & (p < n) for p, n in zip(positions, sizes, strict=True)]
        starts = list(map(np.where, marks, positions, starts, strict=True))
        negatives = [np.where(m, p - n, 0) for m, p, n in zip(marks, positions, sizes, strict=True)]
        self.negatives.setdefault(id(op), []).append(np.min(negatives, 0))

        def arranged() -> list[Any]:
            return [table, np.stack(starts, -1), *operands[2:]] if packed else [table, *starts]

        outside = [np.zeros((), bool)] * len(starts)
        writes = bool(written_axes(op.eqn))  # out of range, `.at` is documented to write nothing
        if not writes and _breaks_bounds(op, arranged()):
            outside = [(s < 0) | (s >= n) for s, n in zip(starts, sizes, strict=True)]
        for i, axis in enumerate(axes):
            size, start = sizes[i], starts[i]
            for wraps, bad in (True, marks[i]), (False, outside[i]):
                if not bad.any():
                    continue
                index = int(start[bad][0])
                index -= size * (wraps or index < 0)  # as the model wrote it
                first = self.faults.get((id(op), wraps), Fault(op, wraps, index, size, 0))
                self.faults[id(op), wraps] = first._replace(entries=first.entries + int(bad.sum()))
                if not (self.altered and self.altered.op is op and self.altered.wraps == wraps):
                    continue
                if writes:
                    starts[i] = np.where(bad, (start + 1) % size, start)
                else:
                    table = np.concatenate([table, _other(table)], axis)
                    starts[i] = np.where(bad, size + np.clip(start, 0, size - 1), start)
        return arranged()


def _breaks_bounds(op: Op, operands: list[Any]) -> bool:
    """Whether indices may be out of range where the model has not said what that means."""
    numbers = op.eqn.params.get("dimension_numbers")
    if numbers is not None and not numbers.collapsed_slice_dims:
        return True  # `vmap` makes this of `z[i]`, and has it clip unasked
    try:
        check_bounds(op.eqn, operands)
    except IndexError:
        return True
    return False


def _stack(steps: list[Any]) -> Any:
    return (np if isinstance(steps[0].dtype, np.dtype) else jnp).stack(steps)


def _other(values: np.ndarray) -> np.ndarray:
    """Other values, which are in range if these are scales, shares or indices."""
    if values.dtype.kind == "f":
        return values * 0.75 + 0.0625
    return ~values if values.dtype == bool else abs(values - 1)
