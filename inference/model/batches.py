"""Give a fitted model new rows: match them to the first call, and check that they fit it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from .alignment import like_the_fit, require_aligned
from .arguments import Argument, by_name, equal, in_order
from .attempts import MODEL_ERRORS, attempt
from .call import Call
from .containers import Key, Within, is_coordinate, label, parents, path
from .dimensions import axes_that_follow
from .independence import RowTest
from .indices import require_valid_indices
from .probes import (
    disturbed,
    generic_values,
    hiding_rows,
    on_few_rows,
    rolled,
    row_keys,
    same,
    signature,
)

_NUMBERS = (np.ndarray, float, int, np.number)
_BATCH_LATENT = (
    "the latent site {!r} {}, so it belongs to one batch. If it should be shared, give it a fixed "
    "size. Otherwise fit all the rows together, with NaN for the observations to be predicted."
)


class Batches:
    """The rows of one call, as the pattern for later ones."""

    def __init__(self, first: Call, keys: tuple[Key, ...] | None = None) -> None:
        self.first = first
        self.row_keys = row_keys(first) if keys is None else keys
        self.plans: dict[Any, Any] = {}  # what `update` has learned of each kind of batch
        self._by_chance: dict[frozenset[Key], list[Key]] = {}  # by what a call has left out

    def __reduce__(self) -> tuple:
        return Batches, (self.first, self.row_keys)

    @cached_property
    def targets(self) -> tuple[Key, ...]:
        """The arguments that have the shape of an observed site and set its values."""
        call, found = self.short, []
        for key, argument in call.arguments.items():
            if isinstance(argument.value, np.ndarray | float | int) and not is_coordinate(key):
                array = np.asarray(argument.value)
                sites = [name for name, seen in call.observed.items() if seen.shape == array.shape]
                if sites and array.dtype.kind in "fib" and self._sets(call, key, sites):
                    found.append(key)
        return tuple(found)

    @cached_property
    def short(self) -> Call:
        return on_few_rows(self.first)

    @cached_property
    def reduced(self) -> Batches:
        """The same pattern, without most of the rows."""
        return self if self.short is self.first else Batches(self.short, self.row_keys)

    @cached_property
    def fixed_sites(self) -> frozenset[str]:
        """The observed and deterministic sites that owe nothing to the rows."""
        call, keys = self.short, list(dict.fromkeys((*self.row_keys, *self.targets)))
        sites, at = (*call.named("observed"), *call.named("deterministic")), generic_values(call)
        before = signature(call, sites, at)

        def moved(keys: list[Key], change: Any) -> set[str] | None:
            other = call.with_values({key: change(call.arguments[key].value) for key in keys})
            after = attempt(lambda: signature(other, sites, at, call))
            return None if after is None else {s for s in sites if not same(before[s], after[s])}

        found = moved(keys, disturbed)
        if found is None:  # some argument has a range of its own, so they take turns
            found = set()
            for key in keys:
                tried = (moved([key], change) for change in (disturbed, rolled))
                as_long = {s for s in sites if self._has_rows_of(s, key)}
                found |= next((result for result in tried if result is not None), as_long)
        return frozenset(sites) - found - {site for site, _ in self._grown}

    def bind(self, args: tuple, kwargs: Mapping[str, Any]) -> Call:
        """The model on new arguments. Columns go by name, and one row needs no extra axis."""
        fitted, rows, labelled = self.first.arguments, None, False
        given: dict[Key, Argument] = {}
        defaults = set()
        for key, (value, within) in by_name(self.first.names, args, kwargs, self._opens).items():
            given |= like_the_fit(key, value, within, fitted, self._lengths)
            if within and within[-1].has_default(key[-1], value):
                defaults.add(key)
        for key, new in given.items():
            labelled = labelled or new.index is not None or new.axes is not None
            if key not in self.row_keys:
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
            squares = {key: fitted[key] for key in self.settings if key in self.row_keys}
            require_aligned(squares | given, self.row_keys)
        inherited = self.settings
        if defaults or not self._needed <= given.keys():
            settings = self._settings_among(self._needed - (given.keys() - defaults), given)
            inherited = inherited | {key: fitted[key] for key in settings}
        arguments = self._merged(inherited, given) if self._nested else inherited | given
        return self._call(arguments, len(args))

    def for_prediction(self, call: Call) -> Call:
        """A bound call, with NaN for observations that the model cannot do without."""
        absent = [
            k for k in self.targets if k not in call.arguments or call.arguments[k].value is None
        ]
        if not absent:
            return call
        with suppress(*MODEL_ERRORS):
            self._require_same_sites(call, predicting=True)
            return call
        given = [call.arguments[k].shape[:1] for k in self.row_keys if k in call.arguments]
        around = {parent for key in absent for parent in parents(key)}
        arguments, blanks = {k: a for k, a in call.arguments.items() if k not in around}, {}
        for key in absent:
            old = self.first.arguments[key]
            rows = next(filter(None, given), old.shape[:1]) if old.shape else ()
            blank = np.full(rows + old.shape[1:], np.nan)
            blanks[key] = Argument(blank, within=old.within, axes=old.axes)
        kept = {key: a for key, a in arguments.items() if key not in blanks}
        return self._call(self._merged(blanks, kept), call.positional)

    def is_empty(self, call: Call) -> bool:
        shapes = [call.arguments[key].shape for key in self.row_keys if key in call.arguments]
        return bool(shapes) and all(shape[:1] == (0,) for shape in shapes)

    def check(self, call: Call, *, predicting: bool, at: Mapping[str, Any] | None = None) -> None:
        """Raise unless the latent sites of the fit mean the same for `call`."""
        if not predicting:
            absent = [k for k in (*self.targets, *self._needed) if not _is_given(k, call.arguments)]
            if absent:
                raise _left_out(absent)
        for key in self._hiding_rows:
            if (
                key in call.arguments
                and call.arguments[key].value is not self.first.arguments[key].value
            ):
                raise ValueError(
                    f"{label(key)} holds rows inside a function or an object that cannot be taken "
                    "apart, so new ones cannot be checked. Pass them as arrays, also in the fit."
                )
        self._require_same_sites(call, predicting=predicting)
        if self._several and not predicting:
            self._require_same_pseudo_observations(call)
        require_valid_indices(call, predicting=predicting, fitted=self.short, always=True)
        for test in self._tests(call, predicting, at):
            test.require_independent(several_sites=self._several)

    def holds_for_other_rows(self, call: Call, *, predicting: bool) -> bool:
        """Whether the rows of any batch like `call` stand apart, so that none needs testing."""
        tests = self._tests(call, predicting, None, any_values=True)
        return bool(attempt(lambda: all(test.holds_for_other_rows() for test in tests)))

    def changed_prior(self, call: Call) -> str | None:
        """A latent site whose prior is another under `call`, if there is one."""
        latent, at = self.first.named("latent"), generic_values(self.first)
        before, after = (signature(c, latent, at) for c in (self.first, call))
        return next((name for name in latent if not same(before[name], after[name])), None)

    def _tests(
        self, call: Call, predicting: bool, at: Mapping[str, Any] | None, any_values: bool = False
    ) -> Iterator[RowTest]:
        """The batch test of each site. With `any_values`, every row that is given counts as new."""
        fitted = self.first.arguments
        given = {k: a for k, a in call.arguments.items() if a.shape and k in fitted}
        changed = [
            key
            for key, new in given.items()
            if not equal(new, fitted[key])
            or (any_values and key in self.row_keys and new.value is not fitted[key].value)
        ]
        only_values = set(changed) <= set(self.targets)
        if predicting and only_values and all(given[k].shape == fitted[k].shape for k in changed):
            return
        if not (changed := changed or [key for key in self.targets if key in given]):
            return
        if per_row := self._sized_by_rows(
            [k for k in self.row_keys if k in given.keys() - changed]
        ):
            raise ValueError(_BATCH_LATENT.format(per_row[0], "is sized by the rows"))
        old, new = self.short, on_few_rows(call, self.row_keys)
        at = at or generic_values(old)
        for site in self.first.named("observed"):
            fixed = self._several and site in self.fixed_sites
            if old.sites[site].shape and new.sites[site].shape and not fixed:
                yield RowTest(old, new, site, changed, only_values, at)

    def _sized_by_rows(self, unchanged: list[Key]) -> list[str]:
        """The latent sites that grow with the rows, and not with a setting of the same length."""
        latent = set(self.first.named("latent"))
        found = latent.intersection(site for site, _ in self._grown)
        if found and (staying := [key for key in unchanged if self._is_setting(key, unchanged)]):
            rows = {key: 0 for key in self.row_keys if key not in staying}
            if (grown := axes_that_follow(self.short, rows)) is not None:
                found &= {site for site, _ in grown}
        return sorted(found)

    @cached_property
    def _several(self) -> bool:
        return len(self.first.named("observed")) > 1

    @cached_property
    def _grown(self) -> set[tuple[str, int]]:
        """The axes of sites that grow with the rows."""
        return axes_that_follow(self.short, dict.fromkeys(self.row_keys, 0)) or set()

    @cached_property
    def _lengths(self) -> set[int]:
        return {
            n for name in self.first.named("observed") for n in self.first.sites[name].shape[:1]
        }

    @cached_property
    def _hiding_rows(self) -> list[Key]:
        return hiding_rows(self.first, self._lengths)

    @cached_property
    def _opens(self) -> dict[Key, bool]:
        """Which arguments the fit took apart, and which it took whole."""
        keys = self.first.arguments
        return {p: True for key in keys for p in parents(key)} | dict.fromkeys(keys, False)

    @cached_property
    def _nested(self) -> bool:
        return not all(isinstance(key, str) for key in self.first.arguments)

    @cached_property
    def settings(self) -> dict[Key, Argument]:
        """What a later call need not repeat: settings, and square matrices such as a graph."""
        fitted = self.first.arguments
        found = {
            key: a
            for key, a in fitted.items()
            if key not in self.targets
            and (key not in self.row_keys or (len(a.shape) == 2 and a.shape[0] == a.shape[1] > 1))
        }
        # The coordinates of a DataArray go where it goes.
        owners = {key: parents(key)[-1] for key in fitted if is_coordinate(key)}
        with_owner = {key: fitted[key] for key, owner in owners.items() if owner in found}
        return {k: a for k, a in found.items() if owners.get(k) not in fitted} | with_owner

    @cached_property
    def _needed(self) -> set[Key]:
        """The arguments with one entry a row that are not known to be observations."""
        keys = {key for key in self.row_keys if not is_coordinate(key)}
        return keys - {*self.targets, *self.settings}

    def _settings_among(self, left_out: set[Key], given: Mapping[Key, Argument]) -> list[Key]:
        """Those that have the rows' length by chance. Raises if others are not observations."""
        keys = frozenset(k for k in left_out if not any(p in given for p in parents(k)))
        doubtful = [key for key in self.row_keys if key in keys]
        keys |= self.settings.keys() - given.keys()
        if keys not in self._by_chance:
            others = [key for key in doubtful if not self._observes(key)]
            staying = [*others, *(keys - left_out)]
            if per_row := [key for key in others if not self._is_setting(key, staying)]:
                raise _left_out(per_row)
            self._by_chance[keys] = others
        return self._by_chance[keys]

    def _observes(self, key: Key) -> bool:
        """Whether a site is no longer observed without this argument."""
        kept = {k: a for k, a in self.short.arguments.items() if key not in (k, *parents(k))}
        without = self._call(kept, 0)
        observed = attempt(lambda: without.named("observed"))
        return observed is not None and not set(self.short.named("observed")) <= set(observed)

    def _is_setting(self, key: Key, staying: list[Key]) -> bool:
        """Whether the model takes more rows while this argument, among others, stays as it is."""
        call, length = self.short, self.short.arguments[key].shape[0]
        rows = {k: 0 for k in self.row_keys if {k, *parents(k)}.isdisjoint(staying)}
        sites = {s for s in call.named("observed") if self._has_rows_of(s, key)}
        if not sites or not sites <= {site for site, _ in axes_that_follow(call, rows) or ()}:
            return False
        if length > 1:
            return True
        # One entry would be broadcast over any rows, so it is a setting only if it cannot grow.
        grown = axes_that_follow(call, rows | {key: 0})
        return grown is None or any(call.sites[site].kind == "latent" for site, _ in grown)

    def _has_rows_of(self, site: str, key: Key) -> bool:
        return self.short.sites[site].shape[:1] == self.short.arguments[key].shape[:1]

    def _merged(
        self, inherited: Mapping[Key, Argument], given: Mapping[Key, Argument]
    ) -> dict[Key, Argument]:
        """Both in the fit's order. Of the containers that are given, only mappings inherit."""
        containers: dict[Key, Within] = {}
        for key, new in given.items():
            containers |= {p: new.within[: i + 1] for i, p in enumerate(parents(key))}
        found = dict(given)
        for key, old in inherited.items():
            outer = [containers[p] for p in parents(key) if p in containers][-1:]
            if _is_given(key, given) or key in containers:
                continue
            if outer and outer[0][-1].steps is not None and key not in self.targets:
                continue
            found[key] = (
                replace(old, within=outer[0] + old.within[len(outer[0]) :]) if outer else old
            )
        return {key: found[key] for key in self.first.arguments if key in found} | found

    def _sets(self, call: Call, key: Key, sites: list[str]) -> bool:
        value = call.arguments[key].value
        codes = isinstance(value, np.ndarray) and value.dtype.kind != "f"
        equal = any(np.array_equal(call.observed[s], value, equal_nan=True) for s in sites)
        if codes or (equal and np.size(value) > 2):  # one number may be equal by chance
            return equal
        other = attempt(lambda: call.with_values({key: disturbed(value)}).observed)
        if other is None:  # a parameter with a range of its own
            return False
        return not all(np.array_equal(other[s], call.observed[s], equal_nan=True) for s in sites)

    def _call(self, arguments: dict[Key, Argument], given: int) -> Call:
        first = self.first
        if given < first.positional:
            names = {path(key)[0] for key in arguments}
            order = in_order(first.names, first.positional)
            while given < len(order) and order[given] in names:
                given += 1
        return replace(first, positional=given, arguments=arguments)

    def _require_same_pseudo_observations(self, call: Call) -> None:
        fixed = [name for name in self.first.named("observed") if name in self.fixed_sites]
        at = generic_values(self.first)
        before, after = (signature(c, fixed, at) if fixed else {} for c in (self.short, call))
        for name in fixed:
            if not same(before[name], after[name]):
                raise ValueError(
                    f"site {name!r} was counted with the prior, since no data reached it, and "
                    "these arguments change it. Pass its data as arrays, from the first call on."
                )

    def _require_same_sites(self, call: Call, *, predicting: bool) -> None:
        first = self.first
        omitted = [
            label(key)
            for key in first.arguments
            if not is_coordinate(key) and key not in call.arguments
        ]
        hint = f" Pass {' and '.join(omitted)} for the new rows too." if omitted else ""
        for name in (*first.named("latent"), *first.named("observed"), *call.named("latent")):
            old, new = first.sites.get(name), call.sites.get(name)
            forecast = (
                old.kind == "observed" if old else set(omitted) <= set(map(label, self.targets))
            )
            if predicting and new is not None and forecast:
                continue
            if old is None or new is None or old.kind != new.kind:
                then, now = (site.kind if site else "absent" for site in (old, new))
                raise ValueError(f"site {name!r} was {then} in the fit and is {now} now.{hint}")
            if old.kind == "latent" and old.shape != new.shape:
                how = f"has shape {new.shape} for these arguments and had {old.shape} in the fit"
                for key, a in call.arguments.items():
                    was = first.arguments.get(key, a).shape
                    if len(a.shape) == len(was) == 2 and a.shape[1] != was[1]:
                        raise ValueError(
                            f"{label(key)} has {a.shape[1]} columns and had {was[1]} in the fit, "
                            f"so site {name!r} {how}. Pass the same columns."
                        )
                raise ValueError(_BATCH_LATENT.format(name, how))


def _is_given(key: Key, arguments: Mapping[Key, Argument]) -> bool:
    """Whether the call has this argument, or something else in place of a container around it."""
    return key in arguments or any(parent in arguments for parent in parents(key))


def _left_out(keys: list[Key]) -> ValueError:
    names = " and ".join(map(label, keys))
    return ValueError(
        f"the fit was given {names} with its rows, and that does not carry over. Pass {names} for "
        "the new rows too, even where the model's default is what you want."
    )
