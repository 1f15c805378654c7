"""What a user says about each node for the plots: its coordinates, and its label."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgba, to_rgba_array

from ppl_models.signals import Nodes

from ..diagnostics.figures import short

# Paul Tol's "muted" scheme and black, which colour-blind readers can tell apart.
PALETTE = (
    *("#332288", "#cc6677", "#44aa99", "#ddcc77", "#88ccee"),
    *("#882255", "#117733", "#999933", "#aa4499", "#000000"),
)
RARE, UNLABELLED = "#999999", "#dddddd"
LABEL_LENGTH = 28  # characters, so that two labels fit on a line of the legend


def _in_node_order(nodes: Nodes, values: Any, argument: str, *, partial: bool = False) -> Any:
    """Align a dict, Series or DataFrame to the nodes. Anything else is taken to be in order.

    If `partial`, some nodes may lack an entry, and they get None.
    """
    if isinstance(values, pd.Series | pd.DataFrame):
        repeated = set(values.index[values.index.duplicated()])
        if twice := [node for node in nodes if node in repeated]:
            raise ValueError(f"{argument} has several entries for the node {twice[0]!r}; keep one")
        values = dict(zip(values.index, values.to_numpy(object), strict=True))
    if not isinstance(values, Mapping):
        return values
    absent = [node for node in nodes if node not in values]
    if absent and (not partial or len(absent) == len(nodes)):
        raise ValueError(
            f"{argument} has no entry for the node {absent[0]!r}; index it by node, or give a "
            "list in the order of the nodes"
        )
    return [values.get(node) for node in nodes]


def aligned_coordinates(nodes: Nodes, coordinates: Any) -> np.ndarray:
    """The (x, y) of each node."""
    given = _in_node_order(nodes, coordinates, "coordinates")
    remedy = (
        f"give a finite x and y for each of the {len(nodes)} nodes, such as the columns "
        "['lon', 'lat']"
    )
    try:
        places = np.asarray(given, float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"coordinates is not a table of numbers; {remedy}") from error
    if places.shape != (len(nodes), 2):
        raise ValueError(f"coordinates has shape {places.shape}; {remedy}")
    if len(bad := np.flatnonzero(~np.isfinite(places).all(1))):
        raise ValueError(f"coordinates is not finite for the node {nodes[bad[0]]!r}; {remedy}")
    return places


def aligned_labels(nodes: Nodes, labels: Any) -> np.ndarray:
    """The label of each node, as an array of objects in which None or NaN is a missing one."""
    given = np.asarray(_in_node_order(nodes, labels, "labels", partial=True), object)
    remedy = (
        f"give one name or number for each of the {len(nodes)} nodes, as a dict or Series by "
        "node, or a list in their order"
    )
    if given.shape not in [(len(nodes),), (len(nodes), 1)]:
        found = f"has shape {given.shape}" if given.ndim else f"is a {type(labels).__name__}"
        raise ValueError(f"labels {found}; {remedy}")
    for node, label in zip(nodes, given.ravel(), strict=True):
        if pd.api.types.is_list_like(label):
            raise ValueError(f"labels has a {type(label).__name__} for the node {node!r}; {remedy}")
    return given.ravel()


@dataclass(frozen=True)
class Colouring:
    """The colour of each node, and what the colours mean."""

    colours: np.ndarray  # (nodes, 4)
    legend: list[tuple[str, str]]  # the text and the colour of each entry
    scale: ScalarMappable | None = None  # for a colour bar, if the labels are measurements


def colouring(labels: np.ndarray) -> Colouring:
    """Give each label a colour of the palette, or a colour on a scale if there are many numbers.

    If other labels outnumber the palette, the rarest ones share a grey.
    """
    known = pd.Series(labels).dropna().infer_objects()
    colours = np.tile(to_rgba(UNLABELLED), (len(labels), 1))
    legend, scale = [], None
    numeric = known.dtype.kind in "iuf"
    if numeric:
        known = known[np.isfinite(known)]
    if numeric and known.nunique() > len(PALETTE):
        scale = ScalarMappable(Normalize(known.min(), known.max()), "viridis")
        colours[known.index] = scale.to_rgba(known.to_numpy())
    else:
        codes, kinds = pd.factorize(known if numeric else known.astype(str), sort=True)
        common = np.sort(np.argsort(-np.bincount(codes), kind="stable")[: len(PALETTE)])
        shades = np.tile(to_rgba(RARE), (len(kinds), 1))
        shades[common] = to_rgba_array(PALETTE)[: len(common)]
        colours[known.index] = shades[codes]
        names = [f"{kind:.10g}" if numeric else short(kind, LABEL_LENGTH) for kind in kinds[common]]
        legend = list(zip(names, PALETTE, strict=False))
        if rare := len(kinds) - len(common):
            legend.append((f"{rare:,} other label{'s' * (rare > 1)}", RARE))
    if len(known) < len(labels):
        legend.append(("no label", UNLABELLED))
    return Colouring(colours, legend, scale)
