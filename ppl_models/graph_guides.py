"""Keep a support that moves with a latent `loc` right under NumPyro's inference tools.

NumPyro reads each support once, from a first run of the model, and gives a distribution no way
to say that its support depends on other sites. An automatic guide would then hold the site at the
level of that first run, and cut `loc` off from the data. The functions here look up the call
stack to see which tool is asking, and run the model again where that tool would not. A tool that
cannot be followed gets an error.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import FrameType
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer import autoguide, elbo, util
from numpyro.ops.provenance import eval_provenance
from numpyro.primitives import Messenger

_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)
# The guides whose running `__call__` shows, in its local variables, what they have drawn so far.
_FOLLOWED = [
    guide.__call__.__code__
    for guide in (autoguide.AutoNormal, autoguide.AutoContinuous, autoguide.AutoDelta)
]


@dataclass(frozen=True, eq=False)
class Follower:
    """One site, as seen by an automatic guide that is part of the way through a draw."""

    name: str
    guide: autoguide.AutoGuide
    outer: autoguide.AutoGuide  # the list that holds the guide, or else the guide itself
    args: tuple
    kwargs: Mapping[str, Any]
    drawn: Mapping[str, Any] | None  # the guide's values so far; None for an unknown kind of guide
    constrained: bool  # whether those values lie on their supports yet

    @cached_property
    def parents(self) -> frozenset[str]:
        """The sites that `loc` is computed from. Raises if the guide cannot supply them."""
        found = eval_provenance(lambda **values: self._loc(values), **self._start)
        site = self.guide.prototype_trace[self.name]
        if not found:
            return found
        if self.drawn is None:
            reason = "this kind of guide does not show the values that it draws"
        elif lacking := found - {self.name, *self.drawn}:
            reason = f"it does not draw {min(lacking)!r} before that site"
        elif any(frame.name in self._start for frame in site["cond_indep_stack"]):
            reason = "the site is in a subsampled plate"
        elif self.outer is not self.guide and site["fn"].event_dim > 1:
            reason = "a part of an AutoGuideList does not see through to_event"
        else:
            return found
        raise ValueError(
            f"the support of the GraphNormal site {self.name!r} moves with its loc, which depends "
            f"on {sorted(found)}, and {type(self.guide).__name__} cannot follow it: {reason}. "
            f"Write the same model as loc + sample({self.name!r}, GraphNormal(graph, scale))."
        )

    def value_at(self, coordinates: Any) -> Any:
        """The site's value at unconstrained coordinates, given the guide's other values."""
        return self._site(self._others(), coordinates, constrained=False)["value"]

    def support_at(self, value: Any) -> dist.constraints.Constraint:
        """The site's support, given the guide's other values and its own earlier steps."""
        return _inside(self._site(self._others(), value, constrained=True)["fn"]).support

    @cached_property
    def _start(self) -> dict[str, Any]:
        """The first run's value of everything that can differ between runs."""
        return {
            name: site["value"]
            for name, site in self.outer.prototype_trace.items()
            if site["type"] in ("param", "mutable")
            or (site["type"] == "sample" and not site["is_observed"])
            or (site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]))
        }

    def _loc(self, values: Mapping[str, Any]) -> Any:
        """The site's `loc` when the model runs with these values."""
        return _inside(self._run(lambda site: values.get(site["name"]))["fn"]).loc

    def _others(self) -> Mapping[str, Any]:
        """The guide's present values of the other sites.

        AutoDelta's values are parameters, which SVI constrains before it calls the guide.
        """
        if isinstance(self.guide, autoguide.AutoDelta) and (frame := _running(util.transform_fn)):
            params, transforms = frame.f_locals["params"], frame.f_locals["transforms"]
            keys = {site: f"{site}_{self.guide.prefix}_loc" for site in self.parents - {self.name}}
            return {site: transforms[key](params[key]) for site, key in keys.items()}
        return self.drawn or {}

    def _site(self, others: Mapping[str, Any], own: Any, constrained: bool) -> dict[str, Any]:
        """This site's message, in a run where it has the value `own` and the rest `others`."""
        if jnp.shape(own)[:-1] != jnp.shape(self._start[self.name])[:-1]:
            raise ValueError(
                f"the GraphNormal site {self.name!r} has a latent loc, and takes one draw of its "
                f"guide at a time. Write loc + sample({self.name!r}, GraphNormal(graph, scale))."
            )

        def value(site: dict[str, Any]) -> Any:
            name = site["name"]
            if name != self.name and name not in others:
                return self._start.get(name)
            x, ready = (own, constrained) if name == self.name else (others[name], self.constrained)
            return x if ready else dist.biject_to(site["fn"].support)(x)

        return self._run(value)

    def _run(self, value: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
        """Run the model as far as this site, unseen by the handlers around the guide."""
        model = handlers.substitute(handlers.seed(self.outer.model, 0), substitute_fn=value)
        try:
            with handlers.block(), _StopAt(self.name):
                model(*self.args, **self.kwargs)
        except _Reached as reached:
            return reached.args[0]
        raise ValueError(f"the model had a site {self.name!r} on its first run, and has none now.")


class _Reached(Exception):
    """Carries a site's message out of the model."""


class _StopAt(Messenger):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] == self.name:
            raise _Reached(msg)


