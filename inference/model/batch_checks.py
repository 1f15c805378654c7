"""Check that a new batch means for the latent sites what the rows of the fit did."""

from collections.abc import Iterator, Mapping
from typing import Any

from .arguments import equal
from .attempts import attempt
from .call import Call
from .containers import Key, is_coordinate, label
from .dimensions import axes_that_follow
from .independence import RowTest
from .indices import require_valid_indices
from .probes import (
    generic_values,
    on_few_rows,
    same,
    signature,
)
from .row_pattern import RowPattern, is_given, left_out_error

_BATCH_LATENT = (
    "the latent site {!r} {}, so it belongs to one batch. If it should be shared, give it a fixed "
    "size. Otherwise fit all the rows together, with NaN for the observations to be predicted."
)


def check(
    pattern: RowPattern, call: Call, *, predicting: bool, at: Mapping[str, Any] | None = None
) -> None:
    """Raise unless the latent sites of the fit mean the same for `call`.

    Args:
        at: values of the latent sites at which to compare rows. By default they are random.
    """
    if not predicting:
        absent = [k for k in (*pattern.targets, *pattern.needed) if not is_given(k, call.arguments)]
        if absent:
            raise left_out_error(absent)
    for key in pattern.hiding_rows:
        if (
            key in call.arguments
            and call.arguments[key].value is not pattern.first.arguments[key].value
        ):
            raise ValueError(
                f"{label(key)} holds rows inside a function or an object that cannot be taken "
                "apart, so new ones cannot be checked. Pass them as arrays, also in the fit."
            )
    require_same_sites(pattern, call, predicting=predicting)
    if pattern.several_sites and not predicting:
        _require_same_pseudo_observations(pattern, call)
    require_valid_indices(call, predicting=predicting, fitted=pattern.short, always=True)
    for test in _tests(pattern, call, predicting, at):
        test.require_independent(several_sites=pattern.several_sites)


def holds_for_other_rows(pattern: RowPattern, call: Call, *, predicting: bool) -> bool:
    """Whether the rows of any batch shaped like `call` are independent, whatever their values."""
    tests = _tests(pattern, call, predicting, None, any_values=True)
    return bool(attempt(lambda: all(test.holds_for_other_rows() for test in tests)))


def changed_prior(pattern: RowPattern, call: Call) -> str | None:
    """A latent site whose prior is another under `call`, if there is one."""
    latent, at = pattern.first.named("latent"), generic_values(pattern.first)
    before, after = (signature(c, latent, at) for c in (pattern.first, call))
    return next((name for name in latent if not same(before[name], after[name])), None)


def require_same_sites(pattern: RowPattern, call: Call, *, predicting: bool) -> None:
    """Raise unless `call` has the fit's latent and observed sites, and the same latent shapes."""
    first = pattern.first
    omitted = [
        label(key)
        for key in first.arguments
        if not is_coordinate(key) and key not in call.arguments
    ]
    hint = f" Pass {' and '.join(omitted)} for the new rows too." if omitted else ""
    for name in (*first.named("latent"), *first.named("observed"), *call.named("latent")):
        old, new = first.sites.get(name), call.sites.get(name)
        forecast = (
            old.kind == "observed" if old else set(omitted) <= set(map(label, pattern.targets))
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


def _require_same_pseudo_observations(pattern: RowPattern, call: Call) -> None:
    """Raise if `call` changes an observed site that no data reach, which counts as a prior."""
    fixed = [name for name in pattern.first.named("observed") if name in pattern.fixed_sites]
    at = generic_values(pattern.first)
    before, after = (signature(c, fixed, at) if fixed else {} for c in (pattern.short, call))
    for name in fixed:
        if not same(before[name], after[name]):
            raise ValueError(
                f"site {name!r} was counted with the prior, since no data reached it, and "
                "these arguments change it. Pass its data as arrays, from the first call on."
            )


def _tests(
    pattern: RowPattern,
    call: Call,
    predicting: bool,
    at: Mapping[str, Any] | None,
    any_values: bool = False,
) -> Iterator[RowTest]:
    """The independence test of each site. With `any_values`, each given row counts as new."""
    fitted = pattern.first.arguments
    given = {k: a for k, a in call.arguments.items() if a.shape and k in fitted}
    changed = [
        key
        for key, new in given.items()
        if not equal(new, fitted[key])
        or (any_values and key in pattern.row_keys and new.value is not fitted[key].value)
    ]
    only_values = set(changed) <= set(pattern.targets)
    if predicting and only_values and all(given[k].shape == fitted[k].shape for k in changed):
        return
    if not (changed := changed or [key for key in pattern.targets if key in given]):
        return
    if per_row := _sized_by_rows(
        pattern, [k for k in pattern.row_keys if k in given.keys() - changed]
    ):
        raise ValueError(_BATCH_LATENT.format(per_row[0], "is sized by the rows"))
    old, new = pattern.short, on_few_rows(call, pattern.row_keys)
    at = at or generic_values(old)
    for site in pattern.first.named("observed"):
        fixed = pattern.several_sites and site in pattern.fixed_sites
        if old.sites[site].shape and new.sites[site].shape and not fixed:
            yield RowTest(old, new, site, changed, only_values, at)


def _sized_by_rows(pattern: RowPattern, unchanged: list[Key]) -> list[str]:
    """The latent sites that grow with the rows, and not with a setting of the same length."""
    latent = set(pattern.first.named("latent"))
    found = latent.intersection(site for site, _ in pattern.grown_axes)
    if found and (staying := [key for key in unchanged if pattern.is_setting(key, unchanged)]):
        rows = {key: 0 for key in pattern.row_keys if key not in staying}
        if (grown := axes_that_follow(pattern.short, rows)) is not None:
            found &= {site for site, _ in grown}
    return sorted(found)
