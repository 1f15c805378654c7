"""Test that what a model says of a row does not depend on the batch that the row is in.

The affinity proof cannot see that `X - X.mean()` or `arange(len(y))` does. So the model is run on
the new rows, on rows of the fit, and on both together, where each row must keep the distribution
that it had. Two made-up rows, one above and one below all the others, join the last run, so that
the outcome does not hang on which rows happen to be the largest.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from .arguments import SEQUENCES, Argument, equal, join, take
from .attempts import attempt
from .call import Call
from .containers import Key, is_coordinate, label
from .probes import Signature, same, signature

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
        try:
            passes = self._passes()
        except AttributeError as error:
            raise ValueError(
                "the model fails on the fit's rows and the new ones together, as when a "
                "categorical column has other categories than in the fit. Give it the same ones."
            ) from error
        if not passes:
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
        # A gap shows a model that fills it in from the other rows. One row has no others.
        gappy = {key: x.copy() for key, x in beyond.items() if self.m > 1 and x.dtype.kind == "f"}
        for key, x in gappy.items():
            np.moveaxis(x, self.axes[key], 0)[0] = np.nan
        for values in [beyond | gappy, beyond] if gappy else [beyond]:
            new = self.new.with_values(values)
            other = RowTest(self.fitted, new, self.site, self.changed, self.only_values, self.at)
            if (passes := attempt(other._passes)) is not None:
                return passes
        return False

    @property
    def _coupled(self) -> bool:
        """Whether the site has no axis of independent rows that the changed arguments run along."""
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
        settings, spread = {}, {}
        for key, new in self.new.arguments.items():
            old = self.fitted.arguments.get(key, Argument(None))
            if key in self.fitted.arguments and new.within != old.within:
                settings[key] = replace(old, within=new.within)  # a pytree's static fields
            if key in self.axes or is_coordinate(key) or not self._is_changed_setting(key, old):
                continue
            settings[key] = new
            if new.shape[:1] == (self.m,) and not old.shape:
                # It may have a value for each row where the fit had one for all, or none.
                spread[key] = take(new.value, np.zeros(self.n, int))
        if not settings:
            return self.fitted
        call = replace(self.fitted, arguments={**self.fitted.arguments, **settings})
        by_row = call.with_values(spread)
        return call if not spread or attempt(lambda: by_row.sites) is None else by_row

    def _is_changed_setting(self, key: Key, old: Argument) -> bool:
        """Whether an argument has a new value and does not run over the rows of any site."""
        new = self.new.arguments[key]
        plain = isinstance(new.value, (float, int, str, np.number, np.ndarray, *SEQUENCES))
        if not plain or key in self._sizes or equal(old, new):
            return False
        if new.shape == old.shape or not new.shape or not old.shape:
            return True
        others = [
            self.fitted.sites[s].shape[:1] for s in self.fitted.named("observed") if s != self.site
        ]
        return self.m not in new.shape and old.shape[:1] not in others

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
        """Whether each row keeps its distribution when old and new rows share a batch."""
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

        def planting(axes: dict[Key, int], planted: np.ndarray) -> bool:
            own, swapped = np.arange(self.m - len(planted)), {}
            for key, along in axes.items():
                old, new = (call.arguments[key].value for call in (self._old, self.new))
                swapped[key] = join(take(old, planted, along), take(new, own, along), along)
            return agree(self._signature(self.new.with_values(swapped)), planted, own, first=True)

        return all(
            any(attempt(partial(planting, axes, planted)) for axes in self._row_axes[:-1])
            or planting(self.axes, planted)
            for planted in choices
        )

    @cached_property
    def _row_axes(self) -> list[dict[Key, int]]:
        """Guesses at which arguments run over the rows, each with its axis. The widest is first.

        The first guess has all that are as long as the rows, and the last only those that have
        changed, since a length may be equal by chance. An argument that was left out has no rows
        for the new call, unless only the observations are new.
        """
        old, new = self._old.arguments, self.new.arguments
        given = [k for k in new if k in old and (self.only_values or not self._is_inherited(k))]
        first_axes = [(old[key].shape[:1], new[key].shape[:1]) for key in given]
        every = {
            k: 0
            for k, both in zip(given, first_axes, strict=True)
            if both == ((self.n,), (self.m,))
        }
        every |= self._axes_of(given, (self.n, self.m)) | self.axes
        return [every] if every == self.axes else [every, self.axes]

    def _is_inherited(self, key: Key) -> bool:
        """Whether the new call took this argument over from the fit."""
        fitted = self.fitted.arguments
        return key in fitted and self.new.arguments[key].value is fitted[key].value

    def _unions(self) -> Iterator[tuple[int, Call]]:
        """Calls on the new rows and then the old ones, with their sizes, the most telling first.

        A model may refuse made-up values, so there are several to try.
        """
        old, new = self._old.arguments, self.new.arguments

        def joined(axes: dict[Key, int]) -> dict[Key, Any]:
            return {key: join(new[key].value, old[key].value, axis) for key, axis in axes.items()}

        for axes in self._row_axes:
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

    def _with_outliers(self, key: Key, value: Any, axis: int) -> Any:
        """The rows and two more. Only floats are made up, since an integer may be a code."""
        if key in self.axes and _is_numeric(value) and value.dtype.kind == "f":
            low, high = _outliers(value, axis)
            return np.concatenate([value, low, high], axis)
        return join(value, take(value, np.zeros(2, int), axis), axis)

    def _left_behind(self) -> str | None:
        """Why the test failed, if it is because an argument or a column has been left out."""
        for key, argument in self.new.arguments.items():
            if self._is_inherited(key) and self.n > 1 and self.n in argument.shape:
                return (
                    f"the rows of {self.site!r} do not match those of the fit. If {label(key)} "
                    "has an entry for each row, pass it for the new rows too. Otherwise a row "
                    "depends on the other rows, as with X - X.mean(): do that outside the model."
                )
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
