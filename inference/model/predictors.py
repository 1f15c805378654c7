"""Find the linear predictors through which densities that are not Gaussian read the block.

A predictor is what a distribution's argument was before its link function: the η of
`Poisson(exp(η) * exposure)`. No family is named, since the site's own `log_prob` does the rest.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

from ..tracing.affinity import dependence
from ..tracing.numpy_forms import is_entrywise
from ..tracing.primitives import Role
from ..tracing.program import Op, Program
from .traced_sites import Other, TracedModel

Objection = tuple[frozenset[str], str]  # a site or a pair that cannot be in the block, and why

_MIXING = (Role.DOT, Role.LINEAR, Role.SCAN)  # each result reads many entries, so it is no link


class Likelihood(NamedTuple):
    """The log densities of some sites, as a function of predictors that are affine in the block."""

    sites: tuple[str, ...]
    predictors: Mapping[int, tuple[int, ...]]  # variables of the model's program, and their shapes
    program: Program  # from the latent sites and then the predictors, to each site's log density


NO_LIKELIHOOD = Likelihood((), {}, Program())


class _Source(NamedTuple):
    """The variables that a value is a function of, and whether that function is not linear."""

    predictors: frozenset[int]
    curved: bool


def likelihood_over(
    model: TracedModel, block: Collection[str]
) -> tuple[Likelihood, list[Objection]]:
    """The densities that read `block`, and the objections that they raise to it."""
    program, names = model.program, [name if name in block else None for name in model.shapes]
    sources = _sources(program, names)
    own = {
        name: _predictors_of(program, site.density.log_density, site.arguments, sources)
        for name, site in model.sites.items()
        if isinstance(site.density, Other) and site.density.log_density in sources
    }
    shapes = dict(zip(program.inputs, model.shapes.values(), strict=True))
    for op in program.ops:
        shapes.update(zip(op.outputs, (x.aval.shape for x in op.eqn.outvars), strict=True))
    predictors = {v: shapes[v] for variables in own.values() for v in variables}
    densities = [model.not_gaussian[name][0] for name in own]
    likelihood = Likelihood(tuple(own), predictors, program.cut([*predictors]).only(densities))
    return likelihood, list(_objections(model, names, likelihood, own))


def _objections(
    model: TracedModel,
    names: Sequence[str | None],
    likelihood: Likelihood,
    own: dict[str, list[int]],
) -> Iterator[Objection]:
    sizes = {v: prod(shape) for v, shape in likelihood.predictors.items()}
    depends = dependence(model.program.only(likelihood.predictors), names)
    past = dependence(likelihood.program, [*names, *[None] * len(likelihood.predictors)])
    for (name, predictors), density in zip(own.items(), likelihood.program.outputs, strict=True):
        for read in past[density].reads:
            yield frozenset([read]), f"it enters {name!r} other than by a linear predictor"
        for variable in predictors:
            for sites, op in depends[variable].clashes.items():
                yield sites, f"the predictor of {name!r} passes through {op.describe()}"
            if sizes[variable] == 1 < max(sizes[v] for v in predictors):
                for read in depends[variable].reads:
                    yield frozenset([read]), f"it sets a parameter that all of {name!r} shares"


def _predictors_of(
    program: Program, density: int, arguments: Sequence[int], sources: dict[int, _Source]
) -> list[int]:
    """Those that the density needs. An ordinal site, for one, also holds cutpoints − η."""
    given = {v for argument in arguments if argument in sources for v in sources[argument][0]}
    kept: list[int] = []
    for variable in sorted(given & program.only([density]).variables):
        if program.cut(kept).only([variable]).variables & sources.keys() & set(program.inputs):
            kept.append(variable)
    return kept


def _sources(program: Program, names: Sequence[str | None]) -> dict[int, _Source]:
    """For each variable that reads a named input, the predictors that it comes from."""
    named = (v for v, name in zip(program.inputs, names, strict=True) if name is not None)
    sources, latent = {v: _Source(frozenset([v]), False) for v in named}, set(program.inputs)
    for op in program.ops:
        if not latent.isdisjoint(op.inputs):
            latent.update(op.outputs)
        if not sources.keys().isdisjoint(op.inputs):
            through = _carried(op, sources, latent)
            sources |= {v: through or _Source(frozenset([v]), False) for v in op.outputs}
    return sources


def _carried(op: Op, sources: dict[int, _Source], latent: set[int]) -> _Source | None:
    """The source of an operation that is a part of a link, or None if it makes a new predictor."""
    given = [sources[v] for v in op.inputs if v in sources]
    joined = frozenset().union(*(source.predictors for source in given))
    if op.role in _MIXING:
        return None
    if all(source.curved for source in given):
        return _Source(joined, True)
    if any(source.predictors != joined for source in given):
        return None
    linear = all(i in op.data for i, v in enumerate(op.inputs) if v in sources)
    linear &= op.role is not Role.CUSTOM and not (op.role is Role.MULTIPLY and len(given) > 1)
    if not linear or any(source.curved for source in given):
        return _Source(joined, True)
    # An offset or a factor that is data may as well belong to the link.
    size = op.eqn.outvars[0].aval.size
    plain = all(
        (v in sources and x.aval.size == size) or v not in latent
        for v, x in zip(op.inputs, op.eqn.invars, strict=True)
    )
    return given[0] if plain and is_entrywise(op.eqn) else None
