"""Run a model again at given draws of its latent sites, a bounded number of draws at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from ..tracing.compiled import compile_with_data
from ..tracing.program import evaluate
from .call import Call, float64
from .missing import unwrap

Draws = Mapping[str, np.ndarray]
Trace = dict[str, dict[str, Any]]

BATCH_VALUES = 2_000_000  # of all sites together, in one pass through the model
MAX_VALUES = 250_000_000  # in an array of draws: 2 GB


def require_room(draws: int, size: int, remedy: str) -> None:
    """Refuse to hold more draws than fit in memory."""
    if draws * size > MAX_VALUES:
        raise ValueError(
            f"{draws:,} draws of {size:,} values would take {draws * size * 8e-9:.1f} GB, and the "
            f"limit is {MAX_VALUES * 8e-9:.0f} GB. {remedy}"
        )


def size_of(call: Call, sites: Sequence[str]) -> int:
    """The number of entries of these sites together."""
    return sum(prod(call.sites[site].shape) for site in sites)


def replay(call: Call, draws: Draws, sites: Sequence[str] | None = None) -> dict[str, np.ndarray]:
    """The deterministic sites at draws of shape (n, ...). Nothing is compiled."""
    sites = call.named("deterministic") if sites is None else sites
    if not sites:
        return {}
    n, step = len(next(iter(draws.values()))), _batch_size(call)
    require_room(n, size_of(call, sites), "Ask for fewer draws.")

    def one(values: Draws) -> dict[str, Any]:
        trace = call.trace(values)
        return {site: trace[site]["value"] for site in sites}

    found = {site: np.empty((n, *call.sites[site].shape)) for site in sites}
    for start in range(0, n, step):
        rows = slice(start, start + step)
        with float64(call):
            values = evaluate(jax.vmap(one), {k: np.array(x[rows]) for k, x in draws.items()})
        for site in sites:
            found[site][rows] = values[site]
    return found


def simulate(
    call: Call, draws: Draws, seed: int, sites: Sequence[str] | None = None, n: int | None = None
) -> dict[str, np.ndarray]:
    """Every site that `draws` lacks, with fresh values for the observed ones.

    With no draws at all these are `n` draws from the prior.
    """
    if sites is None:
        sites = [k for k, site in call.sites.items() if site.kind != "factor" and k not in draws]

    def fresh(trace: Trace, key: jax.Array) -> dict[str, Any]:
        return {name: redraw(trace[name], site_key(call, name, key)) for name in sites}

    runner = Replayer(call, draws, fresh, n)
    require_room(runner.n, size_of(call, sites), "Ask for fewer draws, or use fewer rows.")
    found = runner.gather(seed)
    return {site: found[site] for site in sites}


class Replayer:
    """`function(trace, key, *extra)` over draws, compiled once. Sites without draws are drawn."""

    def __init__(
        self,
        call: Call,
        draws: Draws,
        function: Callable[..., Any],
        n: int | None = None,
        extra: tuple = (),
    ) -> None:
        self.n = len(next(iter(draws.values()))) if n is None else n
        self._draws = {site: x for site, x in draws.items() if site in call.named("latent")}
        self._step = -(-self.n // -(-self.n // _batch_size(call)))

        def batch(values: Draws, index: jax.Array, seed: jax.Array, *extra: Any) -> Any:
            def one(point: Draws, number: jax.Array) -> Any:
                keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), number))
                model = handlers.seed(handlers.substitute(call.run, dict(point)), keys[0])
                with handlers.block():
                    return function(handlers.trace(model).get_trace(), keys[1], *extra)

            return jax.vmap(one)(values, index)

        with float64(call):
            self._batch = compile_with_data(batch, *self._inputs(0), 0, *extra, effort=1)

    def batches(self, seed: int, *extra: Any) -> Iterator[Any]:
        """The results, for a bounded number of draws at a time."""
        for start in range(0, self.n, self._step):
            found = self._batch(*self._inputs(start), int(seed), *extra)
            yield jax.tree.map(lambda x, left=self.n - start: x[:left], found)

    def gather(self, seed: int, *extra: Any) -> Any:
        """The results for all draws, in float64."""
        whole = None
        for number, part in enumerate(self.batches(seed, *extra)):
            if whole is None:
                whole = jax.tree.map(lambda x: np.empty((self.n, *x.shape[1:])), part)
            for target, x in zip(jax.tree.leaves(whole), jax.tree.leaves(part), strict=True):
                target[number * self._step :][: len(x)] = x
        return whole

    def _inputs(self, start: int) -> tuple[Draws, np.ndarray]:
        index = np.arange(start, start + self._step)
        return {site: x[index % self.n] for site, x in self._draws.items()}, index


def site_key(call: Call, name: str, key: jax.Array) -> jax.Array:
    """A random key for one site, which does not depend on which other sites are drawn."""
    return jax.random.fold_in(key, list(call.sites).index(name))


def pointwise(site: dict[str, Any]) -> Any:
    """A site's distribution without masks, with one batch entry for each observation."""
    base, _ = unwrap(site["fn"])
    shape = np.broadcast_shapes(jnp.shape(site["value"]), site["fn"].shape())
    return base.expand(shape[: len(shape) - base.event_dim])


def redraw(site: dict[str, Any], key: jax.Array) -> Any:
    """A fresh value for an observed site; any other site's own value."""
    return pointwise(site).sample(key) if site.get("is_observed") else site["value"]


def moments(site: dict[str, Any], key: jax.Array) -> tuple[Any, Any]:
    """A site's mean and variance given its parents, or if it has none, a draw and zero."""
    if site["type"] == "sample":
        with suppress(NotImplementedError), np.errstate(all="ignore"):  # they may be infinite
            return pointwise(site).mean, pointwise(site).variance
    value = redraw(site, key)
    return value, jnp.zeros(jnp.shape(value))


def log_likelihood(site: dict[str, Any]) -> Any:
    """Each observation's term in the log density, `handlers.scale` included."""
    density = pointwise(site).log_prob(site["value"])
    if site["scale"] is None:
        return density
    joined = site["fn"].event_dim - unwrap(site["fn"])[0].event_dim  # by `to_event`
    return density * jnp.reshape(site["scale"], jnp.shape(site["scale"]) + (1,) * joined)


def present(call: Call, site: str) -> np.ndarray:
    """Which of a site's observations are not missing."""
    return ~np.isnan(call.observed[site]).any(tuple(range(-call.sites[site].event_dim, 0)))


def _batch_size(call: Call) -> int:
    return max(1, BATCH_VALUES // max(1, size_of(call, list(call.sites))))
