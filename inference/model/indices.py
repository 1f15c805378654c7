"""Refuse indices that JAX would take without a word: those out of range, and negative ones.

JAX moves an index past the end to the last entry, and counts a negative one from the end. Either is
an error only where it bears on a result. A negative one must also come from the data, as pandas'
code −1 does, or `g - 1` where `g` holds a 0. The model's own `z[-1]` or `z[arange(n) - 1]` is meant
as written. To tell the two apart, the model is run again on other data.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy import sparse

from ppl_models.declarations import takes_arrays
from ppl_models.frames import is_frame

from ..tracing.lookups import MARK, Fault, line_of, range_test
from ..tracing.program import trace
from .arguments import Argument, as_frame, join, take
from .attempts import attempt
from .call import Call, float64
from .containers import Key, is_coordinate, label
from .lookup_faults import Lookup, Results
from .outline import traced_arrays
from .probes import columns_of, rolled, same

_LEADING_ROWS = 16  # a column of floats that is whole in these may be cast to an index
_OTHER_CODES = 16  # so many entries of a table are tried, since some may be equal by chance


def require_valid_indices(
    call: Call, *, predicting: bool = False, fitted: Call | None = None, always: bool = False
) -> None:
    """Raise if the model looks up an index that is out of range, or a negative one from its data.

    Args:
        predicting: whether masked rows count too, since they get a prediction.
        fitted: a call whose labels and codes are known to the model.
        always: whether to look inside loops, which is slow, even if no argument can be an index.
    """
    if takes_arrays(call.model):
        return
    keys = [key for key, argument in call.arguments.items() if _can_index(argument)]
    for key in keys:
        _require_no_nan_lookup(call, key, predicting)
    for key in keys:
        if _has_code(call.arguments[key]):
            _require_no_numpy_wrap(call, key, predicting)
    test = call.index_test
    if test is None or not (test.quick or keys or always) or test.passes():
        return
    results = Results(call, predicting)
    for lookup, fault in results.harmful_faults():
        if not fault.wraps:
            raise _out_of_range(call, keys, fault)
        _require_own_wrap(results, lookup, fault, keys, fitted or call)


def index_test(call: Call, traced: tuple[Key, ...]) -> Callable[..., bool] | None:
    """A test, of values for the `traced` arguments, that no index is out of range or negative.

    None if the model has no lookup that they bear on.
    """

    def arrays(data: list[Any]) -> list[Any]:
        return traced_arrays(call.with_values(dict(zip(traced, data, strict=True))).trace({}))

    with float64(call):
        program, _ = trace(arrays, [np.asarray(call.arguments[k].value).view() for k in traced])
    test = range_test(program)
    return test.passes if test else None


def _require_own_wrap(
    results: Results, lookup: Lookup, fault: Fault, keys: list[Key], fitted: Call
) -> None:
    """Raise if a lookup's negative indices move with the data, and so are not the model's own."""
    call, negatives = results.call, results.negatives(lookup)

    def negatives_with(key: Key, values: Iterator[Any]) -> Iterator[np.ndarray]:
        """The lookup's negative indices under each of these values that the model accepts."""

        def under(value: Any) -> np.ndarray:
            return results.with_value(key, value).negatives(lookup)

        while (value := attempt(partial(next, values, None))) is not None:
            found = attempt(partial(under, value))
            if found is not None:
                yield found

    for key in keys:
        # The index is a missing group's code if known codes or labels make it go away.
        for other in negatives_with(key, _recoded(call, key, fitted)):
            if np.count_nonzero(other) < np.count_nonzero(negatives):
                raise _missing_code(call, key, line_of(fault.op))
    for key in dict.fromkeys([*keys, *call.arguments]):
        argument = call.arguments[key]
        known = fitted.arguments.get(key, argument)
        if not argument.shape or is_coordinate(key) or _counts_from_the_end(known, fault):
            continue
        for other in negatives_with(key, _moved(argument, known, fault)):
            # With another shape it is another lookup, as where the data set a site's size.
            if other.shape == negatives.shape and (other != negatives).any():
                raise _negative_index(argument, key, fault, negatives)


def _counts_from_the_end(argument: Argument, fault: Fault) -> bool:
    """Whether an argument holds nothing but negative indices, which can only be meant."""
    value = argument.value
    codes = isinstance(value, np.ndarray) and value.dtype.kind == "i" and value.size > 0
    return codes and value.max() < 0 and value.min() < -1 and fault.first in value


def _moved(argument: Argument, known: Argument, fault: Fault) -> Iterator[Any]:
    """Other values of an argument, under which the indices that come from it would be others."""
    value, rows = argument.value, argument.shape[0]
    if rows > 1:
        yield rolled(value)
    if fault.entries < rows or sparse.issparse(value):
        return
    # Every row may wrap alike, so their order shows nothing.
    if isinstance(value, np.ndarray) and value.dtype.kind in "if":
        yield value + 1
    elif is_frame(value):
        frame = as_frame(value)
        if len(frame.shape) > 1:
            whole = [column + 1 for column in frame.iter_columns() if column.dtype.is_integer()]
            yield frame.with_columns(whole).to_native()
        elif frame.dtype.is_numeric():
            yield (frame + 1).to_native()
    if known is not argument:
        yield from _known_rows(known, rows)


