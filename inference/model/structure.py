"""Which latent sites can be solved exactly, and why the others cannot."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import jax
import numpy as np

from ..errors import ImproperPosteriorError
from ..linalg.base import SingularError
from ..tracing.affinity import dependence
from ..tracing.program import Program
from .block import choose_block, choose_predicted_block
from .call import Call
from .containers import Key
from .families import Residuals
from .labels import entry_label
from .noise import Noise, conjugate_noise
from .predictors import NO_LIKELIHOOD, Likelihood
from .traced_sites import Empirical, Shapes, TracedModel, trace_sites
from .watch import Watch

COORDINATE_LIMIT = 5_000_000  # latent entries; past it, a factorisation would exhaust the memory
_INVOLVED = 1e-6  # of an undetermined direction's largest entry; smaller entries are rounding error
_FEW_SCALES = 4  # parameters of a log-variance, which are simply sampled
_MOST_NAMED = 6  # coordinates in one error message


@dataclass(frozen=True)
class Structure:
    """What `analyze` found. Print it for the reasons."""

    exact_sites: tuple[str, ...]
    sampled_sites: tuple[str, ...]
    reasons: Mapping[str, str]  # for every latent site
    flat_sites: tuple[str, ...] = ()  # those with an improper prior

    def __repr__(self) -> str:
        width = max(map(len, self.reasons), default=0)
        return "\n".join(
            f"{name:<{width}}  {'exact  ' if name in self.exact_sites else 'sampled'}  {reason}"
            for name, reason in self.reasons.items()
        )

    def sampling(self, sites: Sequence[str], why: str) -> Structure:
        """This structure with some exact sites sampled after all, for the reason `why`."""
        exact = tuple(name for name in self.exact_sites if name not in sites)
        sampled = tuple(name for name in self.reasons if name not in exact)
        reasons = {**self.reasons, **{name: why for name in self.exact_sites if name in sites}}
        return Structure(exact, sampled, reasons, self.flat_sites)


@dataclass(frozen=True, eq=False)
class Analysis:
    """A traced model. Fields name variables of `program`, whose inputs are the latent sites."""

    call: Call
    program: Program
    shapes: Shapes  # of the inputs: the coordinates of each latent site
    block: tuple[str, ...]  # the sites that are jointly Gaussian given the others
    residuals: Mapping[str, Residuals]  # of the Gaussian sites that read the block
    others: Mapping[str, tuple[int, ...]]  # see `TracedModel.not_gaussian`; without the noise
    embedded: Mapping[str, int]  # the values of the sites whose coordinates are not their values
    zero_sum: Mapping[str, np.ndarray]  # see `families.Subspace.constraints`
    noise: Noise | None
    structure: Structure
    # For each prior that is taken from all the rows, the constants that hold it, and its rule.
    empirical: Empirical
    has_event: Mapping[str, bool]  # whether the last axis of a site's rows lies within one event
    likelihood: Likelihood  # the other densities that read the block, if any may
    sampled_size: int  # the unconstrained values of the sites outside the block

    def with_priors(self, priors: Mapping[str, Any]) -> Analysis:
        """This analysis with real parameters for the empirical priors, in place of stand-ins."""
        constants = dict(self.program.constants)
        for name, (variables, _) in self.empirical.items():
            constants.update(zip(variables, jax.tree.leaves(priors[name]), strict=True))
        return replace(self, program=replace(self.program, constants=constants))

    def without_block(self, why: str) -> Analysis:
        """This analysis with every site sampled after all, for the reason `why`."""
        size = self.sampled_size + sum(prod(self.shapes[name]) for name in self.block)
        structure = self.structure.sampling(self.structure.exact_sites, why)
        nothing: dict[str, Any] = {"residuals": {}, "embedded": {}, "zero_sum": {}, "block": ()}
        return replace(self, structure=structure, sampled_size=size, **nothing)

    def of_priors(self, sites: Sequence[str]) -> Analysis:
        """The part of the analysis that these sites and the noise need. It holds no data."""
        residuals = {name: self.residuals[name] for name in sites if name in self.residuals}
        others = {name: self.others[name] for name in sites if name in self.others}
        kept = [v for group in (*residuals.values(), *others.values()) for v in group]
        program = self.program.only([*kept, *(self.noise.prior if self.noise else ())])
        call = replace(self.call, arguments={}, watch=Watch())
        return replace(self, call=call, program=program, residuals=residuals, others=others)


def read(call: Call, traced: tuple[Key, ...] = (), *, predicted: bool = False) -> Analysis:
    """Trace a call and prove its structure.

    Args:
        traced: arguments that become further inputs.
        predicted: whether any density may read the block, through linear predictors. The block is
            then only about Gaussian, and no site is exact.
    """
    size = sum(prod(call.sites[name].shape) for name in call.named("latent"))
    if size > COORDINATE_LIMIT:
        raise ValueError(
            f"the latent sites have {size:,} entries, past the limit of {COORDINATE_LIMIT:,}. Use "
            "fewer."
        )
    latent = call.named("latent")
    excluded: dict[str, str] = {}
    while True:
        model = trace_sites(call, excluded, traced)
        depends = dependence(model.program, [*latent, *[None] * len(traced)])
        if predicted:
            block, reasons, likelihood = choose_predicted_block(model, depends, excluded)
        else:
            (block, reasons), likelihood = (
                choose_block(call, model, depends, excluded),
                NO_LIKELIHOOD,
            )
        embedded = {
            n: site.embedded for n, site in model.sites.items() if site.embedded is not None
        }
        # These were read as Gaussian, but turn out to need their plain density.
        again = {name: reasons[name] for name in embedded if name not in block}
        for name, rows in model.gaussian.items():
            if depends[rows.power].reads:
                again[name] = "its mask or scale depends on a latent site"
            elif predicted and _has_modelled_scale(call, model, name, depends[rows.scale].reads):
                again[name] = "its scale has a predictor"
        if not again:
            break
        excluded |= again

    others = model.not_gaussian
    if noise := None if predicted else conjugate_noise(model, depends, block):
        reasons[noise.name] = "a conjugate scale of every Gaussian site"
        del others[noise.name]
    exact = tuple(name for name in latent if name in block or (noise and name == noise.name))
    exact = () if predicted else exact
    sampled = tuple(name for name in latent if name not in exact)
    gaussian = {
        name: rows
        for name, rows in model.gaussian.items()
        if not sampled or name in block or depends[rows.residual].reads.intersection(block)
    }
    about = {name: site.about for name, site in model.sites.items()}
    return Analysis(
        call=call,
        program=model.program,
        shapes=model.shapes,
        block=block,
        residuals=gaussian,
        others=others,
        embedded=embedded,
        zero_sum={n: a.sum_constraints for n, a in about.items() if a.sum_constraints is not None},
        noise=noise,
        structure=Structure(exact, sampled, reasons, tuple(n for n in about if about[n].improper)),
        empirical=model.empirical,
        has_event={name: call.sites[name].event_dim > 0 for name in gaussian},
        likelihood=likelihood,
        sampled_size=sum(about[name].free_size for name in latent if name not in block),
    )


def _has_modelled_scale(call: Call, model: TracedModel, name: str, reads: Iterable[str]) -> bool:
    """Whether the scales of an observed site follow several values on the reals."""
    real = [site for site in reads if model.sites[site].about.on_the_reals]
    several = sum(prod(model.shapes[site]) for site in real) > _FEW_SCALES
    return several and name not in model.shapes and model.sites[name].about.distribution == "Normal"


def zero_sum_groups(analysis: Analysis) -> np.ndarray | None:
    """For each coordinate, the group in which it must sum to zero, or -1."""
    if not analysis.zero_sum:
        return None
    parts, used = [], 0
    for name in analysis.block:
        own = analysis.zero_sum.get(name)
        parts.append(np.full(prod(analysis.shapes[name]), -1) if own is None else own + used)
        used = max(used, parts[-1].max(initial=-1) + 1)
    return np.concatenate(parts)


def coordinate_name(call: Call, shapes: Shapes, coordinate: int) -> str:
    """The name of one coordinate of the flattened and joined sites, such as w[income]."""
    for site, shape in shapes.items():
        if coordinate < prod(shape):
            on_subspace = call.sites[site].coordinates is not None  # a coordinate is then no entry
            return site if on_subspace or not shape else entry_label(call, site, coordinate)
        coordinate -= prod(shape)
    raise IndexError(coordinate)


def improper(call: Call, shapes: Shapes, error: SingularError) -> ImproperPosteriorError:
    """The error that names an undetermined direction."""
    weights = np.abs(error.direction)
    names = list(shapes)  # where outputs share a factor, the direction is that of any one of them
    if len(weights) == sum(map(prod, shapes.values())):
        involved = np.flatnonzero(weights >= _INVOLVED * weights.max())[: _MOST_NAMED + 1]
        names = [coordinate_name(call, shapes, int(i)) for i in involved]
    listed = ", ".join(names[:_MOST_NAMED]) + ", and more" * (len(names) > _MOST_NAMED)
    return ImproperPosteriorError(
        "the posterior is improper, or too nearly so for double precision: neither a prior nor "
        f"the data determine {listed}. Give a proper or a narrower prior, drop a redundant column, "
        "or add rows. If a tiny scale ties one site to another, widen it or compute the site. (A "
        "large sparse model needs its scales within about 10⁶ of each other. A stream with flat "
        "priors may start from no rows.)"
    )
