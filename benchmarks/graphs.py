"""Accuracy, calibration, speed and memory of graph learning.

python benchmarks/graphs.py [SECTION ...]
"""

import json
import sys
import time
import warnings
from functools import partial
from itertools import product
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from measure import SHARED, fresh, peak_mb, process_peak_mb, row, run_sections, seconds, table, warm
from numpyro.infer import MCMC, NUTS
from scipy import sparse
from scipy.spatial.distance import pdist, squareform

from ppl_inference import fit, learn_graph
from ppl_models import GraphNormal, graph_factor_analysis, log_degree, smooth_signals

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from graph_problems import (
    TUNED,
    across_blocks,
    cvxpy_alternation,
    f_measure,
    field,
    incidence,
    on_a_tree,
    real,
    signals_on,
    synthetic,
    with_gains,
    with_gaps,
)

MODELS = graph_factor_analysis, smooth_signals, log_degree
SEEDS = range(1000, 1050)  # the defaults were chosen on other graphs


def accuracy() -> None:
    """Edge F-measure, averaged over 50 graphs of each family."""

    def scores(model, rows=100, change=lambda signals, seed: signals, tuned=False):
        means = []
        for family, (alpha, beta, _) in TUNED.items():
            learn = partial(learn_graph, model, **({"alpha": alpha, "beta": beta} if tuned else {}))
            problems = ((seed, *synthetic(family, seed, rows)) for seed in SEEDS)
            means.append(np.mean([f_measure(learn(change(x, s)), w) for s, x, w in problems]))
        return [f"{mean:.3f}" for mean in (*means, np.mean(means))]

    def with_common_mode(signals, seed):
        return signals + 3 * np.random.default_rng(seed).standard_normal((len(signals), 1))

    table("learner", "signals", *TUNED, "mean")
    row("smooth_signals, α and β tuned on the truth", 100, *scores(smooth_signals, tuned=True))
    for model in MODELS:
        row(model.__name__, 100, *scores(model))
        row(
            model.__name__,
            "100, 10% missing",
            *scores(model, 100, lambda x, s: with_gaps(x, 0.1, s)),
        )
        row(model.__name__, "100, with a common mode", *scores(model, 100, with_common_mode))
        row(model.__name__, "1,000", *scores(model, 1000))
        row(model.__name__, "1,000, with gains and signs", *scores(model, 1000, with_gains))


def _independent_blocks(rows, seed):
    """Cases, each a list of blocks of columns that are independent of one another."""
    rng = np.random.default_rng(seed)
    noise = np.hsplit(rng.standard_normal((rows, 20)), 20)
    yield "noise", noise
    yield "one pair in noise", [on_a_tree(rng, rows, 2, 0.8 * (-1) ** seed), *noise[2:]]
    yield "four trees", [on_a_tree(rng, rows, 8, 0.6) for _ in range(4)]
    yield "two smooth fields", [field(12, rows, 2 * seed + part) for part in range(2)]
    yield "two of the protocol", [synthetic(family, seed, rows)[0] for family in list(TUNED)[:2]]
    for name in "irish_wind", "sachs", "eeg":
        signals = rng.permutation(real(SHARED / "graphs" / name)[0].to_numpy())[:rows]
        columns = rng.choice(signals.shape[1], 8)
        yield (
            f"{name}, shuffled columns",
            [signals, *(rng.permutation(signals[:, [i]]) for i in columns)],
        )


def independence() -> None:
    """Edges in 200 truly independent pairs, over ten seeds. A real set gives the rows it has."""
    counts, found = (100, 300, 2000, 20_000), {}
    for rows, seed in product(counts, SEEDS[:10]):
        for name, blocks in _independent_blocks(rows, seed):
            edges = learn_graph(graph_factor_analysis, np.hstack(blocks)).laplacian.toarray() < 0
            found.setdefault(name, []).append(200 * across_blocks(edges, blocks).mean())
    table("case", *(f"{rows:,} rows" for rows in counts))
    for name, rates in found.items():
        row(name, *np.reshape(rates, (len(counts), -1)).mean(axis=1))


def posterior() -> None:
    """The highest probability that `fit` gives an independent pair, and its time by rows."""
    run = partial(fit, graph_factor_analysis, draws=400, chains=2, progress=False)
    table("case", "100 rows", "20,000 rows")
    for cases in zip(*(_independent_blocks(rows, 0) for rows in (100, 20_000)), strict=True):
        if (name := cases[0][0]) in ("noise", "one pair in noise", "four trees") or "sachs" in name:
            highest = []
            for _, blocks in cases:
                blocks = blocks[: 2 if name == "four trees" else 10]
                pairs = run(np.hstack(blocks)).edges.sort_values(["source", "target"])
                highest.append(across_blocks(squareform(pairs.probability), blocks).max())
            row(name, *highest)
    signals = real(SHARED / "graphs" / "sachs")[0].sample(frac=1, random_state=0)
    table("rows of sachs", "s", "gradients a draw")
    for rows in 100, 1000, len(signals):
        start, post = time.perf_counter(), run(signals[:rows])
        row(rows, time.perf_counter() - start, post.solution.chains.stats["n_steps"].mean())


