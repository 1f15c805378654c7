"""Test that what a model says of a row does not depend on the batch that the row is in.

The affinity proof cannot see that `X - X.mean()` or `arange(len(y))` does. So the model is run on
the new rows, on rows of the fit, and on both together, where each row must keep the distribution
that it had. Two made-up rows, one above and one below all the others, join the last run, so that
the outcome does not hang on which rows happen to be the largest.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from .arguments import SEQUENCES, Argument, equal, join, take
from .call import Call
from .containers import Key, is_coordinate, label
from .probes import Signature, attempt, same, signature

PLANTED_ROWS = 8  # of the fit, in a batch whose size the model fixes


class RowTest:
    """One observed site, on some rows of the fit and on a new batch.

    Args:
        changed: the arguments that differ between the two calls.
        only_values: whether those are just the observations.
        at: values for the latent sites.
    """

    def __init__(
        self,
        old: Call,
        new: Call,
        site: str,
        changed: list[Key],
        only_values: bool,
        at: Mapping[str, Any],
    ) -> None:
        self.fitted, self.new, self.site, self.changed = old, new, site, changed
        self.only_values, self.at = only_values, at
        self.axis, self.axes = 0, {}
        shapes = zip(old.sites[site].shape, new.sites[site].shape, strict=False)
        for axis, lengths in enumerate(shapes):
            if axes := self._axes_of(changed, lengths):
                self.axis, self.axes = axis, axes
                break
        self.n, self.m = (call.sites[site].shape[self.axis] for call in (old, new))

    def require_independent(self, *, several_sites: bool) -> None:
        """Raise unless the new rows mean what they would mean in one batch with the old ones."""
        if self.axes and not (self.n and self.m):
            return
        if self._coupled and (self.only_values or (not self.axes and several_sites)):
            return
        if self._coupled:
            raise ValueError(
                f"the entries of site {self.site!r} are not independent rows of "
                f"{' and '.join(map(label, self.changed))}, so new ones cannot be added to the "
                "fit. Fit all the rows together, with NaN for the observations that are to be "
                "predicted."
            )
        if not self._passes():
            raise ValueError(
                self._left_behind()
                or f"what the model says of one row of {self.site!r} depends on the other rows or "
                "on its position, as with X - X.mean() or arange(len(y)), so new rows would not "
                "match the fit. Do that step outside the model, and pass in its result."
            )

    def holds_for_other_rows(self) -> bool:
        """Whether the test also passes for a batch of this shape with values beyond any so far."""
        if self._coupled or not (self.n and self.m):
            return True
        beyond = {}
        for key, along in self.axes.items():
            old, new = (call.arguments[key].value for call in (self.fitted, self.new))
            if _is_numeric(old) and _is_numeric(new):
                highest = _outliers(join(old, new, along), along)[1]
                beyond[key] = ~new if new.dtype == bool else new * 0 + highest.astype(new.dtype)
        other = RowTest(
            self.fitted,
            self.new.with_values(beyond),
            self.site,
            self.changed,
            self.only_values,
            self.at,
        )
        return bool(attempt(other._passes))

    @property
    def _coupled(self) -> bool:
        site = self.fitted.sites[self.site]
        return not self.axes or self.axis >= len(site.shape) - site.event_dim

    def _axes_of(self, keys: Any, lengths: tuple[int, int]) -> dict[Key, int]:
        """For those of the arguments that have one, the axis with these old and new lengths."""
        found = {}
        for key in keys:
            if key in self.fitted.arguments:
                shapes = (call.arguments[key].shape for call in (self.fitted, self.new))
                if lengths in (pairs := list(zip(*shapes, strict=False))):
                    found[key] = pairs.index(lengths)
        return found

    @cached_property
    def _old(self) -> Call:
        """The fit's rows under the new call's settings, such as another noise."""
        settings = {}
        for key, new in self.new.arguments.items():
            old = self.fitted.arguments.get(key, Argument(None))
            if key in self.fitted.arguments and new.within != old.within:
                settings[key] = replace(old, within=new.within)  # a pytree's static fields
            if new.value is old.value or key in self.axes or is_coordinate(key):
                continue
            if new.shape[:1] == (self.m,) and not old.shape:
                # The fit had one value for all rows, or none.
                first = take(new.value, np.zeros(self.n, int))
                settings[key] = replace(new, value=first, index=None, checksum=None)
            elif (
                isinstance(new.value, (float, int, str, np.number, np.ndarray, *SEQUENCES))
                and key not in self._sizes
                and (self.m not in new.shape or new.shape == old.shape)
                and not equal(old, new)
            ):
                settings[key] = new
        if not settings:
            return self.fitted
        return replace(self.fitted, arguments={**self.fitted.arguments, **settings})

    @cached_property
    def _sizes(self) -> list[Key]:
        """The arguments that seem to give the number of rows."""
        return [
            key
            for key, new in self.new.arguments.items()
            if isinstance(new.value, int | np.integer)
            and key in self.fitted.arguments
            and isinstance(old := self.fitted.arguments[key].value, int | np.integer)
            and (old, new.value) == (self.n, self.m)
        ]

    def _signature(self, call: Call) -> Signature:
        return signature(call, [self.site], self.at, self.fitted)[self.site]

    def _passes(self) -> bool:
        before, alone = self._signature(self._old), self._signature(self.new)
        parts = ["value"] * (self.new.sites[self.site].kind == "observed") + ["density", "weight"]

        def agree(together: Signature, old: np.ndarray, new: np.ndarray, *, first: bool) -> bool:
            """Whether a batch begins with these rows, the old ones `first` or else the new."""
            for part in parts:
                rows = [before[part].take(old, self.axis), alone[part].take(new, self.axis)]
                expected = np.concatenate(rows if first else rows[::-1], self.axis)
                found = together[part].take(np.arange(len(old) + len(new)), self.axis)
                if not same(expected, found):
                    return False
            return True

        for size, call in self._unions():
            together = attempt(partial(self._signature, call))
            if together and together["value"].shape[self.axis :][:1] == (size,):
                return agree(together, np.arange(self.n), np.arange(self.m), first=False)

        # The model fixes the number of rows, so old rows take the places of new ones.
        if self.only_values:  # another signal on the same points, which keep their distributions
            parts = parts[:-2]
        spread = np.unique(np.linspace(0, self.n - 1, PLANTED_ROWS).astype(int))[::-1]
        choices = spread[:, None] if self.m == 1 else [spread[: (self.m + 1) // 2]]
        for planted in choices:
            own = np.arange(self.m - len(planted))
            swapped = {}
            for key, along in self.axes.items():
                old, new = (call.arguments[key].value for call in (self._old, self.new))
                swapped[key] = join(take(old, planted, along), take(new, own, along), along)
            if not agree(self._signature(self.new.with_values(swapped)), planted, own, first=True):
                return False
        return True

    def _unions(self) -> Iterator[tuple[int, Call]]:
        """Calls on the new rows and then the old ones, with their sizes, the most telling first.

        An argument that is the same in both calls may have the length of the rows by chance, and
        a model may refuse made-up values. So there are several to try.
        """
        old, new = self._old.arguments, self.new.arguments
        every = self._axes_of(new, (self.n, self.m)) | self.axes
        every |= {k: 0 for k in new if k in old and k not in every and self._is_spread(k)}

        def joined(axes: dict[Key, int]) -> dict[Key, Any]:
            return {key: join(new[key].value, old[key].value, axis) for key, axis in axes.items()}

        for axes in [every] if every == self.axes else [every, self.axes]:
            both = attempt(partial(joined, axes))
            if both is None:
                continue
            longer = {key: self._with_outliers(key, both[key], axes[key]) for key in both}
            kept = {k: a for k, a in new.items() if k in old or not is_coordinate(k)}
            call = replace(self.new, arguments=kept)
            for size, values in (self.n + self.m + 2, longer), (self.n + self.m, both):
                yield size, call.with_values(values)
                if self._sizes:
                    yield size, call.with_values(values | dict.fromkeys(self._sizes, size))

    def _is_spread(self, key: Key) -> bool:
        """Whether `_old` has given each old row the value of the first new one."""
        shapes = [call.arguments[key].shape[:1] for call in (self._old, self.new)]
        return shapes == [(self.n,), (self.m,)]

    def _with_outliers(self, key: Key, value: Any, axis: int) -> Any:
        """The rows and two more. Only floats are made up, since an integer may be a code."""
        if key in self.axes and _is_numeric(value) and value.dtype.kind == "f":
            low, high = _outliers(value, axis)
            return np.concatenate([value, low, high], axis)
        return join(value, take(value, np.zeros(2, int), axis), axis)

    def _left_behind(self) -> str | None:
        """Why the test failed, if it is because a frame lacks a column that the fit used."""
        for key in self.axes:
            old, new = (call.arguments[key] for call in (self._old, self.new))
            if isinstance(old.value, np.ndarray) or not old.columns or not new.columns:
                continue
            for column in [c for c in old.columns if c not in new.columns]:
                others = np.flatnonzero([c != column for c in old.columns])
                without = self._old.with_values({key: take(old.value, others, 1)})
                found = attempt(partial(self._signature, without))
                if found and not same(found["density"], self._signature(self._old)["density"]):
                    return (
                        f"{label(key)} lacks the column {column!r} that the fit used. Pass it for "
                        "the new rows too."
                    )
        return None


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "fib"


def _outliers(value: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """A row below all the rows and one above. What is positive, as a scale must be, stays so."""
    finite = np.where(np.isfinite(value), value, np.nan)
    low, high = (np.nan_to_num(f.reduce(finite, axis, keepdims=True)) for f in (np.fmin, np.fmax))
    return np.where(low < 0, 2 * low, low / 2), high + abs(high) / 2 + 1
