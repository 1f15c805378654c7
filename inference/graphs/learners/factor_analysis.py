"""The learner of `graph_factor_analysis`. Its mathematics is in selection.py and factor.py."""

import numpy as np
from numpyro.distributions import constraints

from ppl_models.graph_factor import typical_unit
from ppl_models.signals import Nodes, mask_of, permitted_keys, require_degree, require_positive

from ..field import Field
from ..fit import LearnedGraph
from ..selection import FactorFit, learn_factors
from ..summary import Centred
from .base import Learner, Limits, Mode, Settings, SiteValues

MAX_EDGES = 3000  # that `degree` may ask for, since a Newton step is cubic in the edges


class FactorAnalysisLearner(Learner):
    """Chooses the edges, and then finds the mode given those edges."""

    # A round of the learner, like a gradient of the sampler, is cubic in the nodes.
    limits = Limits(nodes=500, remedy="Use smooth_signals or log_degree", sampled_nodes=60)
    if_independent = "has no edges"

    def require_settings(self, size: int, settings: Settings) -> None:
        require_degree(size, settings["degree"])
        require_positive(noise_scale=settings["noise_scale"], scale=settings["scale"])
        if (settings["degree"] or 0) * size / 2 > MAX_EDGES:
            raise ValueError(
                f"degree asks for over {MAX_EDGES:,} edges, the limit of graph_factor_analysis. "
                "Lower it, or use smooth_signals or log_degree."
            )

    def learn(self, data: Centred, nodes: Nodes, settings: Settings, independent: bool) -> Mode:
        keys = permitted_keys(nodes, settings["allowed"], settings["forbidden"])
        permitted = mask_of(keys, len(nodes)).toarray() < 0
        factors = learn_factors(
            data, permitted, settings["noise_scale"], settings["scale"], settings["degree"]
        )
        noise_scale = typical_unit(factors.field.noise.diagonal()) ** 0.5
        return Mode(factors.graph, factors.field.denoise, noise_scale=noise_scale, factors=factors)

    def site_values(self, fit: LearnedGraph, permitted: np.ndarray) -> SiteValues | None:
        factors, size = _factors_of(fit), len(fit.nodes)
        if not len(factors.graph.weight):
            return None
        keys = np.union1d(fit.edge_keys(), factors.graph.source * size + factors.graph.target)
        positive = ("strength", "relative_noise_scale", "relative_common_variance")
        return SiteValues(
            settings={
                "scale": factors.scale,
                "noise_scale": fit.origin.settings["noise_scale"],
                "degree": size,  # so high that every allowed pair is certainly an edge
            },
            keys=keys,
            values={"strength": fit.weights_at(keys) * factors.scale**2, **factors.sites},
            supports=dict.fromkeys(positive, constraints.positive),
            weight_site="strength",
            edges_are_given=True,
        )

    def field(self, fit: LearnedGraph) -> Field:
        return _factors_of(fit).field


def _factors_of(fit: LearnedGraph) -> FactorFit:
    assert fit.origin.factors is not None  # `learn` always returns them
    return fit.origin.factors
