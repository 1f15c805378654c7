"""Refuse indices that JAX would take without a word: those out of range, and pandas' code −1.

JAX moves an index past the end to the last entry, and counts −1 from the end. Either is an error
only where it bears on a result, and −1 only where it comes from the data: the model's own `z[-1]`
or `z[t - 1]` is meant as written.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions.transforms import biject_to

from ppl_models.declarations import takes_arrays
from ppl_models.frames import is_frame

from ..tracing.lookups import MARK, Fault, Run, lookups, range_test
from ..tracing.primitives import scattered_sizes
from ..tracing.program import Program, trace
from .arguments import Argument, as_frame, join, take
from .attempts import attempt
from .call import Call, float64
from .containers import Key, label
from .missing import unwrap
from .outline import site_kind
from .probes import columns_of, same

_LEADING_ROWS = 16  # a column of floats that is whole in these may be cast to an index
_OTHER_CODES = 16  # so many entries of a table are tried, since some may be equal by chance


def require_valid_indices(
    call: Call, *, predicting: bool = False, fitted: Call | None = None, always: bool = False
) -> None:
    """Raise if the model looks up an index that is out of range, or a code −1 from its data.

    Args:
        predicting: whether masked rows count too, since they get a prediction.
        fitted: a call whose labels are known to the model.
        always: whether to look even if no argument can be an index, for those that the model
            computes from floats or closes over.
    """
    keys = [] if takes_arrays(call.model) else [k for k, a in call.arguments.items() if _indexes(a)]
    if not keys and not always:
        return
    for key in keys:
        _require_no_nan_lookup(call, key, predicting)
    coded = [key for key in keys if _has_code(call.arguments[key])]
    for key in coded:
        _require_no_other_wrap(call, key, predicting)
    in_range = index_test(call)
    if in_range is None or in_range():
        return
    for fault in _faults(call, predicting):
        if not fault.wraps:
            raise _out_of_range(call, keys, fault)
        for key in keys:
            # The −1 is the argument's if other codes or labels there make it go away.
            for other in _recoded(call, key, fitted or call):
                left = attempt(partial(_wrapped, other, fault.line))
                if left is not None and left < _wrapped(call, fault.line):
                    raise _missing_code(call, key, fault.line)


def looks_up(call: Call) -> bool:
    """Whether the model looks up any entries by index."""
    return not takes_arrays(call.model) and index_test(call) is not None


def index_test(call: Call, traced: tuple[Key, ...] = ()) -> Callable[..., bool] | None:
    """A quick test, of the values of the `traced` arguments, that every index is in range.

    It fails on −1 too. None if the model has no lookup that they bear on.
    """

    def parameters(data: list[Any]) -> list[Any]:
        sites = call.with_values(dict(zip(traced, data, strict=True))).trace({}).values()
        parts = [(s.get("fn"), s["value"], s.get("scale")) for s in sites if site_kind(s)]
        return [leaf for leaf in jax.tree.leaves(parts) if isinstance(leaf, jax.core.Tracer)]

    with float64(call):
        program, _ = trace(parameters, [np.asarray(call.arguments[k].value).view() for k in traced])
    return range_test(program)


def _indexes(argument: Argument) -> bool:
    """Whether an argument could be an index, or hold the labels from which one is made."""
    value = argument.value
    if not isinstance(value, np.ndarray) or not value.ndim:
        return bool(argument.shape) and not hasattr(value, "nnz")
    if value.dtype.kind != "f":
        return value.dtype != bool
    leading = np.nan_to_num(value[:_LEADING_ROWS], posinf=0.5, neginf=0.5)
    return bool((leading == np.rint(leading)).all(0).any())


def _require_no_nan_lookup(call: Call, key: Key, predicting: bool) -> None:
    """A NaN that is cast to an integer becomes some group's number. It is tried as the code −1."""
    value = call.arguments[key].value
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return
    gaps = np.isnan(value)
    if gaps.any():
        coded = call.with_values({key: np.where(gaps, -1.0, value)})
        zeros = call.with_values({key: np.where(gaps, 0.0, value)})
        wrapped = [attempt(partial(_harmful_wraps, c, predicting)) for c in (coded, zeros)]
        if (wrapped[0] or 0) > (wrapped[1] or 0):
            raise IndexError(
                f"{label(key)} has NaN at row {np.argwhere(gaps)[0, 0]}, and the model looks up a "
                "group by it. Drop those rows, or give them a group of their own."
            )


