"""Predictions from a closed form: Normal or Student-t wherever the model is linear."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import special

from ..model.batches import Batches
from ..model.call import Call
from ..model.containers import Key
from ..model.families import mean_and_sd
from ..model.noise import noise_groups
from ..model.replay import simulate
from ..model.traced_sites import read_values
from ..tracing import forms
from ..tracing.affinity import dependence
from ..tracing.forms import Form
from .conjugate import Conjugate
from .prediction import Predictive
from .recurring import recurring


class _Linear(NamedTuple):
    """A site that is a form plus noise."""

    form: Form
    sd: np.ndarray  # at unit noise variance
    group: np.ndarray


_Sites = dict[str, _Linear | None]


def predict(solution: Conjugate, given: Call, batches: Batches | None) -> Predictive:
    """With `batches`, the arguments are new, and are checked against those of the fit."""
    if batches is None:
        return _InClosedForm(solution, _reader(solution, given)(), lambda: given)

    def afresh() -> _Sites:
        call = batches.for_prediction(given)
        batches.check(call, predicting=True)
        return _reader(solution, call)()

    def traced(keys: tuple[Key, ...]) -> Callable[..., _Sites]:
        return _reader(solution, batches.for_prediction(given), keys)

    sites = recurring(batches, given, afresh, traced, _digest, predicting=True)
    return _InClosedForm(solution, sites, lambda: batches.for_prediction(given))


def _digest(sites: _Sites) -> np.ndarray:
    parts = [np.zeros(1)]
    for site in filter(None, sites.values()):
        point = np.cos(np.arange(1 + max(term.keys.max(initial=0) for term in site.form.terms)))
        parts += [forms.value(site.form, point).ravel(), np.ravel(site.sd)]
    return np.concatenate(parts)


def _reader(solution: Conjugate, call: Call, traced: tuple[Key, ...] = ()) -> Callable[..., _Sites]:
    """From the traced arguments to each predicted site, which is None if it is not linear."""
    names = [n for n, s in call.sites.items() if s.kind != "factor" and n not in solution.latent]
    plain: list[str] = []

    def means_and_sds(trace: dict[str, Any]) -> list[Any]:
        found: list[Any] = []
        for name in names:
            if trace[name]["type"] == "deterministic":
                found.append((trace[name]["value"], 0.0))
            elif name in solution.call.sites and (moments := mean_and_sd(trace[name]["fn"])):
                found.append((jnp.broadcast_to(moments[0], call.sites[name].shape), moments[1]))
            else:
                continue
            plain.append(name)
        return found

    program, shapes = read_values(call, solution.shapes, means_and_sds, traced)
    means, sds = program.only(program.outputs[::2]), program.only(program.outputs[1::2])
    ones = [np.ones(shape) for shape in shapes.values()]
    noise, reads = solution.noise, dependence(sds, [*shapes, *[None] * len(traced)])
    steady = [reads[sd].reads <= {noise and noise.name} for sd in sds.outputs]
    several = noise is not None and len(noise.a) > 1

    def read(*data: np.ndarray) -> _Sites:
        groups: Any = [np.zeros((), int)] * len(plain)
        if noise and several:
            groups = noise_groups(sds, shapes, noise.name, noise.sign, *data)
        found: _Sites = dict.fromkeys(names)
        parts = zip(
            plain,
            solution.forms_of(means, shapes, *data),
            sds(*ones, *data),
            groups or (),
            strict=False,
        )
        for name, form, sd, group in parts:
            if form is not None and steady[plain.index(name)]:
                if not (sd >= 0).all():
                    raise ValueError(
                        f"the scale of site {name!r} is negative or NaN for these arguments."
                    )
                found[name] = _Linear(form, sd, group)
        return found

    return read


class _InClosedForm:
    """Normal or Student-t at the sites that are linear in the block, and from draws elsewhere."""

    def __init__(self, solution: Conjugate, sites: _Sites, call: Callable[[], Call]) -> None:
        self.solution, self.sites, self.call = solution, list(sites), call
        self.linear = {
            n: s for n, s in sites.items() if s and solution.groups_of(s.form) is not None
        }
        self.centres = {
            n: forms.value(s.form, solution.solved.point) for n, s in self.linear.items()
        }
        self._spreads: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        if not all(np.isfinite(centre).all() for centre in self.centres.values()):
            call().require_finite(excuse_missing=False)

    @cached_property
    def by_draws(self) -> Predictive:
        return self.solution.as_draws(4000).predict(self.call())

    def spread(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The squared scale of each entry, and its noise group."""
        if name not in self._spreads:
            site = self.linear[name]
            scale2, group = self.solution.spread(site.form)
            group = np.where(site.sd > 0, site.group, group)
            self._spreads[name] = scale2 + site.sd**2 * self.solution.solved.scale2[group], group
        return self._spreads[name]

    def mean(self, name: str) -> np.ndarray:
        return self.centres[name] if name in self.linear else self.by_draws.mean(name)

    def std(self, name: str) -> np.ndarray:
        return (
            self.solution.solved.std(*self.spread(name))
            if name in self.linear
            else self.by_draws.std(name)
        )

    def quantiles(self, name: str, levels: np.ndarray) -> np.ndarray:
        if name not in self.linear:
            return self.by_draws.quantiles(name, levels)
        (scale2, group), levels = self.spread(name), levels[:, None]
        standard = (
            special.stdtrit(2 * self.solution.solved.a, levels)
            if self.solution.noise
            else special.ndtri(levels)
        )
        return self.centres[name] + standard[:, group] * np.sqrt(scale2)

    def sample(self, n: int, seed: int) -> dict[str, np.ndarray]:
        return simulate(self.call(), self.solution.sample(n, seed), seed, self.sites)
