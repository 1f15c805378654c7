"""The backend that learns a graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..graphs.learn import learn
from .graph_fit import GraphFit


def learn_graph(model: Callable[..., Any], *args: Any, **kwargs: Any) -> GraphFit:
    """The mode of `graph_factor_analysis`, `smooth_signals` or `log_degree`.

    The arguments are the model's. Its signals have a row for each observation and a column for
    each node, and may be a Dask array or DataFrame. Nothing is random, so the backends' keywords
    `seed`, `draws`, `chains` and `progress` have no effect.
    """
    return GraphFit(**vars(learn(model, args, kwargs)))