def _harmful_wraps(call: Call, predicting: bool) -> int:
    return sum(fault.entries for fault in _faults(call, predicting) if fault.wraps)


def _has_code(argument: Argument) -> bool:
    """Whether an argument has −1 among integers, and nothing lower, as codes from pandas do."""
    value = argument.value
    columns = [value] if isinstance(value, np.ndarray) else columns_of(value)
    return any(x.dtype.kind == "i" and x.size and x.min() == -1 for x in columns)


def _results(call: Call, predicting: bool) -> tuple[Program, Program]:
    """The programs of the sites' densities, entry by entry, and of the deterministic sites."""

    def results() -> tuple[list[Any], list[Any]]:
        sites = call.trace(dict.fromkeys(call.named("latent"), _generic)).values()
        densities, derived = [], []
        for site in filter(site_kind, sites):
            if site["type"] == "deterministic":
                derived.append(jnp.asarray(site["value"]))
            elif predicting:
                densities.append(unwrap(site["fn"])[0].log_prob(site["value"]))
            else:
                weight = 1.0 if site["scale"] is None else site["scale"]
                densities.append(weight * site["fn"].log_prob(site["value"]))
        return densities, derived

    with float64(call):
        program, (densities, derived) = trace(results)
    return program.only(densities), program.only(derived)


def _generic(fn: Any) -> Any:
    """A value in a distribution's support, whose entries differ where they can."""
    rng = np.random.default_rng(0)
    if not fn.support.is_discrete:
        with suppress(NotImplementedError):
            transform = biject_to(fn.support)
            return transform(
                jnp.asarray(rng.uniform(0.2, 0.8, transform.inverse_shape(fn.shape())))
            )
    return fn.support.feasible_like(jnp.zeros(fn.shape(), int if fn.support.is_discrete else float))


def _faults(call: Call, predicting: bool) -> Iterator[Fault]:
    """The faulty lookups that bear on a result: it changes if they give other values.

    In a fit, a lookup that serves a density is judged by that alone, so masked rows do not count.
    """
    judged: set[int] = set()
    for program in _results(call, predicting):
        plain = Run(program)()
        for fault in plain.faults.values():
            if id(fault.op) not in judged:
                altered = Run(program, fault)()
                if not all(map(same, plain.outputs, altered.outputs)):
                    yield fault
        if not predicting:
            judged.update(map(id, lookups(program)))


