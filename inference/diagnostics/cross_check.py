"""Check a result against NUTS on the user's own model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpyro.distributions import constraints
from numpyro.infer import MCMC

from ..model.call import Call, float64, messages
from ..model.discrete import summed_out
from ..model.labels import entry_labels
from ..model.missing import unwrap
from ..model.replay import MAX_VALUES, Draws, require_room, size_of
from ..posteriors.fitted import Fitted
from ..posteriors.solution import Solution
from ..samplers.chains import Chains
from ..samplers.convergence import MIN_ESS
from ..samplers.funnels import without_funnels
from ..samplers.nuts import Sampler, require_run
from ..samplers.scouts import Cloud, Missed, missed_mode
from .check import Check
from .verdict import Verdict, judge

DRAWS = 1000  # in each chain: four such chains can just resolve the verdict's tolerances
WARMUP = 500  # enough, because the sampler starts whitened
_APART = 2.0  # a remoteness that the tails of one mode seldom reach
_ACCEPT = 0.8  # NumPyro's own target for the acceptance rate
# An inconclusive run is repeated with these lengths, and after divergences with these targets.
_REPEATS = [(4 * DRAWS, 0.95), (16 * DRAWS, 0.99)]
_RARE = 0.001  # a share of divergences that is not worth the shorter steps
_COSTLY_STEPS = 100  # leapfrog steps a transition, at which the longest run takes many minutes
_THINNED = 1000  # draws of a chain, which are plenty to whiten by and to outline a mode
# A closed form gives each of four reference chains the most draws that fit in this many values,
# but always more than the chains that it is compared with, so that their error dominates.
_REFERENCE_VALUES, _REFERENCE_DRAWS = 5_000_000, (1500, 5000)


def check_posterior(
    result: Fitted,
    samples: Any,
    *,
    seed: int,
    draws: int | None,
    chains: int,
    progress: bool | None,
    args: tuple,
    kwargs: Mapping[str, Any] | None,
) -> Check:
    """The verdict on a posterior. The arguments are those of `cross_check`."""
    solution, size = result.solution, size_of(result.layout, result.solution.latent)
    needs_rows = args or kwargs or result.has_rows
    if samples is None and not needs_rows:
        raise ValueError(
            "a posterior from update or Dask does not keep its rows, and NUTS needs them. "
            "Pass them again, as in cross_check(post, args=(X, y))."
        )
    call = result.fitted_call(*args, **(kwargs or {})) if needs_rows else result.layout
    # NUTS moves the continuous sites, and any discrete ones follow from those.
    latent = tuple(site for site in solution.latent if not call.sites[site].discrete)
    named, call = call, summed_out(call) if needs_rows else call
    if samples is None:
        require_run(DRAWS if draws is None else draws, chains, size)
    else:
        samples = read_samples(samples, {site: call.sites[site].shape for site in latent})
    reference = _reference(solution, size, seed)
    joined, labels = join(reference, latent), entry_labels(named, latent)
    known = {"implied": _implied(named, latent)} if samples is None else {}
    if solution.chains is None:
        for name, values in [("mean", result.mean), ("sd", result.std)]:
            known[name] = np.concatenate([np.ravel(values[site]) for site in latent])

    def check(found: Chains) -> Check:
        diverged = int(np.sum(found.stats.get("diverging", 0)))
        verdict = judge(join(found.draws, latent), joined, labels, divergences=diverged, **known)
        return Check(*verdict, result, found, named if needs_rows else None)

    if samples is not None:
        return check(samples)
    return check_by_sampling(
        sampler_near(call, reference),
        call,
        check,
        seed=seed,
        draws=draws,
        chains=chains,
        progress=progress,
        sweeps=solution.chains is not None,
    )


def _implied(call: Call, sites: tuple[str, ...]) -> np.ndarray:
    """Which entries are the diagonal of a correlation's Cholesky factor, which its rows fix."""
    trace, parts = messages(call), []
    for site in sites:
        shape, support = call.sites[site].shape, unwrap(trace[site]["fn"])[0].support
        marks = support is constraints.corr_cholesky and np.eye(shape[-1], dtype=bool)
        parts.append(np.broadcast_to(marks, shape).ravel())
    return np.concatenate(parts)


def sampler_near(call: Call, reference: Draws) -> Sampler:
    """NUTS on the user's model, whitened by the result's draws."""
    near = _thinned(reference)
    model = without_funnels(call, near)
    with float64(call):
        return Sampler(model, warmup=WARMUP, near=near)


def check_by_sampling(
    sampler: Sampler,
    call: Call,
    check: Callable[[Chains], Check],
    *,
    seed: int,
    draws: int | None,
    chains: int,
    progress: bool | None,
    sweeps: bool,
) -> Check:
    """Judge chains that start near the result, and send out others that know nothing of it."""
    # These seeds are not the ones that a backend uses for the same `seed`.
    seeds = iter(np.random.default_rng([seed, 1]).integers(2**31, size=7).tolist())

    def run(length: int, accept: float) -> tuple[Chains, Check]:
        found = sampler.run(next(seeds), length, chains, accept=accept, progress=progress)
        outcome = check(found)
        starts = _unvisited(sampler, call, found) if outcome.verdict == "disagree" else None
        if starts is None:
            return found, outcome
        # The chains may all have stayed in one of several modes that the result rightly has.
        found = sampler.run(
            next(seeds), length, max(chains, 2), accept=accept, progress=progress, starts=starts
        )
        return found, check(found)

    found, outcome = run(draws or DRAWS, _ACCEPT)
    if outcome.verdict == "disagree":
        return outcome
    points = _points(sampler, call, found)
    heights = _thinned({"lp": found.stats["lp"]})["lp"].reshape(points.shape[:2])
    missed = missed_mode(sampler, call, points, heights, next(seeds), sweeps)
    if missed is not None:
        verdict: Verdict = "disagree" if missed.certain else "inconclusive"
        return replace(outcome, verdict=verdict, reason=_describe(missed, sampler))
    for attempt, (longer, accept) in enumerate(_REPEATS if draws is None else []):
        table = outcome.table
        # No run mends the result's own draws, and one four times as long gives four times the ESS.
        own, theirs = table["ess"].min(), table["result_ess"].min()
        spent = (
            own < MIN_ESS / 4 or own > 2 * theirs or found.stats["n_steps"].mean() > _COSTLY_STEPS
        )
        hopeless = theirs < MIN_ESS or (attempt > 0 and spent)
        if (
            outcome.verdict != "inconclusive"
            or hopeless
            or longer * chains * len(table) > MAX_VALUES
        ):
            break
        found, outcome = run(longer, accept if found.stats["diverging"].mean() > _RARE else _ACCEPT)
    return outcome


