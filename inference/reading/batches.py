"""Give a fitted model new rows: match them to the first call, and check that this means something.

The affinity proof cannot see that `X - X.mean()` depends on the batch, or that a latent site
belongs to one batch. So rows of the fit are planted among the new ones, where the model must
give them the distribution that they had.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from ppl_models.frames import is_frame

from .arguments import Argument, Key, by_name, clean, join, label, require_aligned, take
from .call import Call, float64
from .labels import axes_that_follow
from .missing import unwrap
from .program import evaluate

KEPT_ROWS = 64


class Batches:
    """The rows of one call, as the pattern for later ones."""

    def __init__(self, first: Call, keys: tuple[Key, ...] | None = None) -> None:
        self.first = first
        self.row_keys = row_keys(first) if keys is None else keys
        self.plans: dict[Any, Any] = {}  # what `update` has learned of each kind of batch

    def __reduce__(self) -> tuple:
        return Batches, (self.first, self.row_keys)

    @cached_property
    def targets(self) -> tuple[Key, ...]:
        """The arguments that have the shape of an observed site and set its values."""
        call, found = self.short, []
        for key, argument in call.arguments.items():
            if isinstance(argument.value, np.ndarray | float | int):
                shape = np.shape(argument.value)
                sites = [name for name, seen in call.observed.items() if seen.shape == shape]
                if sites and self._sets(call, key, sites):
                    found.append(key)
        return tuple(found)

    @cached_property
    def short(self) -> Call:
        return shortened(self.first)

    @cached_property
    def reduced(self) -> Batches:
        """The same pattern, without most of the rows."""
        return self if self.short is self.first else Batches(self.short, self.row_keys)

    @cached_property
    def fixed_sites(self) -> frozenset[str]:
        """The observed and deterministic sites that owe nothing to the rows."""
        call = self.short
        keys = {*self.row_keys, *self.targets}
        other = call.with_values({key: _disturbed(call.arguments[key].value) for key in keys})
        sites = (*call.named("observed"), *call.named("deterministic"))
        try:
            before, after = (_signature(c, sites, generic_values(call)) for c in (call, other))
        except Exception:  # the model refuses other data, so nothing can be said to be fixed
            return frozenset()
        grown = axes_that_follow(call, dict.fromkeys(self.row_keys, 0)) or ()
        return frozenset(s for s in sites if _same(before[s], after[s])) - {s for s, _ in grown}

    @cached_property
    def _inherited(self) -> dict[Key, Argument]:
        """What a later call need not repeat: settings, and square matrices such as a graph."""
        return {
            key: a
            for key, a in self.first.arguments.items()
            if key not in self.targets
            and (key not in self.row_keys or (len(a.shape) == 2 and a.shape[0] == a.shape[1] > 1))
        }

    def bind(self, args: tuple, kwargs: Mapping[str, Any]) -> Call:
        """The model on new arguments. Columns go by name, and one row needs no extra axis."""
        first, given, rows = self.first, {}, None
        for key, value in by_name(first.names, args, kwargs, first.arguments).items():
            old = first.arguments.get(key)
            new = clean(key, value) if old is None else _like(key, value, old)
            if key in self.row_keys and isinstance(new.value, np.ndarray | float | int | np.number):
                array, shape = np.asarray(new.value), first.arguments[key].shape
                if array.ndim == len(shape) - 1 and (shape[1:] == (1,) or rows in (None, 1)):
                    new = Argument(
                        array[:, None] if shape[1:] == (1,) else array[None], in_jax=new.in_jax
                    )
            if rows is None and key in self.row_keys and new.shape:
                rows = new.shape[0]
            given[key] = new
        require_aligned(given)
        return self._call(self._inherited | given, len(args))

    def for_prediction(self, call: Call) -> Call:
        """A bound call, with NaN for observations that the model cannot do without."""
        absent = [
            k for k in self.targets if k not in call.arguments or call.arguments[k].value is None
        ]
        if absent:
            try:
                self._require_same_sites(call, predicting=True)
            except Exception:  # whatever the model raises without them
                given = [call.arguments[k].shape[:1] for k in self.row_keys if k in call.arguments]
                blanks = {}
                for key in absent:
                    shape = self.first.arguments[key].shape
                    rows = next(filter(None, given), shape[:1]) if shape else ()
                    blanks[key] = Argument(np.full(rows + shape[1:], np.nan))
                call = self._call({**call.arguments, **blanks}, call.positional)
        return call

    def is_empty(self, call: Call) -> bool:
        shapes = [call.arguments[key].shape for key in self.row_keys if key in call.arguments]
        return bool(shapes) and all(shape[:1] == (0,) for shape in shapes)

    def check(self, call: Call, *, predicting: bool, at: Mapping[str, Any] | None = None) -> None:
        """Raise unless the latent sites of the fit mean the same for `call`."""
        self._require_same_sites(call, predicting=predicting)
        if self._several and not predicting:
            self._require_same_pseudo_observations(call)
        changed = [
            key
            for key, new in call.arguments.items()
            if new.shape
            and key in self.first.arguments
            and not _equal(new, self.first.arguments[key])
        ]
        if not changed or (predicting and set(changed) <= set(self.targets)):
            return
        if self._per_row_sites:
            raise ValueError(_BATCH_LATENT.format(self._per_row_sites[0], "is sized by the rows"))
        old, new = self.short, shortened(call, self.row_keys)
        for site in self.first.named("observed"):
            if (
                old.sites[site].shape
                and new.sites[site].shape
                and not (self._several and site in self.fixed_sites)
            ):
                self._check_site(old, new, site, changed, at or generic_values(old))

    def changed_prior(self, call: Call) -> str | None:
        """A latent site whose prior is another under `call`, if there is one."""
        latent, at = self.first.named("latent"), generic_values(self.first)
        before, after = (_signature(c, latent, at) for c in (self.first, call))
        return next((name for name in latent if not _same(before[name], after[name])), None)

    @cached_property
    def _several(self) -> bool:
        return len(self.first.named("observed")) > 1

    @cached_property
    def _per_row_sites(self) -> list[str]:
        grown = axes_that_follow(self.short, dict.fromkeys(self.row_keys, 0)) or ()
        return sorted({site for site, _ in grown} & set(self.first.named("latent")))

    def _sets(self, call: Call, key: Key, sites: list[str]) -> bool:
        value = call.arguments[key].value
        codes = isinstance(value, np.ndarray) and value.dtype.kind != "f"
        equal = any(np.array_equal(call.observed[s], value, equal_nan=True) for s in sites)
        if codes or (equal and np.size(value) > 2):  # one number may be equal by chance
            return equal
        try:
            other = call.with_values({key: _disturbed(value)}).observed
        except Exception:  # a parameter with a range of its own
            return False
        return not all(np.array_equal(other[s], call.observed[s], equal_nan=True) for s in sites)

    def _call(self, arguments: dict[Key, Argument], given: int) -> Call:
        first, names = self.first, {k if isinstance(k, str) else k[0] for k in arguments}
        while given < min(first.positional, len(first.names)) and first.names[given] in names:
            given += 1
        return replace(first, positional=given, arguments=arguments)

    def _require_same_pseudo_observations(self, call: Call) -> None:
        fixed = [name for name in self.first.named("observed") if name in self.fixed_sites]
        at = generic_values(self.first)
        before, after = (_signature(c, fixed, at) if fixed else {} for c in (self.short, call))
        for name in fixed:
            if not _same(before[name], after[name]):
                raise ValueError(
                    f"site {name!r} was counted with the prior, since no data reached it, and "
                    "these arguments change it. Pass its data as arrays, from the first call on."
                )

    def _require_same_sites(self, call: Call, *, predicting: bool) -> None:
        first = self.first
        omitted = [label(key) for key in first.arguments if key not in call.arguments]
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

    def _check_site(self, old: Call, new: Call, site: str, changed: list[Key], at: Any) -> None:
        only_values = set(changed) <= set(self.targets)
        axis, axes = _row_axes(old, new, site, changed)
        n, m = old.sites[site].shape[axis], new.sites[site].shape[axis]
        if axes and (n == 0 or m == 0):
            return
        coupled = not axes or axis >= len(old.sites[site].shape) - old.sites[site].event_dim
        if coupled and (only_values or (not axes and self._several)):
            return
        if coupled:
            raise ValueError(
                f"the entries of site {site!r} are not independent rows of "
                f"{' and '.join(map(label, changed))}, so new ones cannot be added to the fit. "
                "Fit all the rows together, with NaN for the observations that are to be predicted."
            )
        # A setting that the caller has changed, such as the noise, holds for the old rows too.
        settings = {
            key: a
            for key, a in new.arguments.items()
            if isinstance(a.value, float | str | bool | np.ndarray)
            and key not in axes
            and m not in a.shape
        }
        old = replace(old, arguments={**old.arguments, **settings})
        planted = np.arange(n - 1, -1, -1)[: min(8, (m + 1) // 2)]
        own = np.arange(m - len(planted))
        swapped = {}
        for key, along in axes.items():
            first, second = old.arguments[key].value, new.arguments[key].value
            swapped[key] = join(take(first, planted, along), take(second, own, along), along)
        mixed = new.with_values(swapped)
        before, alone, together = (_signature(c, [site], at)[site] for c in (old, new, mixed))
        parts = ["value"] * (new.sites[site].kind == "observed") + ["density", "weight"] * (
            not only_values
        )
        for part in parts:
            expected = np.concatenate(
                [before[part].take(planted, axis), alone[part].take(own, axis)], axis
            )
            if not _same(expected, together[part]):
                raise ValueError(
                    f"what the model says of one row of {site!r} depends on the other rows or on "
                    "its position, as with X - X.mean() or arange(len(y)), so new rows would not "
                    "match the fit. Do that step outside the model, and pass in its result."
                )


_BATCH_LATENT = (
    "the latent site {!r} {}, so it belongs to one batch. If it should be shared, give it a fixed "
    "size. Otherwise fit all the rows together, with NaN for the observations to be predicted."
)


def row_keys(call: Call) -> tuple[Key, ...]:
    """The arguments whose first axis has the length of an observed site's."""
    lengths = {call.sites[name].shape[:1] for name in call.named("observed")} - {()}
    return tuple(key for key, a in call.arguments.items() if a.shape[:1] in lengths)


