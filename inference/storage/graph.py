"""A learned graph as plain content."""

from dataclasses import dataclass
from typing import Any, NoReturn

from ..graphs.alternation import Learned
from ..graphs.field import Field
from ..graphs.fit import LearnedGraph, Origin
from ..graphs.selection import FactorFit
from ..graphs.summary import Centred
from .models import BUILT_IN, model_content
from .posterior import Content
from .stand_ins import Absent


@dataclass(frozen=True, repr=False)
class _RowsLeftOut(Absent):
    """Takes the place of the Dask readings or signals of a graph that was read from a file."""

    def __repr__(self) -> str:
        return f"<not in the file: {self.text}>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_LEFT_OUT)

    def __getitem__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(_LEFT_OUT)

    __array__ = __getitem__


_LEFT_OUT = (
    "this graph was learned from Dask, and its file holds neither the readings nor the signals. "
    "Give rows to .denoise() to get their signals."
)


def graph_content(graph: LearnedGraph) -> Content:
    origin, data = graph.origin, graph.origin.data
    return {
        "model": model_content(origin.model) | {"keywords": dict(origin.settings)},
        "nodes": list(graph.nodes),
        "laplacian": graph.laplacian,
        "negative": graph.negative,
        "node_scales": graph.node_scales,
        "stability": graph.stability,
        "readings": graph.readings,
        "signals": graph.signals,
        "objective": graph.objective,
        "converged": graph.converged,
        "alpha": graph.alpha,
        "beta": graph.beta,
        "noise_scale": graph.noise_scale,
        "centred_rows": {
            "count": data.count,
            "means": data.means,
            "rows": data.rows,
            "missing": data.missing,
            "constant": data.constant,
        },
        "mode": None if origin.factors is None else _mode_content(origin.factors),
    }


def _mode_content(factors: FactorFit) -> Content:
    graph, field = factors.graph, factors.field
    return {
        "edges": {"source": graph.source, "target": graph.target, "weight": graph.weight},
        "readings": {"mean": field.mean, "precision": field.precision, "noise": field.noise},
        "scale": factors.scale,
        "sites": dict(factors.sites),
        "form": factors.form,
    }


def graph_from(content: Content) -> Content:
    """The fields of `LearnedGraph`."""
    model, rows = content["model"], content["centred_rows"]
    data = Centred(rows["count"], rows["means"], rows["rows"], rows["missing"], rows["constant"])
    factors = None if content["mode"] is None else _mode_from(content)
    plain = ("laplacian", "stability", "objective", "converged", "alpha", "beta", "noise_scale")
    return {key: content[key] for key in (*plain, "negative", "node_scales")} | {
        "nodes": tuple(content["nodes"]),
        "readings": _rows_from(content["readings"]),
        "signals": _rows_from(content["signals"]),
        "origin": Origin(BUILT_IN[model["name"]], model["keywords"], data, factors),
    }


def _rows_from(rows: Any) -> Any:
    return _RowsLeftOut(rows.text) if isinstance(rows, Absent) else rows


def _mode_from(content: Content) -> FactorFit:
    mode = content["mode"]
    source, target, weight = (mode["edges"][key] for key in ("source", "target", "weight"))
    graph = Learned(source, target, weight, content["objective"], content["converged"])
    field = Field(*(mode["readings"][key] for key in ("mean", "precision", "noise")))
    return FactorFit(graph, field, mode["scale"], mode["sites"], mode["form"])
