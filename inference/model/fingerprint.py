"""What a model computed at one point when it was fitted, by which a change in it is seen."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ppl_models.declarations import is_self_contained

from ..errors import ModelChangedError
from .call import Call
from .density import Density, Point
from .named_values import WRITTEN, named_values
from .watch import Watch

_ROUNDING = 1e-9  # of a site's size: what another machine or release of JAX may change
_SETTING_ROUNDING = 1e-13  # likewise, for an array that is computed anew
_REMEDY = (
    "Its code, or something that it reads such as a global variable or an array, is no longer "
    "what it was. Put that back, or fit again. To vary a value, pass it as an argument."
)


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """What a model computed at one point, and the settings that its code names.

    It holds numbers and not code, so it stays valid in another process and under other releases.
    """

    call: Call  # with a watch of its own, which is never started
    point: Point
    priors: Mapping[str, Any] | None
    digests: Mapping[str, np.ndarray]  # of each site at the point
    settings: Mapping[str, Any]  # the values that the code names, with digests for the arrays

    def stored(self) -> dict[str, Any]:
        """Plain arrays, for `reopen`."""
        return {name: value for name, value in vars(self).items() if name != "call"}

    def at(self, points: Iterable[Point], model: Callable[..., Any]) -> list[Fingerprint]:
        """The fingerprints of the fitted model at other points."""
        density = Density(replace(self.call, model=model), self.point, self.priors)
        return [replace(self, point=point, digests=_digests(density(point))) for point in points]

    def require_match(self, model: Callable[..., Any]) -> None:
        """Raise unless the model has the fitted density and the fitted settings."""
        before = _settings(model)
        self.require_same_density(model)
        now = _settings(model)
        # What the model itself changes as it runs, such as a counter, is no setting.
        changed = [
            name
            for name, value in now.items()
            if name != WRITTEN
            and not _alike(value, self.settings.get(name, value))
            and _alike(value, before.get(name))
        ]
        changed += [*_lost(self.settings, now), *_written_only_in(now, self.settings)]
        if changed:
            raise ModelChangedError(
                f"the model has changed since the fit: see {changed[0]}. {_REMEDY}"
            )

    def require_same_density(self, model: Callable[..., Any]) -> None:
        """Raise unless each site has the fitted value or density at the point."""
        call = replace(self.call, model=model)
        try:
            if self._plainly_the_same(call):
                return
            call.sites  # noqa: B018  # this cures arrays that JAX has since cached in float32
            site = self._changed_site(Density(call, self.point, self.priors), nudge=True)
        except Exception as error:
            raise ModelChangedError(
                f"the model has changed since the fit, and now fails on the fitted data. {_REMEDY}"
            ) from error
        if site is not None:
            raise ModelChangedError(
                f"the model has changed since the fit, at site {site!r}. {_REMEDY}"
            )

    def _plainly_the_same(self, call: Call) -> bool:
        """The quick comparison, which allows for no rounding but that of another machine."""
        try:
            density = Density(call, self.point, self.priors)
        except TypeError:  # perhaps from such arrays; if not, it is raised again
            return False
        narrow = (v.aval.dtype == np.float32 for op in density.program.ops for v in op.eqn.invars)
        return not any(narrow) and self._changed_site(density, nudge=False) is None

    def _changed_site(self, density: Density, *, nudge: bool) -> str | None:
        """A site that differs. With `nudge`, the model's own rounding error is allowed for."""
        now = _digests(density(self.point))
        nudged = _digests(density.nudged(self.point, 0)) if nudge else now
        if odd := now.keys() ^ self.digests.keys():
            return min(odd)
        for name, then in self.digests.items():
            allowed = _ROUNDING * then[0] + np.abs(nudged[name] - now[name]).max()
            if not (np.abs(now[name] - then) <= allowed).all():
                return name
        return None


def watch(
    call: Call, point: Point, density: Density | None = None, found: Mapping | None = None
) -> None:
    """Take the fingerprint of a call's model, and refuse any later change to the model.

    Args:
        found: `density(point)`, if it is already known.
    """
    if is_self_contained(call.model):
        return  # it reads nothing but its arguments
    density = density or Density(call, point)
    digests = _digests(density(point) if found is None else found)
    fingerprint = Fingerprint(
        replace(call, watch=Watch()), point, density.priors, digests, _settings(call.model)
    )
    call.watch.start(fingerprint, call.model)


def watched_alone(call: Call) -> Call:
    """A call on a few of the fitted rows, with a watch that does not hold on to the others."""
    call.watch.verify(call.model)
    old, alone = call.watch.fingerprint, replace(call, watch=Watch())
    if old is not None:
        fitted = replace(alone, model=call.watch.as_fitted(call.model), watch=Watch())
        watch(fitted, old.point, Density(fitted, old.point, old.priors))
        alone.watch.start(fitted.watch.fingerprint, fitted.model)
    return alone


def reopen(call: Call, stored: Mapping[str, Any]) -> None:
    """Watch a loaded call, by the fingerprint that `Fingerprint.stored` gave."""
    call.watch.start(Fingerprint(replace(call, watch=Watch()), **stored), None)


def _settings(model: Callable[..., Any]) -> dict[str, Any]:
    values = named_values(model)
    return values | _digests({k: x for k, x in values.items() if not isinstance(x, str | None)})


def _lost(then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """The numbers and arrays of the fit that the model no longer has, under any name.

    A constant may be renamed, or written out. The entries of a list or a dict that is still there
    are compared by name alone, since the model may fill it as it runs.
    """
    yield from _written_only_in(then, now)
    present = {_variable(name) for name in now}
    for name, value in then.items():
        gone = isinstance(value, np.ndarray) and _variable(name) not in present
        if gone and not _holds(now, value):
            yield name


def _written_only_in(one: Mapping[str, Any], other: Mapping[str, Any]) -> Iterator[str]:
    for text in sorted(_written(one) - _written(other)):
        if not _holds(other, _digest(float(text))):
            yield f"the number {text} in its code"


def _holds(settings: Mapping[str, Any], digest: np.ndarray) -> bool:
    written = (_digest(float(text)) for text in _written(settings))
    return any(_alike(digest, value) for value in (*settings.values(), *written))


def _written(settings: Mapping[str, Any]) -> set[str]:
    return set(settings.get(WRITTEN, "").split())


def _variable(name: str) -> str:
    return name.partition("[")[0]


def _alike(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return bool((np.abs(first - second) <= _SETTING_ROUNDING * first[0]).all())
    return type(first) is type(second) and first == second


def _digests(sites: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {name: _digest(values) for name, values in sites.items()}


def _digest(values: Any) -> np.ndarray:
    """An array's size, its sum, and the sums of two halves, which see the entries' order."""
    flat = np.asarray(values, np.float64).ravel()
    if not np.isfinite(size := np.abs(flat).sum()):
        flat = np.nan_to_num(flat, nan=0.0, posinf=0.0, neginf=0.0)
        size = np.abs(flat).sum()
    return np.array([size, flat.sum(), flat[: len(flat) // 2].sum(), flat[::2].sum()])