def follower_of(fn: dist.Distribution) -> Follower | None:
    """For `fn.support` to call: the site's follower, if an automatic guide is drawing it."""
    frame = next(frame for frame in _callers() if frame.f_code.co_name != "support")
    if frame.f_code.co_varnames[:1] != ("self",) or frame.f_code.co_name == "_setup_prototype":
        return None
    local = frame.f_locals
    guide = local["self"]
    if not isinstance(guide, autoguide.AutoGuide):
        return None
    sites = (guide.prototype_trace or {}).items()
    name = next((name for name, site in sites if _inside(site.get("fn")) is fn), None)
    if name is None:
        return None
    drawn, constrained = None, "latent" not in local
    if frame.f_code in _FOLLOWED:
        drawn = dict(local["result"] if constrained else guide._unpack_latent(local["latent"]))
    if listing := _running(autoguide.AutoGuideList.__call__):
        local = listing.f_locals
    args, kwargs = local.get("args", ()), local.get("kwargs", {})
    return Follower(name, guide, local["self"], args, kwargs, drawn, constrained)


def request_replay() -> None:
    """Have NumPyro run the model again to constrain each draw, whatever wraps the distribution.

    It does so if its first run has a deterministic site. This one is in no other run, so it is
    in no result. AutoDelta and AutoGuideList treat such sites specially, and need none.
    """
    start = _running(util.initialize_model)
    special = autoguide.AutoDelta.__call__, autoguide.AutoGuideList.__call__
    if start is None or any(map(_running, [util.find_valid_initial_params, *special])):
        return
    frames = _callers()
    inner = reversed(frames[: frames.index(start)])
    recording = next(frame for frame in inner if frame.f_code is handlers.trace.get_trace.__code__)
    name = "_moving_support"
    site = {"type": "deterministic", "name": name, "value": 0.0, "cond_indep_stack": []}
    recording.f_locals["self"].trace[name] = site


def refuse_lost_support() -> None:
    """For `log_prob` to call: raise if a sampler moves this site through the whole space."""
    site = _running(util.potential_energy) and _latent_site()
    if site and isinstance(_inside(site["fn"]), dist.TransformedDistribution):
        raise ValueError(
            f"site {site['name']!r} transforms a GraphNormal, and TransformedDistribution drops "
            "the constraint that its values sum to zero. Sample the GraphNormal and transform the "
            "draw, or apply TransformReparam to the site."
        )


def scored_for_a_guide() -> bool:
    """For `log_prob` to call: whether the value is a guide's draw, which may lie anywhere."""
    in_elbo = any(frame.f_globals is vars(elbo) for frame in _callers())
    return in_elbo and _latent_site() is not None


def _latent_site() -> dict[str, Any] | None:
    """The site whose density NumPyro's inference is computing, unless it is observed."""
    modules = vars(util), vars(elbo)
    frame = next(f for f in _callers() if any(f.f_globals is module for module in modules))
    site = frame.f_locals.get("site")
    return site if site and site["type"] == "sample" and not site["is_observed"] else None


def _inside(fn: Any) -> Any:
    """The distribution within any `expand`, `to_event` and `mask`."""
    while isinstance(fn, _WRAPPERS):
        fn = fn.base_dist
    return fn


def _callers() -> list[FrameType]:
    """The frames of the call stack outside this module, innermost first."""
    frames, frame = [], inspect.currentframe()
    while frame:
        if frame.f_globals is not globals():
            frames.append(frame)
        frame = frame.f_back
    return frames


def _running(function: Any) -> FrameType | None:
    """The innermost running call of `function`."""
    return next((frame for frame in _callers() if frame.f_code is function.__code__), None)
