"""A posterior made of draws. All that needs the model is computed on use, in bounded memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from ..model import replay
from ..model.batches import Batches
from ..model.call import Call
from ..model.left_out import given_the_rest
from ..model.missing import unwrap
from ..model.replay import Draws, Replayer, Trace
from ..samplers.chains import Chains
from ..samplers.psis import leave_one_out
from .prediction import Predictive
from .solution import LeaveOneOut

BLOCK_VALUES = 25_000_000  # draws times entries held at once: 200 MB
FULL_VALUES = 100_000_000  # draws times entries, beyond which quantiles and LOO thin the draws
FEWEST_DRAWS = 1000  # after such thinning
MAX_ENTRIES = 2_000_000  # of a site, for quantiles and LOO
_SUMMED = "A result whose discrete sites were summed out over a scan keeps only a factor."


@dataclass(frozen=True, eq=False)
class Sampled:
    """The `Solution` that `nuts` and `fit` return."""

    call: Call
    chains: Chains
    log_evidence: float | None = None
    log_evidence_error: float | None = None
    _moments: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, init=False)

    @property
    def latent(self) -> tuple[str, ...]:
        return self.call.named("latent")

    @property
    def deterministic(self) -> tuple[str, ...]:
        return self.call.named("deterministic")

    def mean(self, site: str) -> np.ndarray:
        return self._mean_and_std(site)[0]

    def std(self, site: str) -> np.ndarray:
        return self._mean_and_std(site)[1]

    def cov(self, sites: Sequence[str], entries: np.ndarray | None = None) -> np.ndarray:
        size = replay.size_of(self.call, sites) if entries is None else len(entries)
        replay.require_room(size, size, "Take the covariance of some entries of .sample().")
        draws = self._draws(sites)
        values = draws | replay.replay(self.call, draws, [s for s in sites if s not in draws])
        joined = np.hstack([values[site].reshape(len(values[site]), -1) for site in sites])
        joined = joined if entries is None else joined[:, entries]
        return np.atleast_2d(np.cov(joined - 1.0 * joined[0], rowvar=False))

    def marginal(self, site: str) -> None:
        return None

    def sample(self, n: int, seed: int) -> dict[str, np.ndarray]:
        return self.picked(n, seed)

    def picked(self, n: int, seed: int, also: Sequence[str] = ()) -> dict[str, np.ndarray]:
        """Random draws of the latent sites, and of those in `also` that the chains hold.

        They repeat only if `n` exceeds the number of draws in the chains.
        """
        replay.require_room(n, replay.size_of(self.call, self.latent), "Ask for fewer draws.")
        draws = self._draws(also)
        order = np.random.default_rng(seed).permutation(len(draws[self.latent[0]]))
        return {site: values[np.resize(order, n)] for site, values in draws.items()}

    def draws(self, chains: int = 4, length: int = 1000, seed: int = 0) -> dict[str, np.ndarray]:
        return {site: self.chains.draws[site] for site in self.latent}

    def predict(self, call: Call, batches: Batches | None = None) -> Predictive:
        if batches is not None:
            call = batches.for_prediction(call)
            call.require_finite(excuse_missing=False)
            at = {site: draws[0] for site, draws in self.sample(1, 0).items()}
            batches.check(call, predicting=True, at=at)
        return _FromDraws(self, call, self._draws())

    def leave_one_out(self, call: Call) -> LeaveOneOut:
        return self._leave_one_out if call is self.call else _psis(call, self._draws())

    @cached_property
    def _leave_one_out(self) -> LeaveOneOut:
        return _psis(self.call, self._draws())

    def _draws(self, also: Sequence[str] = ()) -> dict[str, np.ndarray]:
        """The latent sites, and those of `also` that are stored, with the chains joined."""
        stored = self.chains.draws
        sites = [*self.latent, *(site for site in also if site in stored)]
        return {
            k: stored[k].reshape(prod(stored[k].shape[:2]), *stored[k].shape[2:]) for k in sites
        }

    def _mean_and_std(self, site: str) -> tuple[np.ndarray, np.ndarray]:
        if site not in self._moments:
            draws = self._draws([site])
            if site in draws:
                origin = draws[site][0].astype(float)  # a sum of values far from zero loses digits
                shifted = draws[site] - origin
                mean = shifted.mean(0)
                shifted -= mean
                squares = np.einsum("i...,i...->...", shifted, shifted)
                self._moments[site] = origin + mean, np.sqrt(squares / (len(shifted) - 1))
            else:
                self._moments[site] = predictive_moments(self.call, draws, site)
        return self._moments[site]


class _FromDraws:
    """A predictive distribution that runs the model at each draw."""

    def __init__(self, solution: Sampled, call: Call, draws: Draws) -> None:
        for site in call.named("latent"):
            if site in draws and call.sites[site].shape != draws[site].shape[1:]:
                raise ValueError(
                    f"the latent site {site!r} has shape {call.sites[site].shape} on these "
                    f"arguments and had {draws[site].shape[1:]} in the fit. Keep its size fixed, "
                    "or fit with the new rows included and NaN for their observations."
                )
        known = set(draws) - set(call.named("observed"))
        self.sites = [
            k for k, site in call.sites.items() if site.kind != "factor" and k not in known
        ]
        if not self.sites:
            raise ValueError(f"the model has no site to predict. {_SUMMED}")
        self._solution, self._call, self._draws = solution, call, draws
        self._moments = cache(partial(predictive_moments, call, draws))

    def mean(self, site: str) -> np.ndarray:
        return self._moments(site)[0]

    def std(self, site: str) -> np.ndarray:
        return self._moments(site)[1]

    def quantiles(self, site: str, levels: np.ndarray) -> np.ndarray:
        return _quantiles(self._call, self._draws, site, levels)

    def sample(self, n: int, seed: int) -> dict[str, np.ndarray]:
        return replay.simulate(self._call, self._solution.sample(n, seed), seed, self.sites)


def predictive_moments(call: Call, draws: Draws, site: str) -> tuple[np.ndarray, np.ndarray]:
    """The mean and sd of a site over draws, with its own noise added exactly where possible."""
    runner = Replayer(call, draws, lambda trace, key: replay.moments(trace[site], key))
    origin: Any = None
    total = squares = noise = np.zeros(())
    for means, variances in runner.batches(0):
        origin = means[0].astype(float) if origin is None else origin  # keeps the digits
        shifted = means - origin
        total, noise = total + shifted.sum(0), noise + variances.sum(0)
        squares = squares + np.einsum("i...,i...->...", shifted, shifted)
    spread = np.maximum(squares - total**2 / runner.n, 0) / max(runner.n - 1, 1)
    return origin + total / runner.n, np.sqrt(spread + noise / runner.n)


def loo_draws(total: int, entries: int) -> np.ndarray:
    """Which of the draws are used on a site of so many entries."""
    count = min(total, max(FEWEST_DRAWS, FULL_VALUES // max(entries, 1)))
    return np.arange(count) * total // count


def _by_blocks(call: Call, draws: Draws, function: Any, entries: np.ndarray) -> Iterator[Any]:
    """Arrays of (draw, entry) from `function(trace, key, n)`, for a few entries at a time."""
    if len(entries) > MAX_ENTRIES:
        raise ValueError(
            f"a site has {len(entries):,} entries, and quantiles and LOO from draws stop at "
            f"{MAX_ENTRIES:,}. Use a part of the rows."
        )
    used = loo_draws(len(next(iter(draws.values()))), len(entries))
    count = -(-len(entries) * len(used) // BLOCK_VALUES)
    blocks = np.resize(entries, (count, -(-len(entries) // count)))

    def block(trace: Trace, key: jax.Array, index: jax.Array) -> Any:
        return jax.tree.map(lambda x: jnp.ravel(x)[index], function(trace, key, len(used)))

    runner = Replayer(call, {k: x[used] for k, x in draws.items()}, block, extra=(blocks[0],))
    for number, index in enumerate(blocks):
        left = len(entries) - number * len(index)
        yield jax.tree.map(lambda x, left=left: x[:, :left], runner.gather(0, index))


def _quantiles(call: Call, draws: Draws, site: str, levels: np.ndarray) -> np.ndarray:
    shape = call.sites[site].shape
    if not prod(shape):
        return np.empty((len(levels), *shape))
    entries = np.arange(prod(shape))
    blocks = _by_blocks(call, draws, lambda trace, key, _: replay.redraw(trace[site], key), entries)
    # Sorting contiguous rows is several times faster than NumPy's selection along a column.
    found = [np.quantile(np.sort(x.T.copy()), levels, axis=1, overwrite_input=True) for x in blocks]
    return np.hstack(found).reshape(len(levels), *shape)


def _psis(call: Call, draws: Draws) -> LeaveOneOut:
    names, positions, values = [], [], []
    for site in call.named("observed"):
        entries = np.flatnonzero(replay.present(call, site))
        if not len(entries):
            continue

        def terms(trace: Trace, key: jax.Array, n: int, site: str = site) -> Any:
            return given_the_rest(call, trace, site, partial(_probability_below, key=key, n=n))

        values += [leave_one_out(*block) for block in _by_blocks(call, draws, terms, entries)]
        names.append(np.full(len(entries), site))
        positions.append(entries)
    if not names:
        raise ValueError(
            f"the model has no observation to leave out; pass its data with obs=. {_SUMMED}"
        )
    return LeaveOneOut(np.concatenate(names), np.concatenate(positions), *np.hstack(values))


def _probability_below(site: dict[str, Any], key: jax.Array, n: int) -> Any:
    """P(Y < y) at one draw, or an indicator whose mean over `n` draws is a uniform rank."""
    base, shape = unwrap(site["fn"])[0], replay.pointwise(site).batch_shape
    if base.event_dim:
        return jnp.full(shape, np.nan)
    if type(base) is dist.Normal:
        return jnp.broadcast_to(base.cdf(site["value"]), shape)
    ties, jitter = np.random.default_rng(0).random((2, *shape))
    fresh = replay.redraw(site, key)
    return (n * ((fresh < site["value"]) + ties * (fresh == site["value"])) + jitter) / (n + 1)