def intervals() -> None:
    """The coverage of the 90% intervals of `signals`, on 20 graphs of each family."""
    table("rows", *TUNED)
    for rows in 100, 1000:
        covered = []
        for family, seed in product(TUNED, SEEDS[:20]):
            rng = np.random.default_rng(seed)
            clean = signals_on(synthetic(family, seed)[1], rows, rng, noise=0)
            signals = clean + 0.5 * rng.standard_normal(clean.shape)
            guess = learn_graph(graph_factor_analysis, signals).denoise(signals)
            low, high = guess.interval(0.9)["signals"]
            covered.append(np.mean((low <= clean) & (clean <= high)))
        row(rows, *np.reshape(covered, (len(TUNED), -1)).mean(axis=1))


def degree() -> None:
    """The largest relative miss of `degree=k`."""
    problems = [synthetic(family, seed)[0] for family in TUNED for seed in SEEDS[:3]]
    problems += [real(SHARED / "graphs" / name)[0] for name in ("molene", "us_weather_2025")]
    degrees = 2, 3, 4, 6, 10
    table("learner", *(f"k = {k}" for k in degrees))
    for model in MODELS:
        found = [[learn_graph(model, x, degree=k) for x in problems] for k in degrees]
        means = np.array([[2 * len(f.edges) / len(f.nodes) for f in fits] for fits in found])
        row(model.__name__, *(f"{miss:.1%}" for miss in abs(means.T / degrees - 1).max(axis=0)))


def coverage(graphs: int = 10, size: int = 14) -> None:
    """Intervals on graphs drawn from the prior, with the scale and the noise left latent."""
    covered, chances, truths = [], [], []
    template = np.random.default_rng(0).standard_normal((100, size))
    for seed in range(graphs):
        prior = numpyro.handlers.seed(graph_factor_analysis, seed)
        sites = numpyro.handlers.trace(prior).get_trace(template, scale=1.0)
        weights = np.array(sites["weights"]["value"], float)
        signals = signals_on(squareform(weights), 100, np.random.default_rng(seed))
        post = fit(graph_factor_analysis, signals, draws=400, chains=2, progress=False)
        pairs = post.edges.sort_values(["source", "target"])
        covered.append(np.column_stack([pairs.low <= weights, weights <= pairs.high]).all(axis=1))
        chances.append(pairs.probability)
        truths.append(np.array(sites["edge"]["value"]))
    covered, chances, truths = (np.concatenate(x) for x in (covered, chances, truths))
    table("figure", "value")
    row(f"coverage of 90% intervals, {graphs} graphs of {size} nodes", f"{covered.mean():.1%}")
    row("the same, on the true edges alone", f"{covered[truths > 0].mean():.1%}")
    row("true edges among pairs of probability over 0.9", f"{truths[chances > 0.9].mean():.1%}")
    row("true edges among pairs of probability under 0.1", f"{truths[chances < 0.1].mean():.1%}")


def cvxpy() -> None:
    """The public call beside as many rounds in cvxpy, at its solvers' default tolerances."""
    table("nodes", "rounds", "first s", "warm s", "OSQP s", "Clarabel s", "speed-up", "MB", "gap")
    for size in 100, 300:
        signals, alpha = field(size, 100), 0.05
        beta = learn_graph(smooth_signals, signals, degree=6).beta
        job = partial(learn_graph, smooth_signals, signals, alpha=alpha, beta=beta)
        first, ours, result = fresh(__file__, "--first", str(size), str(beta)), warm(job, 20), job()
        peer = partial(cvxpy_alternation, signals, alpha, beta, len(result.objective))
        weights = peer("CLARABEL")[0]
        gap = abs(squareform(weights) - np.maximum(-result.laplacian.toarray(), 0)).max()
        theirs = [
            warm(partial(peer, name), 3 if size == 100 else 1) for name in ("OSQP", "CLARABEL")
        ]
        row(
            size, len(result.objective), first, ours, *theirs, min(theirs) / ours, peak_mb(job), gap
        )


def log_degree_peer() -> None:
    """The same objective in graph-structure-learning, at its defaults."""
    from graph_learn.smooth_learning import gsp_learn_graph_log_degrees

    table("nodes", "ours s", "peer s", "speed-up", "our objective", "peer's objective")
    for size in 100, 300, 1000:
        signals = field(size, 100)
        signals = (signals - signals.mean(axis=0)) / learn_graph(
            log_degree, signals, degree=6
        ).beta ** 0.5
        job = partial(learn_graph, log_degree, signals, alpha=1, beta=1)

        def peer(signals=signals):
            return gsp_learn_graph_log_degrees(pdist(signals.T, "sqeuclidean"), 1, 1)

        def objective(adjacency, signals=signals):
            w = adjacency[np.triu_indices(len(adjacency), 1)]
            barrier = np.log(incidence(len(adjacency)) @ w).sum()
            return f"{2 * w @ pdist(signals.T, 'sqeuclidean') - barrier + w @ w:.4f}"

        ours, theirs = warm(job, 10), warm(peer, 3 if size < 1000 else 1)
        values = objective(-job().laplacian.toarray()), objective(peer())
        row(size, ours, theirs, theirs / ours, *values)


