"""NumPyro's NUTS kernel, compiled once and run on a thread for each core."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from threading import Event
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.infer.hmc import hmc
from numpyro.infer.util import ParamInfo

from ..errors import require_counts, warn
from ..model.call import Call, float64
from ..model.indices import require_valid_indices
from ..model.replay import Draws, require_room, size_of
from ..tracing.compiled import compile_with_data
from .chains import Chains
from .convergence import by_parameter, r_hat
from .progress import progress_bar
from .unconstrained import Unconstrained

STRIDE = 25  # transitions between two looks at the progress bar and at an interrupt
MAX_DENSE = 500  # parameters, for a dense preconditioner
_UNLIMITED = 2**30  # leapfrog steps, far more than a stride can take
_DEPTH = 10  # doublings of a trajectory, as in NumPyro
_STARTS = 100  # tried for a finite density, as NumPyro does
MAX_DIVERGED = 0.01  # of the transitions; a few more than this already bias the draws
UNMIXED_R_HAT = 1.1  # Gelman and Rubin's limit, past which the chains plainly disagree


def run_untouched(
    call: Call, seed: int, draws: int, chains: int, progress: bool | None
) -> tuple[Sampler, Chains]:
    require_valid_indices(call, always=True)
    require_run(draws, chains, size_of(call, call.named("latent")))
    with float64(call):
        sampler = Sampler(call.run)
    try:
        return sampler, sampler.run(seed, draws, chains, progress=progress)
    except NoStartError:
        call.require_finite()
        raise


class NoStartError(ValueError):
    """The density or its gradient is not finite wherever a chain was started."""


class Frame(NamedTuple):
    """Coordinates in which an unconstrained point is centre + factor · position."""

    centre: Any
    factor: Any  # a matrix, or the diagonal of one

    @staticmethod
    def whitening(points: np.ndarray) -> Frame:
        """The mean and a square root of the covariance, or of its diagonal, of rough draws."""
        points = points[np.isfinite(points).all(1)]  # not those on the edge of their support
        centre, scale = points.mean(0), points.std(0)
        scale = np.where(scale > 0, scale, 1.0)
        if len(centre) > min(MAX_DENSE, len(points) // 4):
            return Frame(centre, scale)
        _, spread, axes = np.linalg.svd((points - centre) / scale / np.sqrt(len(points)), False)
        return Frame(centre, scale[:, None] * axes.T * np.maximum(spread, 1e-12))

    def points(self, positions: Any) -> Any:
        diagonal = self.factor.ndim == 1
        return self.centre + (positions * self.factor if diagonal else positions @ self.factor.T)

    def positions(self, points: np.ndarray) -> np.ndarray:
        if self.factor.ndim == 1:
            return (points - self.centre) / self.factor
        return np.linalg.solve(self.factor, (points - self.centre).T).T

    def plain(self) -> Frame:
        """The model's own coordinates, in the same shapes, so that nothing is compiled again."""
        ones = np.ones(len(self.centre))
        return Frame(np.zeros(len(ones)), ones if self.factor.ndim == 1 else np.diag(ones))