def _thinned(chains: Draws) -> dict[str, np.ndarray]:
    """Up to `_THINNED` draws of each chain, joined."""
    return {site: np.concatenate(x[:, :: -(-x.shape[1] // _THINNED)]) for site, x in chains.items()}


def _points(sampler: Sampler, call: Call, found: Chains) -> np.ndarray:
    """The thinned chains in unconstrained coordinates, as (chain, draw, size)."""
    with float64(call):
        points = sampler.unconstrain(_thinned(found.draws))
    return points.reshape(len(found.stats["lp"]), -1, sampler.size)


def _unvisited(sampler: Sampler, call: Call, found: Chains) -> np.ndarray | None:
    """The result's draw furthest from the chains and one of theirs, if it is clearly apart."""
    assert sampler.near is not None
    points = np.concatenate(_points(sampler, call, found))
    near = sampler.near[np.isfinite(sampler.near).all(1)]
    remoteness = Cloud(points).remoteness(near)
    return np.array([near[remoteness.argmax()], points[-1]]) if remoteness.max() > _APART else None


def _describe(missed: Missed, sampler: Sampler) -> str:
    assert sampler.near is not None
    sizes = [int(np.prod(shape)) for shape in sampler.shapes.values()]
    gaps = np.abs(missed.point - np.nanmedian(sampler.near, 0)) / np.nanstd(sampler.near, 0)
    site = np.repeat(list(sampler.shapes), sizes)[np.nan_to_num(gaps).argmax()]
    power = missed.log_ratio / np.log(10)
    times = f"{10**power:.2g}" if abs(power) < 3 else f"10^{power:.0f}"
    return (
        "A chain that started independently of the result settled in a mode that the result lacks, "
        f"at other values of {str(site)!r}. It has roughly {times} times the mass of the result's "
        f"mode{'' if missed.certain else ', which may or may not be enough to matter'}."
    )


def _reference(solution: Solution, size: int, seed: int) -> Draws:
    """The result's own draws, as chains."""
    length = int(np.clip(_REFERENCE_VALUES // size, *_REFERENCE_DRAWS))
    if solution.chains is None:
        require_room(4 * length, size, "Check the model on a part of the data.")
    return solution.draws(4, length, int(np.random.default_rng([seed, 2]).integers(2**31)))


def join(draws: Draws, sites: tuple[str, ...]) -> np.ndarray:
    """The sites side by side, as (chain, draw, parameter)."""
    return np.concatenate([draws[site].reshape(*draws[site].shape[:2], -1) for site in sites], -1)


def read_samples(samples: Any, shapes: Mapping[str, tuple[int, ...]]) -> Chains:
    """A user's MCMC, DataTree or dict as chains of the sites that have the given shapes."""
    stats: Mapping[str, Any] = {}
    if isinstance(samples, MCMC):
        extra = samples.get_extra_fields(group_by_chain=True)
        stats = {name: extra[name] for name in ["diverging"] if name in extra}
        samples = samples.get_samples(group_by_chain=True)
    elif hasattr(samples, "posterior"):
        from .datatree import tree_name

        if hasattr(samples, "sample_stats") and "diverging" in samples.sample_stats:
            stats = {"diverging": samples.sample_stats["diverging"].transpose("chain", "draw")}
        stored = samples.posterior.data_vars
        samples = {
            site: stored[tree_name(site)].transpose("chain", "draw", ...)
            for site in shapes
            if tree_name(site) in stored
        }
    elif not isinstance(samples, Mapping):
        raise TypeError(
            f"samples is a {type(samples).__name__}; pass an MCMC, a DataTree, or a dict of arrays "
            "of shape (chain, draw, ...)"
        )
    found: dict[str, np.ndarray] = {}
    for site, shape in shapes.items():
        if site not in samples:
            raise ValueError(f"samples has no site {site!r}; it needs all of {list(shapes)}")
        values = found[site] = np.array(samples[site])
        leading = next(iter(found.values())).shape[:2]
        if values.ndim != len(shape) + 2 or values.shape != leading + shape or 0 in leading:
            raise ValueError(
                f"samples[{site!r}] has shape {values.shape}, and needs (chain, draw) + {shape} "
                "with the same draws for every site. Use get_samples(group_by_chain=True)."
            )
        if not np.isfinite(values).all():
            chain, draw = np.argwhere(~np.isfinite(values))[0, :2]
            raise ValueError(f"samples[{site!r}] is not finite in chain {chain}, draw {draw}")
    return Chains(found, {name: np.asarray(x) for name, x in stats.items()})