def shortened(call: Call, keys: tuple[Key, ...] | None = None) -> Call:
    """The call on a few of its rows, among them every group, if the model can run on those."""
    rows = {k: call.arguments[k] for k in keys or row_keys(call) if k in call.arguments}
    values: dict[Key, Any] = {}
    for length in {a.shape[0] for a in rows.values() if a.shape and a.shape[0] > 2 * KEPT_ROWS}:
        same = {key: a.value for key, a in rows.items() if a.shape[:1] == (length,)}
        kept = [np.linspace(0, length - 1, KEPT_ROWS).astype(int)]
        for value in same.values():
            if isinstance(value, np.ndarray) and value.dtype.kind == "i" and value.ndim == 1:
                firsts = np.unique(value, return_index=True)[1]
                kept.append(firsts if len(firsts) < length / 2 else firsts[[0, -1]])
        values |= {key: take(value, np.unique(np.concatenate(kept))) for key, value in same.items()}
    if not values:
        return call
    short = call.with_values(values)
    try:
        same_latents = all(
            short.sites[n].shape == call.sites[n].shape for n in call.named("latent")
        )
    except Exception:  # the model fixes the number of rows itself
        return call
    return short if keys or same_latents else call


def _row_axes(old: Call, new: Call, site: str, keys: list[Key]) -> tuple[int, dict[Key, int]]:
    """The first axis of a site that some arguments share in both calls, and their own axes."""
    for axis, lengths in enumerate(zip(old.sites[site].shape, new.sites[site].shape, strict=False)):
        pairs = {
            k: list(zip(old.arguments[k].shape, new.arguments[k].shape, strict=False)) for k in keys
        }
        if axes := {key: own.index(lengths) for key, own in pairs.items() if lengths in own}:
            return axis, axes
    return 0, {}