def _recoded(call: Call, key: Key, fitted: Call) -> Iterator[Call]:
    """The call with 0 for each −1 in an argument, or with one known label for all its labels."""
    value = call.arguments[key].value
    known = fitted.arguments.get(key, call.arguments[key])
    if (changed := _replaced(value, 0)) is not None:
        yield call.with_values({key: changed})
    if not known.shape or not known.shape[0]:
        return
    for row in sorted({0, known.shape[0] // 2, known.shape[0] - 1}):
        rows = np.full(call.arguments[key].shape[0], row)
        if is_frame(value) and is_frame(known.value) and len(value.shape) > 1:
            frame, donor = as_frame(value), as_frame(take(known.value, rows))
            texts = [c for c in donor.iter_columns() if c.name in frame.columns and _is_text(c)]
            if texts:
                yield call.with_values({key: frame.with_columns(texts).to_native()})
        elif any(column.dtype.kind in "OUS" for column in columns_of(value)):
            yield call.with_values({key: take(known.value, rows)})


def _is_text(column: Any) -> bool:
    return not column.dtype.is_temporal() and not column.dtype.is_numeric()


def _replaced(value: Any, code: int) -> Any | None:
    """The data with `code` for each −1, in the columns that have nothing lower, if there is any."""
    if is_frame(value):
        frame = as_frame(value)
        single = len(frame.shape) == 1
        table = frame.alias(frame.name or "").to_frame() if single else frame
        found = []
        for column in table.iter_columns():
            if column.dtype.is_numeric() and column.min() == -1:
                import narwhals as nw

                wide = column.cast(nw.Int64) if column.dtype.is_integer() else column
                found.append(wide + (column == -1).cast(nw.Int64) * (code + 1))
        if not found:
            return None
        return (found[0] if single else table.with_columns(found)).to_native()
    array = attempt(lambda: np.asarray(value))
    if array is None or array.dtype.kind not in "if" or not array.size:
        return None
    coded = (array == -1) & (np.fmin.reduce(array, 0) == -1)
    if not coded.any():
        return None
    # Joining them to none of the old rows gives them the old type.
    return join(take(value, np.arange(0)), np.where(coded, np.int64(code), array))


def _wrapped(call: Call, line: str) -> int:
    """How many indices are −1 in the lookups on one line of the model."""
    faults = (fault for program in _results(call, True) for fault in Run(program)().faults.values())
    return sum(fault.entries for fault in faults if fault.wraps and fault.line == line)


def _require_no_other_wrap(call: Call, key: Key, predicting: bool) -> None:
    """Refuse codes −1 with which the model writes by `.at`, or indexes a NumPy array.

    No trace shows the latter, but NumPy's complaint about a far lower code gives the array's
    length. The −1 is taken for the last entry if the results are those of the last entry, and not
    those of every other.
    """
    value = call.arguments[key].value

    def results(code: int) -> list[np.ndarray]:
        return _results(call.with_values({key: _replaced(value, code)}), predicting)[0]()

    def length() -> int | None:
        try:
            with float64(call):
                marked = call.with_values({key: _replaced(value, MARK)})
                jax.make_jaxpr(lambda: marked.trace({}) and None)()
        except IndexError as error:
            found = re.search(rf"index {MARK} is out of bounds .* size (\d+)", str(error))
            return found and int(found[1])
        return None

    program = _results(call, predicting)[0]
    sizes = {attempt(length), *(size for op in program.ops for size in scattered_sizes(op.eqn))}

    def agrees(code: int) -> bool:
        return bool(attempt(lambda: all(map(same, program(), results(code)))))

    for size in filter(None, sizes):
        others = np.unique(np.linspace(0, max(size - 2, 0), _OTHER_CODES).astype(int))
        if agrees(size - 1) and not all(agrees(int(code)) for code in others):
            raise _missing_code(call, key, "")


def _missing_code(call: Call, key: Key, line: str) -> IndexError:
    return IndexError(
        f"{_place(call, [key], -1) or f'{label(key)} has a label whose code is -1'}, which is "
        f"pandas' code for a missing or unseen group, and the model's lookup{line} "
        "would take it for the last group. Drop those rows, or give them a group of their own. If "
        "the last group is meant, write its number."
    )


def _out_of_range(call: Call, keys: list[Key], fault: Fault) -> IndexError:
    line, place = fault.line, _place(call, keys, fault.first)
    return IndexError(
        f"index {fault.first} is out of range for {fault.size} latent values{line}"
        f"{': ' + place if place else ''}. Number the groups from 0, and size the site for every "
        "group, also for those that only later data will have."
    )


def _place(call: Call, keys: list[Key], index: int) -> str | None:
    """Such as "group has -1 at row 3", for the argument whose least or greatest value that is."""
    for key in keys:
        argument = call.arguments[key]
        value = argument.value
        matrix = isinstance(value, np.ndarray) and value.ndim > 1
        columns = list(value.reshape(len(value), -1).T) if matrix else columns_of(value)
        for number, column in enumerate(columns):
            numeric = column.dtype.kind in "if" and column.size
            if numeric and (np.fmin if index < 0 else np.fmax).reduce(column) == index:
                name = argument.columns[number] if argument.columns else number
                where = f", column {name!r}" if len(argument.shape) == 2 else ""
                return f"{label(key)} has {index} at row {np.argmax(column == index)}{where}"
    return None
