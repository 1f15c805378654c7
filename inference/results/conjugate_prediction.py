"""Predictions from a closed form: Normal or Student-t wherever the model is linear."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from ..reading import forms
from ..reading.call import Call
from ..reading.missing import unwrap
from ..reading.structure import noise_groups, read_values
from .prediction import BySite, Prediction

if TYPE_CHECKING:
    from .conjugate import Conjugate

_PLAIN = (dist.Normal, dist.MultivariateNormal, dist.LowRankMultivariateNormal)


def predict(solution: Conjugate, call: Call) -> Prediction:
    sites = [n for n, s in call.sites.items() if s.kind != "factor" and n not in solution.latent]
    plain: list[str] = []

    def means_and_sds(trace: dict[str, Any]) -> list[Any]:
        means, sds = [], []
        for name in sites:
            site, shape = trace[name], call.sites[name].shape
            base = unwrap(site["fn"])[0] if site["type"] == "sample" else None
            if base is None or (type(base) in _PLAIN and name in solution.call.sites):
                plain.append(name)
                means.append(site["value"] if base is None else jnp.broadcast_to(base.loc, shape))
                sds.append(
                    0.0
                    if base is None
                    else base.scale
                    if type(base) is dist.Normal
                    else jnp.sqrt(base.variance)
                )
        return means + sds

    program, shapes = read_values(call, solution.shapes, means_and_sds)
    means = solution.forms_of(program.only(program.outputs[: len(plain)]), shapes)
    linear = {
        name: (form, program.only([sd]))
        for name, form, sd in zip(plain, means, program.outputs[len(plain) :], strict=True)
        if form is not None and solution.groups_of(form) is not None
    }
    solved, noise = solution.solved, solution.noise
    centres = {name: forms.value(form, solved.point) for name, (form, _) in linear.items()}
    if not all(np.isfinite(centre).all() for centre in centres.values()):
        call.require_finite(excuse_missing=False)

    @cache
    def by_draws() -> Prediction:
        return solution.as_draws(4000).predict(call)

    @cache
    def spread(site: str) -> tuple[np.ndarray, np.ndarray]:
        form, sd = linear[site]
        scale2, group = solution.spread(form)
        if call.sites[site].kind != "deterministic":
            if noise and len(solved.a) > 1:
                found = noise_groups(sd, shapes, noise.name, noise.sign)
                group = np.broadcast_to(found[0], form.shape) if found else group
            unit = sd(*(np.ones(shape) for shape in shapes.values()))[0]
            scale2 = scale2 + unit**2 * solved.scale2[group]
        return scale2, group

    def mean(site: str) -> np.ndarray:
        return centres[site] if site in linear else by_draws().mean[site]

    def std(site: str) -> np.ndarray:
        if site not in linear:
            return by_draws().std[site]
        scale2, group = spread(site)
        return np.sqrt(scale2 * np.where(scale2 > 0, solved.inflation[group], 0))

    def quantiles(site: str, levels: np.ndarray) -> np.ndarray:
        if site not in linear:
            return by_draws()._quantiles(site, levels)
        scale2, group = spread(site)
        groups = np.arange(len(solved.a))
        standard = solution.distribution(0 * solved.b, np.ones(len(groups)), groups).ppf(
            levels[:, None]
        )
        return centres[site] + standard[:, group] * np.sqrt(scale2)

    def draw(n: int, seed: int) -> dict[str, np.ndarray]:
        from .replay import simulate

        return simulate(call, solution.sample(n, seed), seed, sites)

    return Prediction(BySite(sites, mean), BySite(sites, std), quantiles, draw)
