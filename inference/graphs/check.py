"""Check a learned graph against its NumPyro model, with none of the learner's mathematics.

A mode is not a posterior mean, so the check has three parts: the model's own gradient vanishes
at the fit; NUTS on the signals, with the graph fixed, agrees with the learner's Gaussian; and
NUTS on the whole model closes in on the fit as it cools, and leads to no better mode.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import optimize

from ppl_models import log_degree
from ppl_models.graph import laplacian_of
from ppl_models.signals import MAX_PAIRS, ends_of, permitted_keys

from ..diagnostics.check import Check
from ..diagnostics.cross_check import read_samples
from ..diagnostics.verdict import judge
from ..model.call import float64
from ..model.prepare import prepare
from ..model.replay import Draws, simulate
from ..samplers.chains import Chains
from ..samplers.nuts import Sampler
from ..tracing.compiled import compile_with_data
from .alternation import Penalty
from .fit import LearnedGraph

STATIONARY = 1e-4  # the relative error in a site that its gradient may stand for
COLD = 0.01  # the lower temperature, at which draws should lie ten times closer to the mode
CLOSER = 0.35  # how much closer they must lie
BETTER = 0.1  # in log density, for a restart to have found another mode
MAX_NODES, MAX_READINGS = 50, 200_000  # for sampling
MAX_GRADIENT_READINGS = 20_000_000
COMPARED, MOVING = 40, 2000  # entries of the signals that are sampled in the second and third part


def check_graph(
    fit: LearnedGraph, samples: Any, *, seed: int, draws: int, chains: int, progress: bool | None
) -> Check:
    """The verdict on a `LearnedGraph`. `samples` stands in for the warm run of the whole model."""
    size, readings = len(fit.nodes), fit.rows_in_memory("cross_check").size
    table = pd.DataFrame({"value": [], "limit": []})
    subset = f"Check the graph of {MAX_NODES} nodes and {MAX_READINGS:,} readings at most."
    if fit.origin.factors is not None and not len(fit.origin.factors.graph.weight):
        return Check("inconclusive", "The graph has no edges to check.", table, fit)
    if size * (size - 1) // 2 > MAX_PAIRS or readings > MAX_GRADIENT_READINGS:
        return Check("inconclusive", f"The model is too large to evaluate. {subset}", table, fit)
    model = _Model(fit)
    if not model.admits_graph:
        return Check("disagree", "The Laplacian is not one that the model allows.", table, fit)

    errors = model.gradient_errors(seed)
    for site, error in errors.items():
        table.loc[f"gradient of {site}"] = error, STATIONARY
    worst = max(errors, key=errors.__getitem__)
    gradient = f"gradient stands for a relative error of {errors[worst]:.1g} in {worst!r}"
    if errors[worst] > STATIONARY:
        return Check("disagree", f"The fit is not a mode: the model's {gradient}.", table, fit)
    if size > MAX_NODES or readings > MAX_READINGS:
        reason = f"The fit is stationary (the {gradient}), but too large to sample. {subset}"
        return Check("inconclusive", reason, table, fit)

    signals = _check_signals(model, seed, draws, chains, progress) if model.signal_site else None
    if signals is not None and signals.verdict != "agree":
        return replace(signals, reason=f"With the graph fixed: {signals.reason}", result=fit)
    closer, gain = _cool_and_restart(model, samples, seed, chains, progress)
    table.loc["distance of cold draws over warm"] = closer, CLOSER
    table.loc["log density gained by restarts"] = gain, BETTER
    if gain > BETTER:
        reason = f"A restart from NUTS draws found a mode whose log density is {gain:.3g} higher."
        return Check("disagree", reason, table, fit)
    cooling = f"Cooled to {COLD}, NUTS on the whole model lies {1 / closer:.2g} times closer"
    if not closer <= CLOSER:
        return Check("inconclusive", f"{cooling} to the fit, where 10 is expected.", table, fit)
    reason = f"The model's {gradient}. {cooling} to the fit, and restarts find no better mode."
    if signals is not None:
        reason += f" With the graph fixed: {signals.reason}"
    return Check("agree", reason, table, fit)


class _Model:
    """The fit as values of its model's latent sites, and the model's density around them."""

    def __init__(self, fit: LearnedGraph) -> None:
        self.fit, origin, size = fit, fit.origin, len(fit.nodes)
        source, target, weight = fit.pairs()
        edges = source.astype(np.int64) * size + target
        keys = permitted_keys(fit.nodes, origin.settings["allowed"], origin.settings["forbidden"])
        remade = laplacian_of(size, source, target, weight)
        self.admits_graph = (
            np.isin(edges, keys).all()
            and weight.min(initial=np.inf) > 0
            and abs(remade - fit.laplacian).max() <= 1e-9 * weight.max(initial=0)
        )
        settings: dict[str, Any] = {"alpha": fit.alpha, "beta": fit.beta}
        if (factors := origin.factors) is not None:  # its mode is given the edges and the scale
            keys = np.union1d(edges, factors.graph.source * size + factors.graph.target)
            noise_scale = origin.settings["noise_scale"]
            settings = {"scale": factors.scale, "noise_scale": noise_scale, "degree": size}
        weights = np.zeros(len(keys))
        weights[np.isin(keys, edges)] = weight[np.argsort(edges)][np.isin(np.sort(edges), keys)]
        allowed = laplacian_of(size, *ends_of(keys, size), np.ones(len(keys)))
        self.call = prepare(partial(origin.model, allowed=allowed, **settings), (fit.readings,), {})

        # The entries of the signals that are latent, as flat positions in `fit.signals`.
        self.signal_site, self.entries = None, np.arange(fit.readings.size)
        if factors is not None:
            self.weight_site, values = "strength", {"strength": weights * factors.scale**2}
            values |= factors.sites
        elif origin.model is log_degree:
            self.entries = np.flatnonzero(np.isnan(fit.readings))
            self.weight_site, self.signal_site = "weights", "gaps" if len(self.entries) else None
            values = {"weights": weights, "gaps": np.ravel(fit.signals)[self.entries]}
        else:
            self.weight_site, self.signal_site = "shares", "denoised"
            values = {"shares": weights * 2 / size, "denoised": np.array(fit.signals)}
            self.admits_graph &= abs(values["shares"].sum() - 1) < 1e-8
        self.point = {site: np.array(values[site]) for site in self.call.named("latent")}
        self.units = dict.fromkeys(self.point, 1.0)
        self.units[self.weight_site] = self.point[self.weight_site].max() or 1.0
        self.units |= {self.signal_site: origin.data.spread} if self.signal_site else {}

    def is_positive(self, site: str) -> bool:
        return site == self.weight_site or site.startswith("relative_")

    def log_density(self, values: Mapping[str, Any]) -> jax.Array:
        with handlers.block():
            return log_density(self.call.run, (), {}, values)[0]

    @cached_property
    def value_and_gradient(self) -> Any:
        """Shares are normalised first, so that their only constraint is to be positive."""

        def unconstrained(values: dict[str, Any]) -> jax.Array:
            shares = {k: x / x.sum() for k, x in values.items() if k == "shares"}
            return self.log_density(values | shares)

        with float64(self.call):
            return compile_with_data(jax.value_and_grad(unconstrained), self.point)

    def gradient_errors(self, seed: int) -> dict[str, float]:
        """For each site, its KKT residual over the gradient that a relative error of one makes."""
        rng, errors = np.random.default_rng(seed), {}
        gradients = self.value_and_gradient(self.point)[1]
        for site, value in self.point.items():
            gradient = np.asarray(gradients[site])
            bound = self.is_positive(site) & (value == 0)
            nudge = 1e-3 * self.units[site] * rng.random(value.shape)
            nudge *= ~bound if site == self.weight_site else 1
            moved = np.asarray(self.value_and_gradient(self.point | {site: value + nudge})[1][site])
            residual = np.abs(np.where(bound, np.maximum(gradient, 0), gradient)).max()
            error = 1e-3 * residual / (np.abs(moved - gradient).max() + 1e-9 / self.units[site])
            errors[site] = float(np.nan_to_num(error, nan=np.inf))
        return errors

    def sample(
        self, free: Mapping[str, Any], temperature: float, near: Draws, **run: Any
    ) -> Chains:
        """NUTS on the tempered density, over the entries `free[site]` (None for a whole site)."""

        def tempered() -> None:
            values: dict[str, Any] = dict(self.point)
            for site, entries in free.items():
                support = (
                    dist.constraints.positive if self.is_positive(site) else dist.constraints.real
                )
                support = dist.constraints.simplex if site == "shares" else support
                flat = dist.ImproperUniform(support, (), near[site].shape[1:], validate_args=False)
                value = numpyro.sample(site, flat)
                if entries is not None:
                    whole = jnp.ravel(values[site]).at[entries].set(value, unique_indices=True)
                    value = whole.reshape(values[site].shape)
                values[site] = value
            numpyro.factor("density", self.log_density(values) / temperature)

        with float64(self.call):
            sampler = Sampler(tempered, warmup=200, near=near)
        return sampler.run(**run)


def _check_signals(model: _Model, seed: int, draws: int, chains: int, progress: Any) -> Check:
    """Some entries of the signals, first from the rows with most gaps, given everything else."""
    fit, site = model.fit, str(model.signal_site)
    missing = np.isnan(fit.readings)
    rows, columns = np.divmod(model.entries, len(fit.nodes))
    chosen = np.sort(np.argsort(-missing.sum(axis=1)[rows], kind="stable")[:COMPARED])
    rows, columns = rows[chosen], columns[chosen]
    pull = Penalty(fit.alpha or 0, fit.beta or 0, site == "gaps").pull(missing[rows, columns])
    coupling = fit.laplacian.toarray()[columns][:, columns] * (rows[:, None] == rows)
    covariance = fit.origin.data.spread**2 * np.linalg.inv(coupling + np.diag(pull))
    mean, rng = fit.signals[rows, columns], np.random.default_rng([seed, 1])
    reference = rng.multivariate_normal(mean, covariance, (4, 4000), method="cholesky")
    run = {"seed": seed, "draws": draws, "chains": chains, "progress": progress}
    found = model.sample({site: chosen}, 1.0, {site: reference[0]}, **run)
    labels = [f"signals[{r}, {fit.nodes[c]}]" for r, c in zip(rows, columns, strict=True)]
    return Check(
        *judge(found.draws[site], reference, labels, mean=mean, sd=np.sqrt(covariance.diagonal()))
    )


def _cool_and_restart(
    model: _Model, samples: Any, seed: int, chains: int, progress: Any
) -> tuple[float, float]:
    """How far cold draws lie from the fit against warm ones, and what restarts gain on it."""
    free: dict[str, Any] = dict.fromkeys(model.point)
    if site := model.signal_site:
        free[site] = np.arange(min(MOVING, model.point[site].size))
    point = {k: x if free[k] is None else x.ravel()[free[k]] for k, x in model.point.items()}

    def moving(draws: Draws) -> dict[str, np.ndarray]:
        """From whole sites of shape (draw, ...) to the entries that move."""
        return {
            k: x if free[k] is None else x.reshape(len(x), -1)[:, free[k]] for k, x in draws.items()
        }

    def run(temperature: float, near: Draws) -> dict[str, np.ndarray]:
        settings = {"seed": seed, "draws": 50, "chains": min(chains, 2), "progress": progress}
        return _joined(model.sample(free, temperature, near, **settings))

    if samples is None:
        warm = run(1.0, moving(simulate(model.call, {}, seed, list(point), n=20)))
    elif model.fit.origin.factors is not None:
        raise ValueError(
            "samples cannot check the mode of graph_factor_analysis, which is conditional on the "
            "edges that were kept. Leave it out."
        )
    else:
        warm = moving(_joined(read_samples(samples, {k: x.shape for k, x in model.point.items()})))
    cold = run(COLD, {k: point[k] + COLD**0.5 * (x - point[k]) for k, x in warm.items()})
    site = model.weight_site
    far, close = (np.linalg.norm(x[site] - point[site], axis=1).mean() for x in (warm, cold))

    best = -np.inf
    for index in np.linspace(0, len(warm[site]) - 1, 4).astype(int):
        start = {k: x.copy() for k, x in model.point.items()}
        for name, draws in warm.items():
            start[name].flat[slice(None) if free[name] is None else free[name]] = draws[index]
        best = max(best, _climb(model, start))
    closer = close / far if far > 1e-9 * model.units[site] else COLD**0.5
    return float(closer), float(best - model.value_and_gradient(model.point)[0])


def _joined(chains: Chains) -> dict[str, np.ndarray]:
    return {site: np.concatenate(x).astype(float) for site, x in chains.draws.items()}


def _climb(model: _Model, start: Draws) -> float:
    """The log density that L-BFGS reaches from a start."""
    sizes = [x.size for x in start.values()]
    units = np.repeat([model.units[site] for site in start], sizes)
    lower = np.repeat([1e-10 if model.is_positive(site) else -np.inf for site in start], sizes)

    def flat(values: Draws) -> np.ndarray:
        return np.concatenate([np.ravel(values[site]) for site in start])

    def loss(position: np.ndarray) -> tuple[float, np.ndarray]:
        parts = np.split(position * units, np.cumsum(sizes)[:-1])
        values = {k: x.reshape(start[k].shape) for k, x in zip(start, parts, strict=True)}
        value, gradient = model.value_and_gradient(values)
        return float(np.nan_to_num(-value, nan=np.inf)), -np.nan_to_num(flat(gradient)) * units

    bounds, options = optimize.Bounds(lower, np.inf), {"maxiter": 300, "ftol": 1e-12}
    return -optimize.minimize(
        loss, flat(start) / units, jac=True, bounds=bounds, options=options
    ).fun