def large() -> None:
    """degree=6 on 100 rows, in a new process, beside one blocked all-pairs product."""
    table("learner", "signals", "nodes", "s", "Y @ Y.T s", "ratio", "process MB", "mean degree")
    for model, kind, size in [
        ("smooth_signals", "field", 2000),
        ("smooth_signals", "field", 20_000),
        ("smooth_signals", "white noise", 20_000),
        ("log_degree", "field", 20_000),
    ]:
        row(model, kind, f"{size:,}", *fresh(__file__, "--large", model, kind, str(size)))


def scaling() -> None:
    """Default arguments at ten times the nodes and ten times the rows."""
    table("learner", "nodes", "rows", "s", "MB")
    for model, shapes in [
        (graph_factor_analysis, [(50, 1000), (500, 1000), (50, 10_000), (50, 100_000)]),
        (smooth_signals, [(200, 1000), (2000, 1000), (200, 10_000), (200, 100_000)]),
    ]:
        for size, rows in shapes:
            job = partial(learn_graph, model, field(size, rows))
            row(model.__name__, size, f"{rows:,}", seconds(job), peak_mb(job))


def largest() -> None:
    """`graph_factor_analysis` at its limit."""
    signals, found = field(2000, 1000), []
    took = seconds(lambda: found.append(learn_graph(graph_factor_analysis, signals)))
    table("result", "s", "process MB")
    row(found[0], took, process_peak_mb())


def graph_normal() -> None:
    """Time for one leapfrog step of stock NUTS on a grid, beside NumPyro's sparse CAR."""
    table("nodes", "GraphNormal µs", "CAR µs", "GraphNormal first s", "CAR first s")
    for side in 10, 50, 316:
        path = sparse.diags_array([np.ones(side - 1)] * 2, offsets=[-1, 1])
        adjacency = sparse.csr_matrix(sparse.kronsum(path, path))
        data = np.random.default_rng(0).standard_normal(side**2)

        def run(prior, data=data):
            def model():
                effect = numpyro.sample("effect", prior(numpyro.sample("s", dist.HalfNormal())))
                numpyro.sample("y", dist.Normal(effect).to_event(1), obs=data)

            kernel = NUTS(model, step_size=1e-4, adapt_step_size=False, max_tree_depth=6)
            mcmc = MCMC(kernel, num_warmup=0, num_samples=1, progress_bar=False)
            first = seconds(lambda: mcmc.run(jax.random.key(0)))
            step = jax.jit(lambda state: kernel.sample(state, (), {}))
            state = mcmc.last_state
            each = warm(lambda: jax.block_until_ready(step(state))) / int(step(state).num_steps)
            return each * 1e6, first

        ours = run(partial(GraphNormal, adjacency))
        theirs = "too large", "too large"  # CAR takes a dense eigendecomposition
        if side <= 50:
            theirs = run(lambda s, w=adjacency: dist.CAR(0.0, 0.99, s**-2, w, is_sparse=True))
        row(f"{side**2:,}", ours[0], theirs[0], ours[1], theirs[1])


def _large(name: str, kind: str, size: int) -> list[float]:
    noise = np.random.default_rng(0).standard_normal((100, size))
    signals = field(size, 100) if kind == "field" else noise
    points, start = signals.T.copy(), time.perf_counter()
    result = learn_graph(globals()[name], signals, degree=6)
    took, peak = time.perf_counter() - start, process_peak_mb()

    def product():
        for first in range(0, size, 1000):
            np.matmul(points[first : first + 1000], points.T, out=block[: size - first])

    block = np.empty((1000, size))
    floor = warm(product, 3)
    return [took, floor, took / floor, peak, 2 * len(result.edges) / size]


if __name__ == "__main__":
    warnings.filterwarnings(
        "ignore", "degree is|signals: the nodes look independent|signals: .* has no edge"
    )
    if sys.argv[1:2] == ["--large"]:
        print(json.dumps(_large(sys.argv[2], sys.argv[3], int(sys.argv[4]))))
    elif sys.argv[1:2] == ["--first"]:
        signals = field(int(sys.argv[2]), 100)
        print(seconds(partial(learn_graph, smooth_signals, signals, beta=float(sys.argv[3]))))
    else:
        run_sections(
            {
                "accuracy": accuracy,
                "independence": independence,
                "posterior": posterior,
                "intervals": intervals,
                "degree": degree,
                "coverage": coverage,
                "cvxpy": cvxpy,
                "log_degree": log_degree_peer,
                "large": large,
                "scaling": scaling,
                "largest": largest,
                "graph_normal": graph_normal,
            }
        )
