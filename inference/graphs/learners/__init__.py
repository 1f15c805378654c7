"""One learner for each graph model. This table is the only place that lists the models."""

from collections.abc import Callable
from typing import Any

from ppl_models import graph_factor_analysis, log_degree, smooth_signals

from .base import Learner
from .factor_analysis import FactorAnalysisLearner
from .smoothness import LogDegreeLearner, SmoothSignalsLearner

LEARNERS: dict[Callable[..., Any], Learner] = {
    graph_factor_analysis: FactorAnalysisLearner(),
    smooth_signals: SmoothSignalsLearner(),
    log_degree: LogDegreeLearner(),
}
