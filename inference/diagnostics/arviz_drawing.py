"""ArviZ's plots on our own axes, from plain arrays.

Left alone, ArviZ opens a pyplot figure, so each function hands it a collection of the axes that it
is to use. Names and titles are left to the caller. Every option that ArviZ would read from its
`rcParams` is given, so that a user's settings there cannot make a caption wrong.
"""

import warnings
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from .figures import BAND, BLUE, GREEN, ORANGE, PURPLE, RED

ENVELOPE = 0.99  # the chance that a right curve passes its test everywhere
_NO_LABELS = {"xlabel": False, "ylabel": False}
_DENSITY_ALONE = dict.fromkeys(
    ["credible_interval", "point_estimate", "point_estimate_text", "title", "remove_axis"], False
)


def forest(ax: Axes, centre: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    """An interval and a point in each of the rows 0, 1, …. The lines are the intervals."""
    rows = {"row": np.arange(len(centre))}
    points = xr.Dataset({"x": ("row", centre)}, rows)
    ends = xr.Dataset(
        {"x": (["ci_bound", "row"], [low, high])}, rows | {"ci_bound": ["lower", "upper"]}
    )
    _arviz().plot_forest(
        _tree(posterior=points.expand_dims(draw=[0])),
        plot_collection=_on([ax], points, aes={"y": ["row"]}, y=rows["row"]),
        sample_dims=["draw"],
        combined=True,
        labels=[],
        stats={"trunk": ends, "point_estimate": points},
        visuals={
            "trunk": {"color": BLUE, "alpha": 0.45, "width": 4, "solid_capstyle": "butt"},
            "point_estimate": {"color": BLUE, "facecolor": BLUE, "size": 12, "zorder": 3},
            **dict.fromkeys(["twig", "ticklabels", "remove_axis"], False),
        },
    )


def histogram(ax: Axes, draws: np.ndarray, edges: np.ndarray, **visuals: Any) -> None:
    """The density of draws in even bins, as an outline (`dist=`) or filled (`face=`)."""
    data = xr.Dataset({"x": ("draw", np.ravel(draws))})
    _arviz().plot_dist(
        _tree(posterior=data),
        plot_collection=_on([ax], data),
        sample_dims=["draw"],
        kind="hist",
        stats={"dist": _bins(edges)},
        visuals=_DENSITY_ALONE | {"dist": False} | visuals,
    )


def ranks(axes: Sequence[Axes], chains: Sequence[np.ndarray]) -> None:
    """The rank plot of one (chain, draw) array of independent draws in each panel."""
    data = xr.Dataset({f"x{i}": (["chain", "draw"], x) for i, x in enumerate(chains)})
    data = data.assign_coords({dim: range(size) for dim, size in data.sizes.items()})
    colours, lines = [BLUE, ORANGE, GREEN, PURPLE], {"linewidth": 1}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*ESS below")  # of the thinned draws, which are few
        _arviz().plot_rank(
            _tree(posterior=data),
            plot_collection=_on(axes, data, aes={"color": ["chain"]}, color=colours),
            sample_dims=["chain", "draw"],
            envelope_prob=ENVELOPE,
            visuals={"title": False, "xlabel": False, "ref_line": False, "ecdf_lines": lines},
        )
    for ax in axes:  # ArviZ takes no settings for the points that fail, or for its p-value
        for points in ax.collections:
            points.set(color=RED, sizes=[6], zorder=4)
        for text in list(ax.texts):
            text.remove()


def band(
    ax: Axes, x: np.ndarray, draws: np.ndarray, observed: np.ndarray, prob: float, size: float
) -> None:
    """Observations against `x`, over the central interval of (draw, observation) predictions."""
    along = xr.Dataset({"x": ("row", x.astype(float))})
    _arviz().plot_lm(
        _tree(
            constant_data=along,
            observed_data=xr.Dataset({"y": ("row", observed)}),
            posterior_predictive=xr.Dataset({"y": (["draw", "row"], draws)}),
        ),
        plot_collection=_on([ax], along),
        sample_dims=["draw"],
        smooth=False,
        ci_kind="eti",
        ci_prob=prob,
        point_estimate="mean",
        visuals={
            "ci_band": {"color": BAND, "alpha": 1, "linewidth": 1},
            "observed_scatter": {"color": BLUE, "alpha": 1, "size": size},
            "pe_line": False,
            **_NO_LABELS,
        },
    )


def replicates(ax: Axes, simulated: np.ndarray, observed: np.ndarray, edges: np.ndarray) -> None:
    """A histogram for each of the (data set, observation) values, and last the observed one."""
    data = xr.Dataset({"x": (["draw", "row"], simulated)}, {"draw": range(len(simulated))})
    # A tiny data set that lies wholly beyond the edges has no density, and gets no line.
    with warnings.catch_warnings(), np.errstate(invalid="ignore"):
        warnings.filterwarnings("ignore", ".*binary", UserWarning)  # it suggests another plot
        _arviz().plot_ppc_dist(
            _tree(posterior_predictive=data, observed_data=xr.Dataset({"x": ("row", observed)})),
            plot_collection=_on([ax], data.stack(sample=["draw"]), aes={"overlay": ["sample"]}),
            sample_dims=["draw"],
            kind="hist",
            num_samples=len(simulated),
            stats={"predictive_dist": _bins(edges), "observed_dist": _bins(edges)},
            visuals={
                "predictive_dist": {"color": BLUE, "width": 0.7},
                "observed_dist": {"color": "black", "width": 1.8},
                "title": False,
                "remove_axis": False,
            },
        )


def uniformity(ax: Axes, pit: np.ndarray) -> None:
    """The distribution function of PIT values less the uniform one, red where a test fails."""
    visuals: dict[str, Any] = {
        "ecdf_lines": {"color": BLUE, "width": 1.2, "zorder": 3},
        "suspicious_points": {"color": RED, "zorder": 4},
        "p_value_text": False,
    }
    data = xr.Dataset({"x": ("draw", pit)})
    _arviz().plot_ecdf_pit(
        _tree(prior_sbc=data),
        plot_collection=_on([ax], data),
        sample_dims=["draw"],
        visuals=visuals | _NO_LABELS | {"title": False, "remove_axis": False},
        envelope_prob=ENVELOPE,
        method="pot_c",
    )


def influence(ax: Axes, values: np.ndarray, limit: float, size: float) -> None:
    """Each value that is not NaN against its position, and a dashed line at the limit."""
    pointwise = xr.DataArray(values, dims="row")
    _arviz().plot_khat(
        SimpleNamespace(pareto_k=pointwise),
        plot_collection=_on([ax], pointwise.to_dataset(name="pareto_k")),
        hline_values=[limit],
        visuals={
            "khat": {"color": BLUE, "size": size, "width": 0},
            "hlines": {"color": RED, "linestyle": "--", "width": 1, "alpha": 1},
            **_NO_LABELS,
        },
    )


def _arviz() -> Any:
    """`arviz_plots`, which takes a second to load and which the plots of a graph do not need."""
    import arviz_plots

    return arviz_plots


def _on(axes: Sequence[Axes], data: xr.Dataset, **aesthetics: Any) -> Any:
    """A collection that draws each variable of `data` on one of the axes."""
    places = xr.Dataset({name: xr.DataArray(ax) for name, ax in zip(data, axes, strict=True)})
    figure = xr.Dataset({"figure": xr.DataArray(axes[0].figure)})
    visuals = xr.DataTree.from_dict({"/": figure, "plot": places})
    return _arviz().PlotCollection(data, visuals, backend="matplotlib", **aesthetics)


def _tree(**groups: xr.Dataset) -> xr.DataTree:
    return xr.DataTree.from_dict(groups)


def _bins(edges: np.ndarray) -> Mapping[str, Any]:
    return {"bins": len(edges) - 1, "range": (edges[0], edges[-1]), "density": True}
