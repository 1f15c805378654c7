"""The learners of `smooth_signals` and `log_degree`, which share the solver in alternation.py."""

from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpyro.distributions import constraints

from ppl_models.signals import Nodes
from ppl_models.smoothness import check_settings, node_scales

from ..alternation import Penalty, smoothed
from ..fit import LearnedGraph
from ..sparsity import learn_smooth
from ..summary import Centred
from .base import Learner, Limits, Mode, Settings, SignalSite, SiteValues


def _denoised(values: np.ndarray, scales: np.ndarray, **graph: Any) -> np.ndarray:
    """The likeliest signals in the readings' units. A reading that is left alone keeps its bits."""
    if (scales == 1).all():
        return smoothed(values, **graph)
    found = smoothed(values / scales, **graph)
    return np.where(found == values / scales, values, found * scales)


class _SmoothnessLearner(Learner):
    # A scan of all pairs is quadratic in the nodes.
    limits = Limits(nodes=200_000, remedy="Learn it a region at a time")
    density_settings = ("degree", "beta")
    fills_gaps = True
    barrier: ClassVar[bool]  # whether a log barrier keeps the degrees up, or else a fixed trace

    def require_settings(self, size: int, settings: Settings) -> None:
        check_settings(size, settings["alpha"], settings["beta"], settings["degree"])

    def learn(self, data: Centred, nodes: Nodes, settings: Settings) -> Mode:
        settings, own = dict(settings), data.about_own_means()
        centred = np.where(own.missing, 0, own.rows) if own is not data else data.rows
        scales = node_scales(centred, data.seen, settings.pop("standardize"), settings["beta"])
        data = data.rescaled(scales)
        graph, penalty = learn_smooth(data, nodes, self.barrier, **settings)
        denoise = partial(
            _denoised, scales=scales, means=data.means, edges=graph.edges, penalty=penalty
        )
        return Mode(graph, denoise, alpha=penalty.alpha, beta=penalty.beta, node_scales=scales)

    def _settings(self, fit: LearnedGraph) -> Settings:
        """The keywords that give this fit with no search."""
        return {"alpha": fit.alpha, "beta": fit.beta, "standardize": fit.standardized}

    def _signal_site(self, fit: LearnedGraph, name: str, entries: np.ndarray) -> SignalSite:
        units = fit.node_scales * fit.origin.data.rescaled(fit.node_scales).spread
        return SignalSite(name, entries, self._penalty(fit).pull, units)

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
            settings=self._settings(fit),
            keys=permitted,
            values={"shares": shares, "denoised": fit.signals},
            supports={"shares": constraints.simplex},
            weight_site="shares",
            signal_site=self._signal_site(fit, "denoised", every_entry),
        )

    def settings_for_share(self, fit: LearnedGraph, share: float) -> Settings:
        """Every term but β's is a sum over rows, so β shrinks with them."""
        penalty = self._penalty(fit)
        scaled = {"beta": penalty.beta * share, "degree": None}
        return {**fit.origin.settings, **self._settings(fit), **scaled}


class LogDegreeLearner(_SmoothnessLearner):
    """Alternates between the weights and the gaps. The readings themselves are not smoothed."""

    barrier = True

    def site_values(self, fit: LearnedGraph, permitted: np.ndarray) -> SiteValues:
        gaps = np.flatnonzero(np.isnan(fit.readings))
        return SiteValues(
            settings=self._settings(fit),
            keys=permitted,
            values={"weights": fit.weights_at(permitted), "gaps": np.ravel(fit.signals)[gaps]},
            supports={"weights": constraints.positive},
            weight_site="weights",
            signal_site=self._signal_site(fit, "gaps", gaps) if len(gaps) else None,
        )

    def settings_for_share(self, fit: LearnedGraph, share: float) -> Settings:
        """Only the distances are sums over rows, so both α and β shrink with them."""
        penalty = self._penalty(fit)
        scaled = {"alpha": penalty.alpha * share, "beta": penalty.beta * share, "degree": None}
        return {**fit.origin.settings, **self._settings(fit), **scaled}
