"""NumPyro's NUTS kernel, compiled once and run on a thread for each core."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral
from threading import Event
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer import init_to_uniform
from numpyro.infer.hmc import hmc
from numpyro.infer.util import ParamInfo, constrain_fn, potential_energy, unconstrain_fn
from tqdm.auto import tqdm

from ..diagnostics.convergence import by_parameter, r_hat
from ..reading.batches import Batches
from ..reading.call import float64
from ..reading.fingerprint import watch
from ..reading.prepare import prepare
from ..reading.program import evaluate
from ..results.compiled import compile_with_data
from ..results.posterior import Posterior
from ..results.replay import Draws, require_room, size_of
from ..results.sampled import Sampled
from ..results.solution import Chains

STRIDE = 25  # transitions between two looks at the progress bar and at an interrupt
MAX_DENSE = 500  # parameters, for a dense preconditioner


def nuts(
    model: Callable[..., Any],
    /,
    *args: Any,
    seed: int = 0,
    draws: int = 1000,
    chains: int = 4,
    progress: bool | None = None,
    **kwargs: Any,
) -> Posterior:
    """Sample the untouched model with NUTS, in float64, and warn if the chains did not mix.

    `draws` counts each chain's draws after 1,000 of warm-up. By default a progress bar appears
    once the run has taken five seconds.
    """
    call = prepare(model, args, kwargs)
    require_run(draws, chains, size_of(call, call.named("latent")))
    with float64(call):
        sampler = Sampler(call.run)
    try:
        found = sampler.run(seed, draws, chains, progress=progress)
    except NoStartError:
        call.require_finite()
        raise
    warn_if_unmixed(found)
    watch(call, {site: x[0, -1] for site, x in found.draws.items()})
    return Posterior(Sampled(call, found), Batches(call), "nuts")


class NoStartError(ValueError):
    """The density or its gradient is not finite wherever a chain was started."""


class Sampler:
    """A compiled sampler of a model without arguments, which can be run again and again.

    `near` holds rough posterior draws of every latent site, each of shape (n, ...). The sampler
    then moves in coordinates that whiten them, and starts from twice their spread. That changes
    how fast the chains mix and not what they converge to.
    """

    def __init__(
        self,
        model: Callable[[], Any],
        *,
        warmup: int = 1000,
        dense_mass: bool = False,
        near: Draws | None = None,
    ) -> None:
        self._model = lambda: handlers.seed(model, 0)()
        self._warmup, self._dense_mass = warmup, dense_mass
        with jax.enable_x64(True):
            self._shapes, self._values = _free_shapes(model)
            self._size = sum(int(np.prod(shape)) for shape in self._shapes.values())
            self._near = None if near is None else self._unconstrain(near)
        self._centre, self._factor = _whitening(self._near, self._size)
        self._start = compile_with_data(self._first_state, np.zeros(self._size), 0, effort=0)
        self._advance = compile_with_data(self._stride, self._start(np.zeros(self._size), 0), 0.8)

    def run(
        self,
        seed: int,
        draws: int,
        chains: int,
        *,
        accept: float = 0.8,
        progress: bool | None = None,
    ) -> Chains:
        """Warm up and sample the latent sites. `accept` is the target acceptance rate."""
        require_run(draws, chains, self._values)
        total = -(-(self._warmup + draws) // STRIDE) * STRIDE
        generators = np.random.default_rng(seed).spawn(chains)
        stopped = Event()
        states = [self._begin(generator) for generator in generators]

        def chain(state: Any) -> Any:
            kept = []
            for done in range(0, total, STRIDE):
                if stopped.is_set():
                    return None
                state, output = self._advance(state, float(accept))
                rows = slice(max(self._warmup - done, 0), self._warmup + draws - done)
                kept.append(jax.tree.map(lambda x, rows=rows: x[rows].copy(), output))
                bar.update(STRIDE)
            return jax.tree.map(lambda *parts: np.concatenate(parts), *kept)

        delay = 0 if progress else 5
        with (
            tqdm(total=total * chains, desc="NUTS", delay=delay, disable=progress is False) as bar,
            ThreadPoolExecutor(min(chains, os.cpu_count() or 1)) as pool,
        ):
            try:
                results = list(pool.map(chain, states))
            finally:
                stopped.set()
        values, stats = jax.tree.map(lambda *parts: np.stack(parts), *results)
        return Chains({site: values[site] for site in self._shapes}, stats)

    def _begin(self, generator: np.random.Generator) -> Any:
        """A state with a finite density and gradient."""
        for attempt in range(100):
            if self._near is not None:
                position = (1 + 0.5**attempt) * self._whiten(generator.choice(self._near))
            else:
                position = generator.uniform(-2, 2, self._size)
            state = self._start(position, int(generator.integers(2**31)))
            if np.isfinite(state.potential_energy) and np.isfinite(state.z_grad).all():
                return state
        raise NoStartError(
            "the model's log density or its gradient is not finite at any starting point. Look "
            "for an observation outside its distribution's support, or a scale of zero or less."
        )

    def _whiten(self, free: np.ndarray) -> np.ndarray:
        if self._factor.ndim == 1:
            return (free - self._centre) / self._factor
        return np.linalg.solve(self._factor, free - self._centre)

    def _unconstrain(self, values: Draws) -> np.ndarray:
        def one(point: Draws) -> jax.Array:
            free = unconstrain_fn(self._model, (), {}, point)
            return jnp.concatenate([jnp.ravel(free[site]) for site in self._shapes])

        given = {site: np.array(values[site], dtype=np.float64) for site in self._shapes}
        return evaluate(jax.vmap(one), given)

    def _free(self, position: jax.Array) -> dict[str, jax.Array]:
        step = self._factor * position if self._factor.ndim == 1 else self._factor @ position
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self._shapes.values()])
        parts = jnp.split(self._centre + step, ends[:-1])
        return {k: x.reshape(s) for (k, s), x in zip(self._shapes.items(), parts, strict=True)}

    def _kernel(self, start: Any, accept: Any, key: jax.Array) -> tuple[Any, Callable[..., Any]]:
        begin, step = hmc(lambda u: potential_energy(self._model, (), {}, self._free(u)))
        state = begin(
            start,
            self._warmup,
            dense_mass=self._dense_mass,
            target_accept_prob=accept,
            trajectory_length=None,
            rng_key=key,
        )
        return state, step

    def _first_state(self, position: jax.Array, seed: jax.Array) -> Any:
        return self._kernel(position, 0.8, jax.random.PRNGKey(seed))[0]

    def _stride(self, state: Any, accept: jax.Array) -> Any:
        start = ParamInfo(state.z, state.potential_energy, state.z_grad)
        _, step = self._kernel(start, accept, state.rng_key)

        def transition(state: Any, _: None) -> Any:
            state = step(state)
            stats = {
                "diverging": state.diverging,
                "energy": state.energy,
                "lp": -state.potential_energy,
                "n_steps": state.num_steps,
                "acceptance_rate": state.accept_prob,
                "step_size": state.adapt_state.step_size,
            }
            return state, (constrain_fn(self._model, (), {}, self._free(state.z)), stats)

        return jax.lax.scan(transition, state, length=STRIDE)


def require_run(draws: int, chains: int, size: int) -> None:
    """Refuse a run that makes no sense, or whose draws would not fit in memory."""
    for name, count in [("draws", draws), ("chains", chains)]:
        if not isinstance(count, Integral) or count < 1:
            raise ValueError(f"{name} is {count!r}; give a positive integer")
    require_room(draws * chains, size, "Ask for fewer draws, or use a part of the data.")


def warn_if_unmixed(chains: Chains) -> None:
    """Warn about chains that are plainly not draws from the posterior."""
    diverged = float(np.mean(chains.stats.get("diverging", 0)))
    faults = [f"{diverged:.0%} of the transitions diverged"] if diverged > 0.01 else []
    for site, values in chains.draws.items():
        worst = np.nan_to_num(r_hat(by_parameter(values))).max(initial=0)
        if worst > 1.1:
            faults.append(f"R-hat of {site!r} is {worst:.3g}")
    if faults:
        advice = "Read .summary(), and reparameterise the model or ask for more draws."
        warnings.warn(f"NUTS did not mix: {'; '.join(faults[:4])}. {advice}", stacklevel=3)


def _free_shapes(model: Callable[[], Any]) -> tuple[dict[str, tuple[int, ...]], int]:
    """The unconstrained shape of each latent site, and the number of values in one draw."""
    shapes, sizes = {}, []

    def start(site: dict[str, Any]) -> Any:
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ValueError(
                f"the plate {site['name']!r} is subsampled, and NUTS needs all the data. "
                "Remove subsample_size."
            )
        if site["type"] == "sample" and not site["is_observed"] and site["fn"].support.is_discrete:
            raise ValueError(
                f"the latent site {site['name']!r} is discrete, and NUTS needs gradients. "
                "Sum it out, for example with a Mixture distribution, or pass its observed values."
            )
        return init_to_uniform(site)

    def visit() -> None:
        started = handlers.substitute(handlers.seed(model, 0), substitute_fn=start)
        for name, site in handlers.trace(started).get_trace().items():
            if site["type"] == "sample" and not site["is_observed"]:
                shapes[name] = biject_to(site["fn"].support).inverse_shape(site["value"].shape)
                sizes.append(site["value"].size)

    jax.eval_shape(visit)
    if not shapes:
        raise ValueError("the model has no latent site, so there is nothing to sample")
    return shapes, sum(sizes)


def _whitening(free: np.ndarray | None, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The centre and a square root of the covariance, or of its diagonal, of rough draws."""
    if free is None:
        return np.zeros(size), np.ones(size)
    free = free[np.isfinite(free).all(1)]  # a draw on the edge of its support has no place here
    centre, scale = free.mean(0), free.std(0)
    scale = np.where(scale > 0, scale, 1.0)
    if size > min(MAX_DENSE, len(free) // 4):
        return centre, scale
    _, spread, axes = np.linalg.svd((free - centre) / scale / np.sqrt(len(free)), False)
    return centre, scale[:, None] * axes.T * np.maximum(spread, 1e-12)
