"""Trace a model into a program, with one typed record for each sample site.

The arrays in a record are JAX's while the model runs. Afterwards they are the numbers of the
program's variables, whose inputs are the coordinates of the latent sites.
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to

from ppl_models.declarations import is_declared_variance_prior
from ppl_models.empirical import Rule

from ..tracing.program import Program, trace
from . import families
from .call import Call, float64
from .containers import Key
from .families import Residuals, ScalePrior
from .missing import unwrap

Shapes = Mapping[str, tuple[int, ...]]
Empirical = dict[str, tuple[list[int], Rule]]  # for each prior, the constants that hold it


class Flat(NamedTuple):
    """A density that is constant on the whole space."""


class Other(NamedTuple):
    """A density of no special form."""

    log_density: Any
    bounds: tuple[Any, ...]  # of a latent site's support, which may depend on other sites


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class About:
    """What is known of a site's distribution without the values of other sites."""

    distribution: str  # the name of its class
    improper: bool
    free_size: int  # the unconstrained values of a latent site
    on_the_reals: bool  # whether its support is the whole space
    why_not_conjugate: str | None  # if it is not read as Gaussian
    sum_constraints: np.ndarray | None  # see `families.Subspace`


class TracedSite(NamedTuple):
    """One sample site: the form of its density, and what else the analysis needs of it."""

    density: Residuals | ScalePrior | Flat | Other
    about: About
    embedded: Any = None  # the site's value, if its coordinates are those of a subspace
    arguments: tuple[Any, ...] = ()  # the value and the parameters, if the density is `Other`


class TracedModel(NamedTuple):
    """A program, and the records that name its variables."""

    program: Program
    shapes: Shapes  # of the program's inputs: the coordinates of each latent site
    sites: dict[str, TracedSite]  # in the model's order
    empirical: Empirical

    @property
    def gaussian(self) -> dict[str, Residuals]:
        """The residuals of each Gaussian site."""
        return {n: s.density for n, s in self.sites.items() if isinstance(s.density, Residuals)}

    @property
    def not_gaussian(self) -> dict[str, tuple[int, ...]]:
        """For each site that is neither Gaussian nor flat, the variables that set its density."""
        return {
            name: tuple(jax.tree.leaves(site.density))
            for name, site in self.sites.items()
            if isinstance(site.density, ScalePrior | Other)
        }


def trace_sites(call: Call, excluded: Container[str], traced: tuple[Key, ...]) -> TracedModel:
    """Trace the density of every sample site.

    Args:
        excluded: sites that get their plain density, even if they are Gaussian or flat.
        traced: arguments that become further inputs of the program.
    """
    latent = {name: call.sites[name] for name in call.named("latent")}
    subspaces = {
        name: site.coordinates
        for name, site in latent.items()
        if site.coordinates is not None and name not in excluded
    }
    shapes = {name: site.shape for name, site in latent.items()} | subspaces

    def record(name: str, site: dict[str, Any], inputs: dict[str, Any]) -> TracedSite:
        base, mask = unwrap(site["fn"])
        on_subspace = name in subspaces
        # An empirical prior masks the entries that it leaves flat, which depends on the rows.
        flat_at_times = bool(call.empirical_rules) and isinstance(mask, jax.core.Tracer)
        about = About(
            type(base).__name__,
            name in latent and (flat_at_times or families.is_improper(base, mask)),
            _free_size(base, shapes[name]) if name in latent else 0,
            name in latent and families.is_on_the_reals(base),
            base.why_not_conjugate()
            if is_declared_variance_prior(base)
            else families.objection(site),
            families.sum_constraints(base, shapes[name]) if on_subspace else None,
        )
        coordinates = inputs[name] if on_subspace else None
        density = _density(site, coordinates, latent=name in latent, plain=name in excluded)
        given = jax.tree.leaves((site["value"], site["fn"])) if type(density) is Other else ()
        arguments = tuple(x for x in given if isinstance(x, jax.core.Tracer))
        return TracedSite(density, about, site["value"] if on_subspace else None, arguments)

    def records(sites: dict[str, Any], inputs: dict[str, Any]) -> dict[str, TracedSite]:
        return {n: record(n, site, inputs) for n, site in sites.items() if site["type"] == "sample"}

    program, found, empirical = _trace(call, shapes, subspaces, traced, records)
    in_order = {name: found[name] for name in call.sites if name in found}  # JAX sorts the keys
    return TracedModel(program, shapes, in_order, empirical)


def _free_size(base: Any, shape: tuple[int, ...]) -> int:
    """A simplex or a correlation matrix has fewer unconstrained values than entries."""
    if base.event_dim and not base.support.is_discrete and families.family_of(base) is None:
        shape = biject_to(base.support).inverse_shape(shape)
    return prod(shape)


def _density(
    site: dict[str, Any], coordinates: Any, *, latent: bool, plain: bool
) -> Residuals | ScalePrior | Flat | Other:
    if not plain and families.is_flat(unwrap(site["fn"])[0]):
        return Flat()
    if not plain and families.objection(site) is None:
        return families.residuals_of(site, coordinates)
    if latent and (prior := families.scale_prior(site)):
        return prior
    terms = site["fn"].log_prob(site["value"])
    total = jnp.sum(terms if site["scale"] is None else terms * site["scale"])
    return Other(total, tuple(jax.tree.leaves(site["fn"].support)) if latent else ())


def read_values(
    call: Call, block: Shapes, pick: Callable[[dict], Any], traced: tuple[Key, ...] = ()
) -> tuple[Program, dict[str, tuple[int, ...]]]:
    """The program from coordinates to what `pick` takes out of a trace, and its inputs' shapes.

    Args:
        block: the shapes of the coordinates of the sites that are solved exactly.
    """
    shapes = {name: block.get(name, call.sites[name].shape) for name in call.named("latent")}
    subspaces = [name for name in block if call.sites[name].coordinates is not None]
    return _trace(call, shapes, subspaces, traced, lambda sites, _: pick(sites))[0], shapes


def _trace(
    call: Call,
    shapes: Shapes,
    subspaces: Container[str],
    traced: tuple[Key, ...],
    pick: Callable[[dict, dict], Any],
) -> tuple[Program, Any, Empirical]:
    """Trace `pick(sites, coordinates)`, with the coordinates and `traced` arguments for inputs.

    The stand-ins for empirical priors are traced too, and then become constants of the program.
    """
    rules = call.empirical_rules

    def picked(values: list[Any], data: list[Any], priors: list[Any]) -> Any:
        inputs = dict(zip(shapes, values, strict=True))
        bound = call.with_values(dict(zip(traced, data, strict=True))) if traced else call
        embedded = {
            n: partial(families.embed, coordinates=x) for n, x in inputs.items() if n in subspaces
        }
        given = dict(zip(rules, priors, strict=True))
        return pick(bound.trace(inputs | embedded, priors=given), inputs)

    dtypes = {name: np.int64 if call.sites[name].discrete else np.float64 for name in shapes}
    values = [jax.ShapeDtypeStruct(shape, dtypes[name]) for name, shape in shapes.items()]
    data = [np.asarray(call.arguments[key].value).view() for key in traced]
    priors = [rule.stand_in() for rule in rules.values()]
    with float64(call):
        program, found = trace(picked, values, data, priors)
    spare = iter(program.inputs[len(values) + len(data) :])
    program.inputs, empirical = program.inputs[: len(values) + len(data)], {}
    for (name, rule), prior in zip(rules.items(), priors, strict=True):
        constants = {next(spare): value for value in jax.tree.leaves(prior)}
        program.constants |= constants
        empirical[name] = list(constants), rule
    return program, found, empirical
