"""Complete the arguments of a new batch from those of the fit."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from .alignment import like_the_fit, require_aligned
from .arguments import Argument, by_name
from .attempts import MODEL_ERRORS
from .batch_checks import require_same_sites
from .call import Call
from .containers import Key, Within, parents
from .row_pattern import RowPattern, is_given, left_out_error

_NUMBERS = (np.ndarray, float, int, np.number)


def bind(pattern: RowPattern, args: tuple, kwargs: Mapping[str, Any]) -> Call:
    """The model on new arguments. Columns go by name, and one row needs no extra axis."""
    fitted, rows, labelled = pattern.first.arguments, None, False
    given: dict[Key, Argument] = {}
    defaults = set()
    for key, (value, within) in by_name(pattern.first.names, args, kwargs, pattern.opened).items():
        given |= like_the_fit(key, value, within, fitted, pattern.row_counts)
        if within and within[-1].has_default(key[-1], value):
            defaults.add(key)
    for key, new in given.items():
        labelled = labelled or new.index is not None or new.axes is not None
        if key not in pattern.row_keys:
            continue
        if isinstance(new.value, _NUMBERS):
            array, shape = np.asarray(new.value), fitted[key].shape
            one_row = shape[1:] == (1,) or rows in (None, 1)
            if array.ndim == len(shape) - 1 and one_row and not (new.axes and new.axes.kept):
                array = array[:, None] if shape[1:] == (1,) else array[None]
                given[key] = new = Argument(array, in_jax=new.in_jax, within=new.within)
        if rows is None and new.shape:
            rows = new.shape[0]
    if labelled:
        squares = {key: fitted[key] for key in pattern.settings if key in pattern.row_keys}
        require_aligned(squares | given, pattern.row_keys)
    inherited = pattern.settings
    if defaults or not pattern.needed <= given.keys():
        settings = _settings_among(pattern, pattern.needed - (given.keys() - defaults), given)
        inherited = inherited | {key: fitted[key] for key in settings}
    arguments = _merged(pattern, inherited, given) if pattern.nested else inherited | given
    return pattern.call_with(arguments, len(args))


def for_prediction(pattern: RowPattern, call: Call) -> Call:
    """The call, with NaN for left-out observations if the model cannot run without them."""
    absent = [
        k for k in pattern.targets if k not in call.arguments or call.arguments[k].value is None
    ]
    if not absent:
        return call
    with suppress(*MODEL_ERRORS):
        require_same_sites(pattern, call, predicting=True)
        return call
    given = [call.arguments[k].shape[:1] for k in pattern.row_keys if k in call.arguments]
    around = {parent for key in absent for parent in parents(key)}
    arguments, blanks = {k: a for k, a in call.arguments.items() if k not in around}, {}
    for key in absent:
        old = pattern.first.arguments[key]
        rows = next(filter(None, given), old.shape[:1]) if old.shape else ()
        blank = np.full(rows + old.shape[1:], np.nan)
        blanks[key] = Argument(blank, within=old.within, axes=old.axes)
    kept = {key: a for key, a in arguments.items() if key not in blanks}
    return pattern.call_with(_merged(pattern, blanks, kept), call.positional)


def _settings_among(
    pattern: RowPattern, left_out: set[Key], given: Mapping[Key, Argument]
) -> list[Key]:
    """Those of the arguments left out that are settings, and only by chance as long as the rows.

    Raises if one of the others is needed: only the observations may be left out.
    """
    keys = frozenset(k for k in left_out if not any(p in given for p in parents(k)))
    doubtful = [key for key in pattern.row_keys if key in keys]
    keys |= pattern.settings.keys() - given.keys()
    if keys not in pattern.settings_by_chance:
        others = [key for key in doubtful if not pattern.observes(key)]
        staying = [*others, *(keys - left_out)]
        if per_row := [key for key in others if not pattern.is_setting(key, staying)]:
            raise left_out_error(per_row)
        pattern.settings_by_chance[keys] = others
    return pattern.settings_by_chance[keys]


def _merged(
    pattern: RowPattern, inherited: Mapping[Key, Argument], given: Mapping[Key, Argument]
) -> dict[Key, Argument]:
    """The given and the inherited arguments, in the fit's order.

    A container that is given inherits missing entries only if it is a mapping.
    """
    containers: dict[Key, Within] = {}
    for key, new in given.items():
        containers |= {p: new.within[: i + 1] for i, p in enumerate(parents(key))}
    found = dict(given)
    for key, old in inherited.items():
        outer = [containers[p] for p in parents(key) if p in containers][-1:]
        if is_given(key, given) or key in containers:
            continue
        if outer and outer[0][-1].steps is not None and key not in pattern.targets:
            continue
        found[key] = replace(old, within=outer[0] + old.within[len(outer[0]) :]) if outer else old
    return {key: found[key] for key in pattern.first.arguments if key in found} | found
