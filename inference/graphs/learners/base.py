"""What the rest of the package needs from the learner of a graph model.

Every graph model is a NumPyro model whose first argument is `signals`, and which has the keywords
`degree`, `allowed` and `forbidden`. If it can also be given a known graph, that is `laplacian`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpyro.distributions.constraints import Constraint

from ppl_models.signals import Nodes

from ..alternation import Learned
from ..calibration import calibrate
from ..field import Field
from ..fit import LearnedGraph
from ..selection import FactorFit
from ..summary import Centred

Settings = Mapping[str, Any]  # a model's keywords, with the defaults filled in


@dataclass(frozen=True)
class Limits:
    """The sizes beyond which a model is refused."""

    nodes: int  # in `learn_graph`
    remedy: str  # what to do with more nodes, as the first half of a sentence
    # The nodes in `fit`, for a model whose deterministic sites `weights` and `edge` give a
    # posterior over graphs. With None, `fit` treats it like any other model.
    sampled_nodes: int | None = None


@dataclass(frozen=True)
class Mode:
    """What a learner found. All but the first two fields are kept in the `LearnedGraph`."""

    graph: Learned
    denoise: Callable[[np.ndarray], np.ndarray]  # from rows of readings to their likeliest signals
    alpha: float | None = None
    beta: float | None = None
    noise_scale: float | None = None
    factors: FactorFit | None = None
    negative: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    node_scales: np.ndarray | float = 1.0


@dataclass(frozen=True)
class SignalSite:
    """A latent site that holds entries of the denoised signals.

    Given the graph, a row of signals, each in its node's unit, has the precision L + diag(pull).
    """

    name: str
    entries: np.ndarray  # the flat position in `fit.signals` of each of the site's values
    pull: Callable[[np.ndarray], np.ndarray]  # of some entries, from whether they are gaps
    units: np.ndarray  # of the nodes


@dataclass(frozen=True)
class SiteValues:
    """A learned graph in the terms of its NumPyro model, for `cross_check`."""

    settings: Settings  # the keywords, but for `allowed`, under which the fit is the model's mode
    keys: np.ndarray  # the pairs to allow, as `permitted_keys` writes them
    values: Mapping[str, np.ndarray]  # of every latent site
    supports: Mapping[str, Constraint]  # `positive` or `simplex`; a site left out is real
    weight_site: str  # the site that is proportional to the weights of those pairs
    signal_site: SignalSite | None = None
    edges_are_given: bool = False  # whether the fit is the mode only among graphs on its own edges


@dataclass(frozen=True)
class SamplerStart:
    """How `fit` samples a model's graphs."""

    settings: Settings  # that replace the user's, in the chains and in the result
    shortcuts: Settings  # for the chains alone, which leave the density as it is
    values: Mapping[str, np.ndarray]  # of every latent site, to start near; or of none


class Learner(ABC):
    """Finds the mode of one graph model. It holds no state."""

    limits: ClassVar[Limits]
    # The keywords by which a user sets the number of edges. Without any, the data decide.
    density_settings: ClassVar[tuple[str, ...]] = ("degree",)
    # Whether the learner tests its edges, and so leaves independent nodes apart by itself.
    tests_edges: ClassVar[bool] = False
    # Whether gaps are filled from a node's neighbours, which overstates a gappy node's edges.
    fills_gaps: ClassVar[bool] = False

    @abstractmethod
    def require_settings(self, size: int, settings: Settings) -> None:
        """Raise ValueError unless the settings suit a graph of `size` nodes."""

    @abstractmethod
    def learn(self, data: Centred, nodes: Nodes, settings: Settings) -> Mode:
        """The mode of the model under these settings."""

    @abstractmethod
    def site_values(self, fit: LearnedGraph, permitted: np.ndarray) -> SiteValues | str:
        """The fit as values of the model's latent sites, or else why it cannot be checked.

        `permitted` holds the keys of the pairs that the user allowed. The weights must be read
        from `fit.laplacian`, since that is what the check is to vouch for.
        """

    def sampler_start(self, data: Centred, nodes: Nodes, settings: Settings) -> SamplerStart:
        """What `fit` needs in order to sample graphs, if `limits` allows that."""
        raise NotImplementedError

    def settings_for_share(self, fit: LearnedGraph, share: float) -> Settings:
        """The settings that ask for the same graph from a share of the rows, for stability."""
        return fit.origin.settings

    def field(self, fit: LearnedGraph) -> Field:
        """The distribution of a row, for `denoise`. By default, one is fitted on the graph."""
        return calibrate(fit.origin.data.rescaled(fit.node_scales), fit.laplacian).times(
            fit.node_scales
        )
