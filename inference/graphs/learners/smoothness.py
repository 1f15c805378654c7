"""The learners of `smooth_signals` and `log_degree`, which share the solver in alternation.py."""

from functools import partial
from typing import ClassVar

import numpy as np
from numpyro.distributions import constraints

from ppl_models.signals import Nodes
from ppl_models.smoothness import check_settings

from ..alternation import Penalty, smoothed
from ..fit import LearnedGraph
from ..sparsity import learn_smooth
from ..summary import Centred
from .base import Learner, Limits, Mode, Settings, SignalSite, SiteValues


class _SmoothnessLearner(Learner):
    # A scan of all pairs is quadratic in the nodes.
    limits = Limits(nodes=200_000, remedy="Learn it a region at a time")
    density_settings = ("degree", "beta")
    fills_gaps = True
    barrier: ClassVar[bool]  # whether a log barrier keeps the degrees up, or else a fixed trace

    def require_settings(self, size: int, settings: Settings) -> None:
        check_settings(size, settings["alpha"], settings["beta"], settings["degree"])

    def learn(self, data: Centred, nodes: Nodes, settings: Settings, independent: bool) -> Mode:
        graph, penalty = learn_smooth(data, nodes, self.barrier, **settings)
        denoise = partial(smoothed, means=data.means, edges=graph.edges, penalty=penalty)
        return Mode(graph, denoise, alpha=penalty.alpha, beta=penalty.beta)

    def _penalty(self, fit: LearnedGraph) -> Penalty:
        assert fit.alpha is not None and fit.beta is not None  # `learn` always returns them
        return Penalty(fit.alpha, fit.beta, self.barrier)


class SmoothSignalsLearner(_SmoothnessLearner):
    """Alternates between the weights, whose sum is fixed, and the denoised signals."""

    barrier = False

    def site_values(self, fit: LearnedGraph, permitted: np.ndarray) -> SiteValues:
        shares = fit.weights_at(permitted) * 2 / len(fit.nodes)
        every_entry = np.arange(fit.readings.size)
        return SiteValues(
            settings={"alpha": fit.alpha, "beta": fit.beta},
            keys=permitted,
            values={"shares": shares, "denoised": fit.signals},
            supports={"shares": constraints.simplex},
            weight_site="shares",
            signal_site=SignalSite("denoised", every_entry, self._penalty(fit).pull),
        )

    def settings_for_share(self, fit: LearnedGraph, share: float) -> Settings:
        """Every term but β's is a sum over rows, so β shrinks with them."""
        penalty = self._penalty(fit)
        scaled = {"alpha": penalty.alpha, "beta": penalty.beta * share, "degree": None}
        return {**fit.origin.settings, **scaled}


class LogDegreeLearner(_SmoothnessLearner):
    """Alternates between the weights and the gaps. The readings themselves are not smoothed."""

    barrier = True

    def site_values(self, fit: LearnedGraph, permitted: np.ndarray) -> SiteValues:
        gaps = np.flatnonzero(np.isnan(fit.readings))
        return SiteValues(
            settings={"alpha": fit.alpha, "beta": fit.beta},
            keys=permitted,
            values={"weights": fit.weights_at(permitted), "gaps": np.ravel(fit.signals)[gaps]},
            supports={"weights": constraints.positive},
            weight_site="weights",
            signal_site=SignalSite("gaps", gaps, self._penalty(fit).pull) if len(gaps) else None,
        )

    def settings_for_share(self, fit: LearnedGraph, share: float) -> Settings:
        """Only the distances are sums over rows, so both α and β shrink with them."""
        penalty = self._penalty(fit)
        scaled = {"alpha": penalty.alpha * share, "beta": penalty.beta * share, "degree": None}
        return {**fit.origin.settings, **scaled}
