"""Take the noise out of new readings and fill their gaps, on a learned graph."""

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
            f"denoise takes {MAX_NODES:,} nodes at most, and the graph has "
            f"{len(fit.nodes):,}. Put GraphNormal(fit.laplacian) in a model and use fit()."
        )
    return LEARNERS[fit.origin.model].field(fit)


def denoised(field: Field, nodes: Nodes, readings: Any) -> Prediction:
    """The prediction for one row or a table of rows. Labelled columns are aligned to `nodes`."""
    single = np.ndim(readings) == 1
    if single:
        readings = readings.to_frame().T if hasattr(readings, "loc") else np.atleast_2d(readings)
    values, labels = read_rows(readings)
    named = is_frame(readings) and nodes != tuple(range(len(nodes)))
    values = values[:, positions(nodes, labels if named else None, len(labels), "readings")]
    return Prediction(Denoised(field, values, values.shape[1:] if single else values.shape))