def _like(key: Key, value: Any, old: Argument) -> Argument:
    """A new argument in the form and column order of the old one."""
    if type(value) is np.ndarray or type(value) is np.float64:
        return clean(key, value, guard=False)
    if old.columns is not None and not is_frame(old.value):
        value = _in_column_order(key, value, old.columns)
    return clean(key, value, keep_frames=is_frame(old.value), guard=False)


def _in_column_order(key: Key, value: Any, columns: list[Any]) -> Any:
    if is_frame(value) and len(value.shape) == 1:
        if len(columns) == 1 or not hasattr(value, "to_dict"):
            return value
        value = value.to_dict()  # one row of a pandas frame
    if not (is_frame(value) or isinstance(value, Mapping)):
        return value
    present = list(value.columns if is_frame(value) else value)
    if missing := [column for column in columns if column not in set(present)]:
        raise ValueError(
            f"{label(key)} lacks the column {missing[0]!r} that the fit used. It has "
            f"{present[:12]}."
        )
    if isinstance(value, Mapping):
        return np.array([value[column] for column in columns], dtype=np.float64).T
    place = {column: i for i, column in enumerate(present)}
    return take(value, np.array([place[column] for column in columns]), 1)


def generic_values(call: Call) -> dict[str, np.ndarray]:
    """Values for the latent sites at which nothing cancels by chance."""
    rng = np.random.default_rng(0)
    return {name: rng.uniform(0.2, 0.8, call.sites[name].shape) for name in call.named("latent")}


