"""New readings on a learned graph: take their noise out, fill their gaps, or score them."""

from typing import Any

import numpy as np

from ppl_models.frames import is_frame
from ppl_models.graph import positions
from ppl_models.signals import Nodes, read_rows

from ..posteriors.prediction import Prediction
from .field import Denoised, Field
from .fit import LearnedGraph
from .learners import LEARNERS

MAX_NODES = 4000  # since a `Field` is dense, and takes cubic time to fit


def field_of(fit: LearnedGraph) -> Field:
    """The distribution of one row of readings."""
    if len(fit.nodes) > MAX_NODES:
        raise ValueError(
            f"denoise and score take {MAX_NODES:,} nodes at most, and the graph has "
            f"{len(fit.nodes):,}. Put GraphNormal(fit.laplacian) in a model and use fit()."
        )
    return LEARNERS[fit.origin.model].field(fit)


def denoised(field: Field, nodes: Nodes, readings: Any) -> Prediction:
    """The prediction for one row or a table of rows."""
    values = _aligned(nodes, readings)
    shape = values.shape[1:] if np.ndim(readings) == 1 else values.shape
    return Prediction(Denoised(field, values, shape))


def mean_log_density(field: Field, nodes: Nodes, readings: Any) -> float:
    """The mean over one row or a table of rows."""
    values = _aligned(nodes, readings)
    if np.isnan(values).all():
        raise ValueError("readings holds no reading to score. Give rows that were held out.")
    return field.log_density(values) / len(values)


def _aligned(nodes: Nodes, readings: Any) -> np.ndarray:
    """The readings as a table, with labelled columns in the order of `nodes`."""
    if np.ndim(readings) == 1:
        readings = readings.to_frame().T if hasattr(readings, "loc") else np.atleast_2d(readings)
    values, labels = read_rows(readings, "readings")
    named = is_frame(readings) and nodes != tuple(range(len(nodes)))
    return values[:, positions(nodes, labels if named else None, len(labels), "readings")]
