"""Read a call of a graph model, screen its signals, and hand them to the model's learner."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ppl_models.signals import Nodes, listed, read_rows, require_variation

from ..errors import warn
from ..model.containers import is_lazy
from .dual import node_sums
from .learners import LEARNERS
from .learners.base import Learner, Mode, Settings
from .partitions import summarize_partitions
from .screening import (
    looks_independent,
    warn_of_duplicates,
    warn_of_gappy_nodes,
    warn_of_odd_scales,
)
from .summary import Centred, Summary, summarize

DEGREE_MISS = 0.1  # the share by which `degree` may be missed; the learners aim closer than this
ISOLATED = 0.2  # the share of nodes without an edge that a user would not expect
FOR_SAMPLERS = "form", "pooled"  # keywords that say nothing about the graph to be learned


@dataclass(frozen=True)
class GraphCall:
    """A graph model with its arguments."""

    model: Callable[..., Any]
    signals: Any
    settings: Settings

    @property
    def learner(self) -> Learner:
        return LEARNERS[self.model]

    @property
    def graph_is_known(self) -> bool:
        return self.settings.get("laplacian") is not None


@dataclass(frozen=True)
class Problem:
    """A call whose signals have passed the checks, and have been reduced for the learner."""

    model: Callable[..., Any]
    settings: Settings
    readings: Any  # an array of floats, or the user's Dask collection
    nodes: Nodes
    data: Centred


def graph_call(model: Any, args: tuple, kwargs: Mapping[str, Any]) -> GraphCall | None:
    """The call of the graph model inside any partials; None for a model that has no learner."""
    while isinstance(model, partial):
        model, args, kwargs = model.func, model.args + args, {**model.keywords, **kwargs}
    if not any(model is known for known in LEARNERS):  # a user's model need not be hashable
        return None
    bound = inspect.signature(model).bind(*args, **kwargs)
    bound.apply_defaults()
    return GraphCall(model, bound.arguments.pop("signals"), dict(bound.arguments))


def read_problem(model: Callable[..., Any], args: tuple, kwargs: Mapping[str, Any]) -> Problem:
    """Check the arguments of `learn_graph`, and make the one pass over the signals."""
    call = graph_call(model, args, kwargs)
    if call is None:
        *others, last = (known.__name__ for known in LEARNERS)
        raise TypeError(
            f"learn_graph cannot solve {getattr(model, '__name__', type(model).__name__)}. Its "
            f"first argument is {', '.join(others)} or {last}, or a functools.partial of one. "
            "Use fit() for a model of your own."
        )
    if call.graph_is_known:
        raise ValueError("laplacian is given, so there is no graph to learn. Use exact() or fit().")
    if call.settings.get("form") is not None:
        raise ValueError("form is what learn_graph chooses. Leave it out, or pass it to fit().")
    if is_lazy(readings := call.signals):
        _require_solvable(call, readings.shape)
        summary = summarize_partitions(readings)
    else:
        readings, nodes = read_rows(readings)
        _require_solvable(call, readings.shape)
        summary = summarize(readings, nodes)
    settings = {k: x for k, x in call.settings.items() if k not in ("laplacian", *FOR_SAMPLERS)}
    return Problem(call.model, settings, readings, summary.nodes, screened(summary, call.learner))


def screened(summary: Summary, learner: Learner) -> Centred:
    """The centred signals. Nodes that give no graph are refused, and misleading ones warned of."""
    require_variation(summary.count, summary.low, summary.high, summary.nodes)
    data = summary.centred()
    warn_of_duplicates(data, summary.nodes)
    if learner.fills_gaps:
        warn_of_gappy_nodes(data, summary.nodes)
    return data


def find_mode(problem: Problem) -> Mode:
    """Run the model's learner, and warn if its graph is not what the user would take it for."""
    learner, settings = LEARNERS[problem.model], problem.settings
    mode = learner.learn(problem.data, problem.nodes, settings)
    if np.all(mode.node_scales == 1) and not learner.tests_edges:
        warn_of_odd_scales(problem.data, problem.nodes)
    has_edges = len(mode.graph.weight) > 0
    data_decide = all(settings[name] is None for name in learner.density_settings)
    if data_decide and (
        not has_edges or (not learner.tests_edges and looks_independent(problem.data))
    ):
        warn(
            "signals: the nodes look independent, apart from anything that moves them all, so the "
            f"graph {'may be pure chance' if has_edges else 'has no edges'}. More rows may show a "
            "dependence; degree= asks for edges regardless."
        )
    elif not learner.tests_edges and settings["allowed"] is None:
        _warn_of_isolated_nodes(mode, problem.nodes)
    wanted, found = settings["degree"], 2 * len(mode.graph.weight) / len(problem.nodes)
    if wanted is not None and abs(found - wanted) > DEGREE_MISS * wanted:
        warn(f"degree is {wanted}, but the nearest graph has {found:.3g}.")
    if not mode.graph.converged:
        warn(f"learn_graph did not converge in {len(mode.graph.objective)} rounds.")
    return mode


def _warn_of_isolated_nodes(mode: Mode, nodes: Nodes) -> None:
    """For a learner that leaves a node out for being unlike the rest, not for being independent."""
    isolated = node_sums(len(nodes), *mode.graph.edges) == 0
    if isolated.mean() > ISOLATED:
        warn(
            f"signals: node {listed(nodes, isolated)} has no edge, as it is far from all the rest. "
            "log_degree gives every node an edge, and graph_factor_analysis tests for one."
        )


def _require_solvable(call: GraphCall, shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError("signals must have two axes: observations in rows, nodes in columns.")
    size, limits = shape[1], call.learner.limits
    if size > limits.nodes:
        raise ValueError(
            f"signals has {size:,} columns, and {call.model.__name__} takes {limits.nodes:,} nodes "
            f"at most. {limits.remedy}, or transpose signals if its nodes are in rows."
        )
    call.learner.require_settings(size, call.settings)
