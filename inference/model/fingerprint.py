"""What a model computed at one point when it was fitted, by which a change in it is seen."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ppl_models.declarations import is_self_contained

from ..errors import ModelChangedError
from .call import Call
from .density import Density, Point
from .named_values import named_values
from .watch import Watch

_ROUNDING = 1e-9  # of a site's size: what another machine or release of JAX may change
_SETTING_ROUNDING = 1e-13  # likewise, for an array that is computed anew
_REMEDY = (
    "Something that it reads, such as a global variable or an array that it closes over, is no "
    "longer what it was. Put that back, or fit again. To vary a value, pass it as an argument."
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

    def require_match(self, model: Callable[..., Any]) -> None:
        """Raise unless the model has the fitted density and the fitted settings."""
        before = _settings(model)
        self.require_same_density(model)
        for name, now in _settings(model).items():
            # What the model itself changes as it runs, such as a counter, is no setting.
            if not _alike(now, self.settings.get(name, now)) and _alike(now, before.get(name)):
                raise ModelChangedError(
                    f"the model has changed since the fit: see {name}. {_REMEDY}"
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


def _alike(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return bool((np.abs(first - second) <= _SETTING_ROUNDING * first[0]).all())
    return type(first) is type(second) and first == second


def _digests(sites: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each site's size, its sum, and the sums of two halves, which see the entries' order."""
    digests = {}
    for name, values in sites.items():
        flat = np.asarray(values, np.float64).ravel()
        if not np.isfinite(size := np.abs(flat).sum()):
            flat = np.nan_to_num(flat, nan=0.0, posinf=0.0, neginf=0.0)
            size = np.abs(flat).sum()
        digests[name] = np.array([size, flat.sum(), flat[: len(flat) // 2].sum(), flat[::2].sum()])
    return digests
