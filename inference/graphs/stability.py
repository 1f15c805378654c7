"""How often each edge of a learned graph is found again in half of the rows."""

import numpy as np
from scipy import sparse

from ppl_models.graph import laplacian_of

from ..errors import require_counts
from ..samplers.progress import progress_bar
from .fit import LearnedGraph
from .learners import LEARNERS
from .screening import lag_one_correlation, looks_independent
from .summary import summarize

# The default block spans this many autocorrelation times, after which about 2% of it is left,
TIMES_IN_A_BLOCK = 4
DEFAULT_BLOCKS = 16  # unless that would leave fewer blocks than this, and the splits all alike.
FEWEST_BLOCKS, FEWEST_ROWS = 4, 8  # so that each half has two blocks and about four rows


def edge_stability(
    fit: LearnedGraph, splits: int, block: int | None, seed: int, progress: bool | None
) -> sparse.csr_array:
    """For each pair, the share of half-samples whose graph has that edge.

    Each split deals blocks of consecutive rows into two halves. A half in which the nodes look
    independent counts as a graph without edges.
    """
    values, learner = fit.rows_in_memory("with_stability"), LEARNERS[fit.origin.model]
    persistence = lag_one_correlation(values - fit.origin.data.means)
    count, size = values.shape
    if block is None:
        span = np.ceil(TIMES_IN_A_BLOCK * persistence / (1 - persistence) + 0.5)
        block = int(min(span, max(count // DEFAULT_BLOCKS, 1)))
    require_counts(splits=splits, block=block)
    if count < max(FEWEST_BLOCKS * block, FEWEST_ROWS):
        raise ValueError(
            f"{count} rows are too few to split in blocks of {block}: that takes {FEWEST_BLOCKS} "
            f"blocks and {FEWEST_ROWS} rows. Shorten the blocks."
        )
    rng, found = np.random.default_rng(seed), sparse.csr_array((size, size))
    for _ in progress_bar(range(splits), desc="Splits", progress=progress):
        blocks = (np.arange(count) + rng.integers(block)) // block
        in_first = rng.permutation(blocks[-1] + 1)[blocks] % 2 == 0
        for half in values[in_first], values[~in_first]:
            data = summarize(half, fit.nodes).centred()
            if not looks_independent(data, persistence):
                settings = learner.settings_for_share(fit, len(half) / count)
                graph = learner.learn(data, fit.nodes, settings).graph
                found += laplacian_of(size, *graph.edges) < 0
    return found / (2 * splits)
