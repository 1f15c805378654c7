"""The backend that learns a graph."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ppl_models.graph import laplacian_of

from ..graphs.fit import Origin
from ..graphs.learn import find_mode, read_problem
from ..graphs.partitions import map_rows
from .graph_fit import GraphFit

SAMPLER_KEYWORDS = "seed", "draws", "chains", "progress"


def learn_graph(model: Callable[..., Any], *args: Any, **kwargs: Any) -> GraphFit:
    """The mode of `graph_factor_analysis`, `smooth_signals` or `log_degree`.

    The arguments are the model's. Its signals have a row for each observation and a column for
    each node, and may be a Dask array or DataFrame. Nothing is random, so the backends' keywords
    `seed`, `draws`, `chains` and `progress` have no effect.
    """
    kwargs = {name: value for name, value in kwargs.items() if name not in SAMPLER_KEYWORDS}
    problem = read_problem(model, args, kwargs)
    mode = find_mode(problem)
    return GraphFit(
        laplacian=laplacian_of(len(problem.nodes), *mode.graph.edges),
        nodes=problem.nodes,
        signals=map_rows(problem.readings, mode.denoise),
        readings=map_rows(problem.readings, np.ndarray.copy),
        objective=mode.graph.objective,
        converged=mode.graph.converged,
        alpha=mode.alpha,
        beta=mode.beta,
        noise_scale=mode.noise_scale,
        negative=mode.negative,
        node_scales=np.broadcast_to(mode.node_scales, len(problem.nodes)).copy(),
        origin=Origin(problem.model, problem.settings, problem.data, mode.factors),
    )
