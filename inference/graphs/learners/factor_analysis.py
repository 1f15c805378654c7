"""The learner of `graph_factor_analysis`. Its mathematics is in selection.py and factor/."""

import numpy as np
from numpyro.distributions import constraints

from ppl_models.graph_factor import GAIN_SPREAD, WEIGHT_SPREAD, Form, edge_chance, typical_unit
from ppl_models.signals import (
    Nodes,
    ends_of,
    permitted_keys,
    require_degree,
    require_positive,
)

from ..field import Field
from ..fit import LearnedGraph
from ..selection import FactorFit, learn_factors
from ..summary import Centred
from .base import Learner, Limits, Mode, SamplerStart, Settings, SiteValues

MAX_EDGES = 15_000  # that `degree` may ask for, since a gradient holds a row of nodes for each
SPARE, FEWEST = 2, 0.5  # the prior's mean degree at most, over the learned graph's, and at least
ABSENT = 1e-5  # the strength of a pair that is no edge, which is about that of an affinity of −1


class FactorAnalysisLearner(Learner):
    """Chooses the form and the edges, and then finds the mode given those."""

    # A step of the learner, like a gradient of the sampler, is cubic in the nodes.
    limits = Limits(nodes=2000, remedy="Use smooth_signals or log_degree", sampled_nodes=60)
    tests_edges = True

    def require_settings(self, size: int, settings: Settings) -> None:
        require_degree(size, settings["degree"])
        require_positive(noise_scale=settings["noise_scale"], scale=settings["scale"])
        if (settings["degree"] or 0) * size / 2 > MAX_EDGES:
            raise ValueError(
                f"degree asks for over {MAX_EDGES:,} edges, the limit of graph_factor_analysis. "
                "Lower it, or use smooth_signals or log_degree."
            )

    def learn(self, data: Centred, nodes: Nodes, settings: Settings) -> Mode:
        permitted = permitted_keys(nodes, settings["allowed"], settings["forbidden"])
        factors = _learned(data, permitted, settings)
        graph, form = factors.graph, _form_of(factors)
        units, keys = form["units"], graph.source * len(nodes) + graph.target
        opposed = np.sign(units[graph.source]) != np.sign(units[graph.target])
        scales = units / typical_unit(units) * np.exp(GAIN_SPREAD * factors.sites["gain"])
        return Mode(
            graph,
            factors.field.denoise,
            noise_scale=settings["noise_scale"]
            or typical_unit(factors.field.noise.diagonal()) ** 0.5,
            factors=factors,
            negative=keys[np.isin(keys, form["negative"]) != opposed],
            node_scales=scales if np.ptp(scales) else 1.0,
        )

    def site_values(self, fit: LearnedGraph, permitted: np.ndarray) -> SiteValues | str:
        factors, size = _factors_of(fit), len(fit.nodes)
        if factors.form is None:
            return "The graph is from an earlier release, whose model was another. Learn it again."
        keys = np.union1d(fit.edge_keys(), factors.graph.source * size + factors.graph.target)
        if not len(keys):
            return "The graph has no edges to check."
        # The model takes the signs from the fit, since they are part of what is checked.
        source, target = ends_of(keys, size)
        upright = np.sign(factors.form["units"])
        negative = keys[np.isin(keys, fit.negative) != (upright[source] != upright[target])]
        return SiteValues(
            settings={
                "scale": factors.scale,
                "noise_scale": fit.origin.settings["noise_scale"],
                "degree": size,  # so high that every allowed pair is certainly an edge
                "form": {**factors.form, "negative": negative},
                "pooled": True,
            },
            keys=keys,
            values={"strength": fit.weights_at(keys) * factors.scale**2, **factors.sites},
            supports={"strength": constraints.positive},
            weight_site="strength",
            edges_are_given=True,
        )

    def sampler_start(self, data: Centred, nodes: Nodes, settings: Settings) -> SamplerStart:
        values: dict[str, np.ndarray] = {}
        degree = settings["degree"]
        if (form := settings["form"]) is None:
            keys = permitted_keys(nodes, settings["allowed"], settings["forbidden"])
            factors = _learned(data, keys, {**settings, "degree": None})
            form, values = _form_of(factors), factors.sites | _edge_sites(factors, keys, settings)
            # A prior that expects many edges would find them in noise, at tiny weights.
            expected = max(SPARE * 2 * len(factors.graph.weight) / len(nodes), FEWEST)
            sizes = len(nodes), len(keys)
            if degree is None and edge_chance(expected, *sizes) < edge_chance(None, *sizes):
                degree = expected
        return SamplerStart(
            {"form": form, "degree": degree, "pooled": False}, {"pooled": True}, values
        )

    def field(self, fit: LearnedGraph) -> Field:
        return _factors_of(fit).field


def _learned(data: Centred, keys: np.ndarray, settings: Settings) -> FactorFit:
    size = len(data.means)
    permitted = np.zeros((size, size), bool)
    permitted[ends_of(keys, size)] = True
    given = settings["noise_scale"], settings["scale"], settings["degree"]
    return learn_factors(data, permitted | permitted.T, *given)


def _edge_sites(factors: FactorFit, keys: np.ndarray, settings: Settings) -> dict[str, np.ndarray]:
    """About the learned graph, in the latent sites of the prior over all the pairs `keys`."""
    graph, units = factors.graph, _form_of(factors)["units"]
    typical = np.median(graph.weight) ** -0.5 if len(graph.weight) else factors.scale
    scale = settings["scale"] or typical
    strength = np.full(len(keys), ABSENT)
    strength[np.searchsorted(keys, graph.source * len(units) + graph.target)] = (
        graph.weight * scale**2
    )
    affinity = np.maximum(np.log(2 * strength) / WEIGHT_SPREAD, 0) - (strength == ABSENT)
    return {
        "relative_scale": np.array(scale / typical_unit(units)),
        "strength": strength,
        "affinity": affinity,
        "mean_affinity": np.array(affinity.mean()),
    }


def _factors_of(fit: LearnedGraph) -> FactorFit:
    assert fit.origin.factors is not None  # `learn` always returns them
    return fit.origin.factors


def _form_of(factors: FactorFit) -> Form:
    assert factors.form is not None  # only a stored graph may lack one
    return factors.form