def _signature(call: Call, sites: Any, at: Mapping[str, Any]) -> dict[str, dict[str, np.ndarray]]:
    """For each site its values, and what its distribution is like, entry by entry."""

    def describe(values: dict[str, Any]) -> dict[str, dict[str, Any]]:
        trace, found = call.trace(values), {}
        for name in sites:
            site = trace[name]
            found[name] = {"value": site["value"]}
            if site["type"] == "sample":
                base = unwrap(site["fn"])[0]
                shape = np.broadcast_shapes(jnp.shape(site["value"]), site["fn"].shape())
                density = base.log_prob(base.support.feasible_like(jnp.zeros(shape)))
                weight = 1.0 if site["scale"] is None else site["scale"]
                found[name] = {
                    "value": jnp.broadcast_to(site["value"], shape),
                    "density": jnp.broadcast_to(density, shape[: len(shape) - base.event_dim]),
                    "weight": jnp.broadcast_to(
                        weight,
                        shape[: len(shape) - site["fn"].event_dim]
                        or shape[: len(shape) - base.event_dim],
                    ),
                }
        return found

    with float64(call):
        return evaluate(describe, dict(at), strict=True)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(_same(first[part], second[part]) for part in first)
    return first.shape == second.shape and np.allclose(first, second, 1e-9, 0, equal_nan=True)


def _equal(first: Argument, second: Argument) -> bool:
    if first is second or first.shape != second.shape:
        return first is second
    if isinstance(first.value, np.ndarray) and isinstance(second.value, np.ndarray):
        return np.array_equal(first.value, second.value, equal_nan=True)
    return (
        first.value.equals(second.value)
        if is_frame(first.value)
        else not (first.value != second.value).sum()
    )


def _disturbed(value: Any) -> Any:
    """Other data of the same shape."""
    if isinstance(value, np.ndarray | float) and np.result_type(value).kind == "f":
        return np.nan_to_num(value) * 1.25 + 0.125
    if isinstance(value, int):
        return value + 1
    return take(value, np.roll(np.arange(value.shape[0]), 1))
