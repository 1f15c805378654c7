"""Choose the block: the latent sites that are jointly Gaussian given all the others."""

from collections.abc import Iterable, Iterator, Mapping
from math import prod

from ..tracing.affinity import Dependence
from .call import Call
from .predictors import Likelihood, Objection, likelihood_over
from .traced_sites import Other, Shapes, TracedModel

Depends = Mapping[int, Dependence]  # how each output of the program depends on the latent sites


def choose_block(
    call: Call, model: TracedModel, depends: Depends, excluded: Mapping[str, str]
) -> tuple[tuple[str, ...], dict[str, str]]:
    """The largest block, and for each latent site the reason why it is in or out.

    Args:
        excluded: the reasons for the sites that an earlier round has ruled out.
    """
    latent = call.named("latent")
    against = _not_gaussian(model, excluded, latent)
    objections = [*_entering(call, model, depends), *_to_rows(model, depends)]
    against = _with_dropped(against, objections, model.shapes)
    reasons = {
        name: against.get(name, "Gaussian, and linear wherever it is used") for name in latent
    }
    return tuple(name for name in latent if name not in against), reasons


def choose_predicted_block(
    model: TracedModel, depends: Depends, excluded: Mapping[str, str]
) -> tuple[tuple[str, ...], dict[str, str], Likelihood]:
    """The same for a block that other densities may read through linear predictors.

    Its sites may have any prior on the reals, which is then one of those densities. Only the
    sites outside it get a reason.
    """
    latent = list(model.shapes)
    bounded = [name for name in latent if not model.sites[name].about.on_the_reals]
    against, objections = _not_gaussian(model, excluded, bounded), list(_to_rows(model, depends))
    for name, variables in model.not_gaussian.items():
        # Only a plain log density, which comes first, is split into predictors and the rest.
        for variable in variables[type(model.sites[name].density) is Other :]:
            why = f"it sets the support or the shape of {name!r}"
            objections += [(frozenset([read]), why) for read in depends[variable].reads]
    while True:
        block = tuple(name for name in latent if name not in against)
        likelihood, own = likelihood_over(model, block)
        against = _with_dropped(against, [*objections, *own], model.shapes)
        if against.keys().isdisjoint(block):
            return block, dict(against), likelihood


def _not_gaussian(
    model: TracedModel, excluded: Mapping[str, str], names: Iterable[str]
) -> dict[str, str]:
    return {
        name: excluded.get(name) or str(model.sites[name].about.why_not_conjugate)
        for name in filter(model.not_gaussian.__contains__, names)
    }


def _with_dropped(
    against: dict[str, str], objections: Iterable[Objection], shapes: Shapes
) -> dict[str, str]:
    """The reasons `against` some sites, with those against the fewest more that must go."""
    against = dict(against)
    pairs: dict[frozenset[str], str] = {}
    for sites, why in objections:
        if len(sites) == 1:
            against.setdefault(min(sites), why)
        else:
            pairs.setdefault(sites, why)
    pairs = {sites: why for sites, why in pairs.items() if sites.isdisjoint(against)}
    for name in _fewest_to_drop(list(pairs), shapes):
        against[name] = next(why for sites, why in pairs.items() if name in sites)
    return against


def _entering(call: Call, model: TracedModel, depends: Depends) -> Iterator[Objection]:
    """To each site that enters a density which is not Gaussian."""
    for name, variables in model.not_gaussian.items():
        factor = call.sites[name].kind == "factor"
        what = "factor" if factor else f"{model.sites[name].about.distribution} site"
        for variable in variables:
            for read in depends[variable].reads:
                op = depends[variable].clashes.get(frozenset([read]))
                how = f" through {op.describe()}" if op and factor else ""
                yield (
                    frozenset([read]),
                    f"it enters the {what} {name!r}{how}, which is not read as Gaussian",
                )


def _to_rows(model: TracedModel, depends: Depends) -> Iterator[Objection]:
    """To the sites in which a Gaussian site is not linear."""
    for name, rows in model.gaussian.items():
        for read in depends[rows.scale].reads:
            yield frozenset([read]), f"the scale of {name!r} depends on {read!r}"
        for sites, op in depends[rows.residual].clashes.items():
            names, step = " and ".join(map(repr, sorted(sites))), op.describe()
            yield sites, f"the mean of {name!r} is not linear in {names}: it passes through {step}"
        for read in depends[rows.extra].reads:
            yield frozenset([read]), f"the normalising constant of {name!r} depends on {read!r}"


def _fewest_to_drop(pairs: list[frozenset[str]], shapes: Shapes) -> Iterator[str]:
    """The sites to leave out so that no pair remains, and as many coordinates as possible do."""
    if not pairs:
        return
    import networkx as nx

    clashes = nx.Graph(sorted(map(sorted, pairs)))
    for component in nx.connected_components(clashes):
        compatible = nx.complement(nx.Graph(clashes.edges(sorted(component))))
        nx.set_node_attributes(compatible, {name: prod(shapes[name]) for name in component}, "size")
        yield from component - set(nx.max_weight_clique(compatible, "size")[0])