class Sampler(Unconstrained):
    """A compiled sampler of a model without arguments, which can be run again and again.

    `near` holds rough posterior draws of every latent site, each of shape (n, ...). The sampler
    then moves in coordinates that whiten them, and starts from twice their spread. That changes
    how fast the chains mix, and which mode they are likely to stay in.
    """

    def __init__(
        self,
        model: Callable[[], Any],
        *,
        warmup: int = 1000,
        warmup_depth: int = _DEPTH,
        near: Draws | None = None,
    ) -> None:
        super().__init__(model)
        self.warmup, self._warmup_depth = warmup, warmup_depth
        with jax.enable_x64(True):
            self.near = None if near is None else self.unconstrain(near)
        origin = np.zeros(self.size)
        frame = Frame(origin, origin + 1) if self.near is None else Frame.whitening(self.near)
        self.frame = frame
        self._start = compile_with_data(self._first_state, frame, origin, 0, effort=0)
        state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self._start.shapes)
        self._advance = compile_with_data(self._stride, frame, state, 0.8, _UNLIMITED)

    def run(
        self,
        seed: int,
        draws: int,
        chains: int,
        *,
        accept: float = 0.8,
        progress: bool | None = None,
        starts: np.ndarray | None = None,
    ) -> Chains:
        """Warm up and sample the latent sites.

        `accept` is the target acceptance rate, and `starts` holds points for the first chains.
        """
        require_run(draws, chains, self.values_in_a_draw)
        total = -(-(self.warmup + draws) // STRIDE) * STRIDE
        generators = np.random.default_rng(seed).spawn(chains)
        stopped = Event()
        given = [] if starts is None else list(starts[:chains])
        states = [self._begin(*pair) for pair in zip_longest(generators, given)]

        def chain(state: Any) -> Any:
            kept = []
            for done in range(0, total, STRIDE):
                if stopped.is_set():
                    return None
                state, (_, *output) = self._advance(self.frame, state, float(accept), _UNLIMITED)
                rows = slice(max(self.warmup - done, 0), self.warmup + draws - done)
                kept.append(jax.tree.map(lambda x, rows=rows: x[rows].copy(), output))
                bar.update(STRIDE)
            return jax.tree.map(lambda *parts: np.concatenate(parts), *kept)

        with (
            progress_bar(total=total * chains, desc="NUTS", progress=progress) as bar,
            ThreadPoolExecutor(min(chains, os.cpu_count() or 1)) as pool,
        ):
            try:
                results = list(pool.map(chain, states))
            finally:
                stopped.set()
        values, stats = jax.tree.map(lambda *parts: np.stack(parts), *results)
        return Chains({site: values[site] for site in self.shapes}, stats)

    def walk(
        self, frame: Frame, point: np.ndarray, seed: int, steps: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """One chain's points, log densities and divergences, by strides, with its warm-up.

        It ends after about `steps` leapfrog steps, or at once if it cannot start at the point.
        """
        state = self._start(frame, frame.positions(point), seed)
        while steps > 0 and _can_move(state):
            state, (positions, _, stats) = self._advance(frame, state, 0.8, steps)
            steps -= int(stats["n_steps"].sum())
            made = stats["n_steps"] > 0
            yield frame.points(positions[made]), stats["lp"][made], stats["diverging"][made]

    def _begin(self, generator: np.random.Generator, point: np.ndarray | None) -> Any:
        """A state with a finite density and gradient, at the point if it has them."""
        for attempt in range(_STARTS):
            if point is not None and not attempt:
                position = self.frame.positions(point)
            elif self.near is not None:
                position = (1 + 0.5**attempt) * self.frame.positions(generator.choice(self.near))
            else:
                position = generator.uniform(-2, 2, self.size)
            state = self._start(self.frame, position, int(generator.integers(2**31)))
            if _can_move(state):
                return state
        raise NoStartError(
            "the model's log density or its gradient is not finite at any starting point. Look "
            "for an observation outside its distribution's support, or a scale of zero or less."
        )

    def _kernel(
        self, frame: Frame, start: Any, accept: Any, key: jax.Array
    ) -> tuple[Any, Callable[..., Any]]:
        begin, step = hmc(lambda position: -self.log_density(frame.points(position)))
        state = begin(
            start,
            self.warmup,
            target_accept_prob=accept,
            trajectory_length=None,
            max_tree_depth=(self._warmup_depth, _DEPTH),
            rng_key=key,
        )
        return state, step

    def _first_state(self, frame: Frame, position: jax.Array, seed: jax.Array) -> Any:
        return self._kernel(frame, position, 0.8, jax.random.PRNGKey(seed))[0]

    def _stride(self, frame: Frame, state: Any, accept: jax.Array, steps: jax.Array) -> Any:
        """Some transitions. Those after `steps` leapfrog steps stay put, and count no steps."""
        start = ParamInfo(state.z, state.potential_energy, state.z_grad)
        _, step = self._kernel(frame, start, accept, state.rng_key)

        def transition(carry: Any, _: None) -> Any:
            state, left = carry
            state = jax.lax.cond(left > 0, step, lambda same: same, state)
            stats = {
                "diverging": state.diverging,
                "energy": state.energy,
                "lp": -state.potential_energy,
                "n_steps": state.num_steps * (left > 0),
                "acceptance_rate": state.accept_prob,
                "step_size": state.adapt_state.step_size,
            }
            values = self.constrain(frame.points(state.z))
            return (state, left - stats["n_steps"]), (state.z, values, stats)

        (state, _), output = jax.lax.scan(transition, (state, steps), length=STRIDE)
        return state, output


def _can_move(state: Any) -> bool:
    return bool(np.isfinite(state.potential_energy) and np.isfinite(state.z_grad).all())


def require_run(draws: int, chains: int, size: int) -> None:
    """Refuse a run that makes no sense, or whose draws would not fit in memory."""
    require_counts(draws=draws, chains=chains)
    require_room(draws * chains, size, "Ask for fewer draws, or use a part of the data.")


def warn_if_unmixed(chains: Chains) -> None:
    """Warn about chains that are plainly not draws from the posterior."""
    diverged = float(np.mean(chains.stats.get("diverging", 0)))
    faults = [f"{diverged:.0%} of the transitions diverged"] if diverged > MAX_DIVERGED else []
    for site, values in chains.draws.items():
        worst = np.nan_to_num(r_hat(by_parameter(values))).max(initial=0)
        if worst > UNMIXED_R_HAT:
            faults.append(f"R-hat of {site!r} is {worst:.3g}")
    if faults:
        advice = "Read .summary(), and reparameterise the model or ask for more draws."
        warn(f"NUTS did not mix: {'; '.join(faults[:4])}. {advice}")
