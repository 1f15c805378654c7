"""The most probable graph of a graph model."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ppl_models import graph_factor_analysis, log_degree, smooth_signals
from ppl_models.graph import laplacian_of
from ppl_models.signals import Nodes, permitted_keys, read_rows, require_positive, require_variation
from ppl_models.smoothness import check_settings

from ..model.partitions import is_lazy
from .alternation import smoothed
from .fit import LearnedGraph, Origin
from .partitions import map_rows, summarize_partitions
from .screening import looks_like_noise, warn_of_gappy_nodes, warn_of_odd_nodes
from .selection import learn_factors, no_factors
from .sparsity import learn_smooth
from .summary import Centred, summarize

MAX_NODES = {smooth_signals: 200_000, log_degree: 200_000, graph_factor_analysis: 500}
MAX_FACTOR_EDGES = 3000  # that `degree` may ask of graph_factor_analysis


def learn(model: Callable[..., Any], args: tuple, kwargs: Mapping[str, Any]) -> LearnedGraph:
    ours = {k: v for k, v in kwargs.items() if k not in ("seed", "draws", "chains", "progress")}
    bound = bind(model, args, ours)
    if bound is None:
        raise TypeError(
            f"learn_graph cannot solve {getattr(model, '__name__', type(model).__name__)}. Its "
            "first argument is graph_factor_analysis, smooth_signals or log_degree, or a "
            "functools.partial of one. Use fit() for a model of your own."
        )
    model, signals, settings = bound
    if settings.pop("laplacian", None) is not None:
        raise ValueError("laplacian is given, so there is no graph to learn. Use exact() or fit().")
    if not is_lazy(signals):
        signals, nodes = read_rows(signals)
    _require_solvable(model, signals, settings)
    summary = summarize_partitions(signals) if is_lazy(signals) else summarize(signals, nodes)
    require_variation(summary.count, summary.low, summary.high, summary.nodes)
    data = summary.centred()
    warn_of_odd_nodes(data, summary.nodes)
    if model is not graph_factor_analysis:
        warn_of_gappy_nodes(data, summary.nodes)

    open_ended = settings["degree"] is None and settings.get("beta") is None
    noise = open_ended and looks_like_noise(data)
    if noise:
        outcome = "has no edges" if model is graph_factor_analysis else "may be pure chance"
        warnings.warn(
            f"signals: the nodes look independent, apart from any common mode, so the graph "
            f"{outcome}. More rows may show a dependence; degree= asks for edges regardless.",
            stacklevel=3,
        )
    fit = solve(model, data, summary.nodes, settings, signals, noise)
    degree, laplacian = settings["degree"], fit.laplacian
    found = np.count_nonzero(laplacian.data < 0) / len(fit.nodes)
    if degree is not None and abs(found - degree) > 0.1 * degree:
        warnings.warn(f"degree is {degree}, but the nearest graph has {found:.3g}.", stacklevel=3)
    if not fit.converged:
        warnings.warn(f"learn_graph did not converge in {len(fit.objective)} rounds.", stacklevel=3)
    return fit


def bind(
    model: Any, args: tuple, kwargs: Mapping[str, Any]
) -> tuple[Callable[..., Any], Any, dict[str, Any]] | None:
    """The graph model inside any partials, its signals and its settings; None for other models."""
    while isinstance(model, partial):
        model, args, kwargs = model.func, model.args + args, {**model.keywords, **kwargs}
    if not any(model is known for known in MAX_NODES):
        return None
    arguments = inspect.signature(model).bind(*args, **kwargs)
    arguments.apply_defaults()
    return model, arguments.arguments.pop("signals"), dict(arguments.arguments)


def solve(
    model: Callable[..., Any],
    data: Centred,
    nodes: Nodes,
    settings: Mapping[str, Any],
    signals: Any,
    noise: bool = False,
) -> LearnedGraph:
    """Learn from checked input. `noise` says that the signals show no dependence."""
    alpha = beta = noise_scale = None
    if model is graph_factor_analysis:
        keys = permitted_keys(nodes, settings["allowed"], settings["forbidden"])
        given = (settings[name] for name in ("noise_scale", "scale", "degree"))
        factors = no_factors(data) if noise else learn_factors(data, keys, *given)
        graph, noise_scale = factors.graph, float(factors.noise_scale)
        denoise: Callable[[np.ndarray], np.ndarray] = factors.field.denoise
    else:
        graph, penalty = learn_smooth(data, nodes, model is log_degree, **settings)
        factors, alpha, beta = None, penalty.alpha, penalty.beta
        denoise = partial(smoothed, means=data.means, edges=graph.edges, penalty=penalty)
    return LearnedGraph(
        laplacian=laplacian_of(len(nodes), *graph.edges),
        nodes=nodes,
        signals=map_rows(signals, denoise) if is_lazy(signals) else denoise(signals),
        readings=map_rows(signals, np.asarray) if is_lazy(signals) else signals.copy(),
        objective=graph.objective,
        converged=graph.converged,
        alpha=alpha,
        beta=beta,
        noise_scale=noise_scale,
        origin=Origin(model, settings, data, factors),
    )


def _require_solvable(model: Any, signals: Any, settings: Mapping[str, Any]) -> None:
    if signals.ndim != 2:
        raise ValueError("signals must have two axes: observations in rows, nodes in columns.")
    size, degree = signals.shape[1], settings["degree"]
    check_settings(size, settings.get("alpha"), settings.get("beta"), degree)
    require_positive(noise_scale=settings.get("noise_scale"), scale=settings.get("scale"))
    general = model is graph_factor_analysis
    if size > MAX_NODES[model]:
        remedy = "Use smooth_signals or log_degree" if general else "Learn it a region at a time"
        raise ValueError(
            f"signals has {size:,} columns, and {model.__name__} takes {MAX_NODES[model]:,} nodes "
            f"at most. {remedy}, or transpose signals if its nodes are in rows."
        )
    if general and (degree or 0) * size / 2 > MAX_FACTOR_EDGES:
        raise ValueError(
            f"degree asks for over {MAX_FACTOR_EDGES:,} edges, the limit of graph_factor_analysis. "
            "Lower it, or use smooth_signals or log_degree."
        )
