"""What the first call of a model shows about its rows: which arguments and sites follow them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from .arguments import Argument, in_order
from .attempts import attempt
from .call import Call
from .containers import Key, is_coordinate, label, parents, path
from .dimensions import axes_that_follow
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


class RowPattern:
    """The rows of one call, as the pattern for later ones.

    Most of it is found by running the model on other data, and only when it is first asked for.

    Args:
        keys: the arguments that have one entry a row. By default they are told by their length.
    """

    def __init__(self, first: Call, keys: tuple[Key, ...] | None = None) -> None:
        self.first = first
        self.row_keys = row_keys(first) if keys is None else keys
        # For the arguments that a call has left out, those that proved to be settings after all.
        self.settings_by_chance: dict[frozenset[Key], list[Key]] = {}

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
        """The first call on a few of its rows, which is quick to run again."""
        return on_few_rows(self.first)

    @cached_property
    def fixed_sites(self) -> frozenset[str]:
        """The observed and deterministic sites that no row of data bears on."""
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
        return frozenset(sites) - found - {site for site, _ in self.grown_axes}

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
    def needed(self) -> set[Key]:
        """The arguments with one entry a row that are not known to be observations."""
        keys = {key for key in self.row_keys if not is_coordinate(key)}
        return keys - {*self.targets, *self.settings}

    @cached_property
    def several_sites(self) -> bool:
        """Whether the model has more than one observed site."""
        return len(self.first.named("observed")) > 1

    @cached_property
    def grown_axes(self) -> set[tuple[str, int]]:
        """The axes of sites that grow with the rows."""
        return axes_that_follow(self.short, dict.fromkeys(self.row_keys, 0)) or set()

    @cached_property
    def row_counts(self) -> set[int]:
        """The numbers of rows of the observed sites."""
        return {
            n for name in self.first.named("observed") for n in self.first.sites[name].shape[:1]
        }

    @cached_property
    def hiding_rows(self) -> list[Key]:
        """The arguments that hold rows where they cannot be reached, as in a closure."""
        return hiding_rows(self.first, self.row_counts)

    @cached_property
    def opened(self) -> dict[Key, bool]:
        """For each argument, whether the fit took it apart into its entries."""
        keys = self.first.arguments
        return {p: True for key in keys for p in parents(key)} | dict.fromkeys(keys, False)

    @cached_property
    def nested(self) -> bool:
        """Whether some argument was taken apart."""
        return not all(isinstance(key, str) for key in self.first.arguments)

    def is_setting(self, key: Key, staying: list[Key]) -> bool:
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

    def observes(self, key: Key) -> bool:
        """Whether a site is no longer observed without this argument."""
        kept = {k: a for k, a in self.short.arguments.items() if key not in (k, *parents(k))}
        without = self.call_with(kept, 0)
        observed = attempt(lambda: without.named("observed"))
        return observed is not None and not set(self.short.named("observed")) <= set(observed)

    def call_with(self, arguments: dict[Key, Argument], given: int) -> Call:
        """The model on these arguments, of which at least `given` go by position."""
        first = self.first
        if given < first.positional:
            names = {path(key)[0] for key in arguments}
            order = in_order(first.names, first.positional)
            while given < len(order) and order[given] in names:
                given += 1
        return replace(first, positional=given, arguments=arguments)

    def _has_rows_of(self, site: str, key: Key) -> bool:
        return self.short.sites[site].shape[:1] == self.short.arguments[key].shape[:1]

    def _sets(self, call: Call, key: Key, sites: list[str]) -> bool:
        """Whether an argument gives the observed values of one of these sites."""
        value = call.arguments[key].value
        codes = isinstance(value, np.ndarray) and value.dtype.kind != "f"
        equal = any(np.array_equal(call.observed[s], value, equal_nan=True) for s in sites)
        if codes or (equal and np.size(value) > 2):  # one number may be equal by chance
            return equal
        other = attempt(lambda: call.with_values({key: disturbed(value)}).observed)
        if other is None:  # a parameter with a range of its own
            return False
        return not all(np.array_equal(other[s], call.observed[s], equal_nan=True) for s in sites)


def is_given(key: Key, arguments: Mapping[Key, Argument]) -> bool:
    """Whether the call has this argument, or something else in place of a container around it."""
    return key in arguments or any(parent in arguments for parent in parents(key))


def left_out_error(keys: list[Key]) -> ValueError:
    """The error for arguments with one entry a row that a new batch lacks."""
    names = " and ".join(map(label, keys))
    return ValueError(
        f"the fit was given {names} with its rows, and that does not carry over. Pass {names} for "
        "the new rows too, even where the model's default is what you want."
    )
