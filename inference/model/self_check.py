"""Test what was read from a model against NumPyro's own log density of it."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..errors import MisreadError
from ..tracing.compiled import compile_with_data
from ..tracing.program import Op
from ..tracing.special import compiled_size
from .call import TRACING, Call
from .density import Density, Point
from .fingerprint import watch

_NEGLIGIBLE = 1e-3  # nats: a tenth of a percent of the density
_RELATIVE = 1e-9  # of the sum of the terms' sizes, which compressed rows keep to 11 digits
_FAR_OUT = 1e-4  # of how far a point lies below the posterior: as much of an error in a precision
_TWO_LIBRARIES = 1e-7  # of a site's largest term: special functions differ between JAX and SciPy
_NUDGES = 4  # random runs, the worst of which stands for the rounding error
_UNDERFLOW = -1e100  # a lower log density counts as −∞, since one side may have overflowed
# Past these, compiling would take over 0.3 s, or JAX's copy of the data would count.
_COMPILED_OPERATIONS = 400
_COMPILED_ENTRIES = 2**24

_confirmed: set[tuple] = set()  # kinds of operation whose NumPy form JAX has borne out
_SIZES = {"shape", "new_sizes", "sizes", "slice_sizes", "start_indices", "limit_indices"}


class Probe(NamedTuple):
    """A point, and the joint log density that was read there."""

    point: Point
    log_density: float


class SelfCheck:
    """Made before a long run, it has JAX compile its part meanwhile."""

    def __init__(self, call: Call, priors: Mapping[str, Any] | None = None) -> None:
        like = {name: np.zeros(call.sites[name].shape) for name in call.named("latent")}
        self._call, self._density = call, Density(call, like, priors or call.empirical_priors)
        self._kinds, self._in_jax = _unconfirmed(self._density), None
        if self._kinds:
            with TRACING:
                self._in_jax = compile_with_data(self._density.traced, like, effort=0)

    def require_read_right(self, probes: Sequence[Probe]) -> None:
        """Raise `MisreadError` unless NumPyro agrees at each probe. The first is in the posterior.

        The call is then watched for changes, with NumPyro's values there as its fingerprint.
        """
        density = self._density
        first = density(probes[0].point)
        top = _total(density, first)[0]
        self._confirm_with_jax(probes[0].point, first)
        for number, (point, read) in enumerate(probes):
            own, size = _total(density, density(point) if number else first)
            allowed = _NEGLIGIBLE + _RELATIVE * size + _FAR_OUT * np.nan_to_num(abs(top - own))
            if _differ(read, own, allowed) and _differ(
                read, own, allowed + _rounding(density, point)
            ):
                where = "the prior's range" if number else "the posterior"
                raise MisreadError(
                    f"what was read from the model differs from NumPyro's own density of it: at a "
                    f"point in {where}, the log density is {read:.8g}, and NumPyro's is {own:.8g}"
                )
        watch(self._call, probes[0].point, density, first)

    def _confirm_with_jax(self, point: Point, found: Mapping[str, np.ndarray]) -> None:
        """The density and the reading both run in NumPy, so they would share a wrong form."""
        if self._in_jax is None:
            return
        for name, own in self._in_jax(dict(point)).items():
            if not _alike(found[name], own, 0.0):
                moved = np.abs(1.0 * self._density.nudged(point, 0)[name] - found[name])
                if not _alike(found[name], own, np.nan_to_num(moved).max(initial=0)):
                    raise MisreadError(
                        f"what was read from the model differs from NumPyro's own density of it: "
                        f"JAX computes site {name!r} otherwise"
                    )
        _confirmed.update(self._kinds)


def _total(density: Density, sites: Mapping[str, np.ndarray]) -> tuple[float, float]:
    """The log density, and the sum of its terms' sizes."""
    with np.errstate(all="ignore"):
        sums = [x.sum() for name, x in sites.items() if density.kinds[name] != "deterministic"]
        return float(sum(sums)), float(sum(map(abs, sums)))


def _differ(read: float, own: float, allowed: float) -> bool:
    """A NaN is a density of zero, as it is to a sampler."""
    if not (read > _UNDERFLOW and own > _UNDERFLOW):
        return read > _UNDERFLOW or own > _UNDERFLOW
    return read != own and abs(read - own) > allowed


def _rounding(density: Density, point: Point) -> float:
    """How far rounding alone can move NumPyro's density, as where large numbers cancel."""
    own, runs = density(point), [density.nudged(point, seed) for seed in range(_NUDGES)]
    sites = [name for name in own if density.kinds[name] != "deterministic"]
    with np.errstate(all="ignore"):  # site by site, since a nudge can take one out of its support
        moves = [[abs(run[name].sum() - own[name].sum()) for run in runs] for name in sites]
    return float(np.nan_to_num(moves, nan=0.0, posinf=0.0).max(1).sum())


def _unconfirmed(density: Density) -> set[tuple]:
    """The kinds of operation for whose sake JAX is to compute the density too, if it can."""
    ops = list(density.program.operations())
    entries = sum(prod(np.shape(c)) for c in density.program.constants.values())
    if compiled_size(op.eqn for op in ops) > _COMPILED_OPERATIONS or entries > _COMPILED_ENTRIES:
        return set()
    if density.program.is_narrow:
        return set()
    return {_kind(op) for op in ops if op.numpy} - _confirmed


def _alike(first: np.ndarray, second: np.ndarray, rounding: float) -> bool:
    size = np.abs(1.0 * second[np.isfinite(second)]).max(initial=0)
    return np.allclose(first, second, 0, _TWO_LIBRARIES * size + rounding, equal_nan=True)


def _kind(op: Op) -> tuple:
    """An operation apart from its sizes, so that other data need no compiling."""
    types = ((v.aval.dtype, v.aval.ndim) for v in op.eqn.invars)
    plain = (tuple, int, float, str, np.dtype)
    settings = (
        repr(x) for k, x in op.eqn.params.items() if k not in _SIZES and isinstance(x, plain)
    )
    return op.eqn.primitive, op.eqn.params.get("mode"), *types, *settings