def _known_rows(known: Argument, rows: int) -> Iterator[Any]:
    """The first, the middle and the last row of an argument, each repeated `rows` times."""
    length = known.shape[0] if known.shape else 0
    for row in sorted({0, length // 2, length - 1}) if length else ():
        yield take(known.value, np.full(rows, row))


def _can_index(argument: Argument) -> bool:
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
        # Both 0 and 1 are tried as a proper code, since the groups may be numbered from either.
        filled = (call.with_values({key: np.where(gaps, code, value)}) for code in (-1.0, 0.0, 1.0))
        wrapped = (attempt(partial(_harmful_wraps, other, predicting)) or 0 for other in filled)
        as_missing = next(wrapped)
        if as_missing and any(count < as_missing for count in wrapped):
            raise IndexError(
                f"{label(key)} has NaN at row {np.argwhere(gaps)[0, 0]}, and the model looks up a "
                "group by it. Drop those rows, or give them a group of their own."
            )


def _harmful_wraps(call: Call, predicting: bool) -> int:
    faults = Results(call, predicting).harmful_faults()
    return sum(fault.entries for _, fault in faults if fault.wraps)


def _has_code(argument: Argument) -> bool:
    """Whether an argument has −1 among integers, and nothing lower, as codes from pandas do."""
    value = argument.value
    columns = [value] if isinstance(value, np.ndarray) else columns_of(value)
    return any(x.dtype.kind == "i" and x.size and x.min() == -1 for x in columns)


def _recoded(call: Call, key: Key, fitted: Call) -> Iterator[Any]:
    """An argument with 0 for each −1, and then with one known label for all its labels."""
    argument = call.arguments[key]
    value, known = argument.value, fitted.arguments.get(key, argument)
    if (changed := _replaced(value, 0)) is not None:
        yield changed
    if is_frame(value) and is_frame(known.value) and len(value.shape) > 1:
        frame = as_frame(value)
        for donor in map(as_frame, _known_rows(known, argument.shape[0])):
            texts = [c for c in donor.iter_columns() if c.name in frame.columns and _is_text(c)]
            if texts:
                yield frame.with_columns(texts).to_native()
    elif any(column.dtype.kind in "OUS" for column in columns_of(value)):
        yield from _known_rows(known, argument.shape[0])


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


def _require_no_numpy_wrap(call: Call, key: Key, predicting: bool) -> None:
    """Refuse codes −1 with which the model indexes a NumPy array.

    No trace shows that, but NumPy's complaint about a far lower code gives the array's
    length. The −1 is taken for the last entry if the results are those of the last entry, and not
    those of every other.
    """
    value = call.arguments[key].value

    def results(code: int) -> list[np.ndarray]:
        return Results(call.with_values({key: _replaced(value, code)}), predicting).densities()

    def length() -> int | None:
        try:
            with float64(call):
                marked = call.with_values({key: _replaced(value, MARK)})
                jax.make_jaxpr(lambda: marked.trace({}) and None)()
        except IndexError as error:
            found = re.search(r"index -\d+ is out of bounds .* size (\d+)", str(error))
            return found and int(found[1])
        return None

    if not (size := attempt(length)):
        return
    given = Results(call, predicting).densities()

    def agrees(code: int) -> bool:
        return bool(attempt(lambda: all(map(same, given, results(code), strict=True))))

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
    line, place = line_of(fault.op), _place(call, keys, fault.first)
    return IndexError(
        f"index {fault.first} is out of range for {fault.size} latent values{line}"
        f"{': ' + place if place else ''}. Number the groups from 0, and size the site for every "
        "group, also for those that only later data will have."
    )


def _negative_index(
    argument: Argument, key: Key, fault: Fault, negatives: np.ndarray
) -> IndexError:
    wraps, source = negatives < 0, f"The index comes from {label(key)}"
    columns = sorted(_numeric_columns(argument), key=lambda pair: pair[1].dtype.kind != "i")
    for where, column in columns:
        # The column to name is the one whose lowest values lie in just the rows that wrap.
        if column.shape == wraps.shape and ((column <= column[wraps].max()) == wraps).all():
            row = np.argmax(wraps)
            source = f"{label(key)} has {column[row]:g} at row {row}{where}"
            break
    return IndexError(
        f"the model's lookup{line_of(fault.op)} gets the index {fault.first} from its data, and "
        f"would count it from the end of {fault.size} values. {source}. Number the groups as the "
        "model expects, and drop or mask the rows that have none. If the wrap is meant, write "
        f"the index as (...) % {fault.size}."
    )


def _place(call: Call, keys: list[Key], index: int) -> str | None:
    """Such as "group has -1 at row 3", for the argument whose least or greatest value that is."""
    for key in keys:
        for where, column in _numeric_columns(call.arguments[key]):
            if (np.fmin if index < 0 else np.fmax).reduce(column) == index:
                return f"{label(key)} has {index} at row {np.argmax(column == index)}{where}"
    return None


def _numeric_columns(argument: Argument) -> Iterator[tuple[str, np.ndarray]]:
    """Each column of numbers, after its place in a message, such as ", column 'group'"."""
    value = argument.value
    matrix = isinstance(value, np.ndarray) and value.ndim > 1
    columns = list(value.reshape(len(value), -1).T) if matrix else columns_of(value)
    for number, column in enumerate(columns):
        if column.dtype.kind in "if" and column.size:
            name = argument.columns[number] if argument.columns else number
            yield f", column {name!r}" if len(argument.shape) == 2 else "", column
