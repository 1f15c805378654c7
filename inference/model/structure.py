"""Which latent sites can be solved exactly, and why the others cannot."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_models.empirical import Rule

from ..errors import ImproperPosteriorError
from ..linalg.base import SingularError
from ..tracing.affinity import Dependence, degrees, dependence
from ..tracing.program import Program, trace
from . import families
from .arguments import Key
from .call import Call, float64
from .families import Residuals
from .missing import unwrap
from .watch import Watch

COORDINATE_LIMIT = 5_000_000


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
        """The same, where these sites are sampled after all."""
        exact = tuple(name for name in self.exact_sites if name not in sites)
        sampled = tuple(name for name in self.reasons if name not in exact)
        reasons = {**self.reasons, **{name: why for name in self.exact_sites if name in sites}}
        return Structure(exact, sampled, reasons, self.flat_sites)


class Noise(NamedTuple):
    """A conjugate site that scales every Gaussian site."""

    name: str
    sign: float  # 1 for a variance, -1 for a precision
    prior: tuple[int, ...]  # the variables of `families.noise_prior`


@dataclass(frozen=True, eq=False)
class Analysis:
    """A traced model. Fields name variables of `program`, whose inputs are the latent sites."""

    call: Call
    program: Program
    shapes: Mapping[str, tuple[int, ...]]  # of the inputs: the coordinates of each latent site
    block: tuple[str, ...]  # the sites that are jointly Gaussian given the others
    rows: Mapping[str, Residuals]  # of the Gaussian sites that read the block
    others: Mapping[str, tuple[int, ...]]  # of the remaining sites; the log density comes first
    embedded: Mapping[str, int]  # the values of the sites whose coordinates are not their values
    zero_sum: Mapping[str, np.ndarray]
    noise: Noise | None
    structure: Structure
    # For each prior that is taken from all the rows, the constants that hold it, and its rule.
    empirical: Mapping[str, tuple[Sequence[int], Rule]]
    has_event: Mapping[str, bool]  # whether the last axis of a site's rows lies within one event

    def with_priors(self, priors: Mapping[str, Any]) -> Analysis:
        """With these parameters of the empirical priors, in place of the stand-ins."""
        constants = dict(self.program.constants)
        for name, (variables, _) in self.empirical.items():
            constants.update(zip(variables, jax.tree.leaves(priors[name]), strict=True))
        return replace(self, program=replace(self.program, constants=constants))

    def of_priors(self, sites: Sequence[str]) -> Analysis:
        """The part that these sites and the noise need, which holds none of the data."""
        rows = {name: self.rows[name] for name in sites if name in self.rows}
        others = {name: self.others[name] for name in sites if name in self.others}
        kept = [v for group in (*rows.values(), *others.values()) for v in group]
        program = self.program.only([*kept, *(self.noise.prior if self.noise else ())])
        call = replace(self.call, arguments={}, watch=Watch())
        return replace(self, call=call, program=program, rows=rows, others=others)


def read(call: Call, traced: tuple[Key, ...] = ()) -> Analysis:
    """Trace a call and prove its structure. `traced` arguments become further inputs."""
    size = sum(prod(call.sites[name].shape) for name in call.named("latent"))
    if size > COORDINATE_LIMIT:
        raise ValueError(
            f"the latent sites have {size:,} entries, past the limit of {COORDINATE_LIMIT:,}. Use "
            "fewer."
        )
    excluded: dict[str, str] = {}
    while True:
        program, found, facts, empirical = _trace(call, excluded, traced)
        latent = call.named("latent")
        depends = dependence(program, [*latent, *[None] * len(traced)])
        reasons, block = _choose(call, found, facts, depends, excluded)
        # These were read as Gaussian, but turn out to need their plain density.
        again = {name: reasons[name] for name in found["embedded"] if name not in block}
        for name, rows in found["rows"].items():
            if depends[rows.power].reads:
                again[name] = "its mask or scale depends on a latent site"
        if not again:
            break
        excluded |= again

    noise = _conjugate_noise(program, found, facts, depends, latent, block)
    if noise:
        reasons[noise.name] = "a conjugate scale of every Gaussian site"
    exact = tuple(name for name in latent if name in block or (noise and name == noise.name))
    sampled = tuple(name for name in latent if name not in exact)
    rows = {
        name: rows
        for name, rows in found["rows"].items()
        if not sampled or name in block or depends[rows.residual].reads.intersection(block)
    }
    structure = Structure(exact, sampled, reasons, tuple(facts["flat"]))
    shapes, zero_sum = facts["shapes"], facts["zero_sum"]
    others = {k: v for k, v in found["others"].items() if not (noise and k == noise.name)}
    has_event = {name: call.sites[name].event_dim > 0 for name in rows}
    solved = (shapes, block, rows, others, found["embedded"], zero_sum, noise, structure)
    return Analysis(call, program, *solved, empirical, has_event)


def _trace(call: Call, excluded: Mapping[str, str], traced: tuple[Key, ...]) -> tuple:
    latent = call.named("latent")
    shapes = {name: call.sites[name].shape for name in latent}
    subspace = {
        name: free
        for name in latent
        if name not in excluded and (free := call.sites[name].coordinates) is not None
    }
    shapes |= subspace
    facts: dict[str, Any] = {"shapes": shapes, "zero_sum": {}, "flat": [], "type": {}, "sign": {}}
    facts["why"] = {}

    def densities(sites: dict, inputs: dict) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {"rows": {}, "others": {}, "embedded": {}, "noise": {}}
        for name, site in sites.items():
            if site["type"] != "sample":
                continue
            base, mask = unwrap(site["fn"])
            facts["type"][name] = type(base).__name__
            facts["why"][name] = getattr(base, "why_not_conjugate", None)
            flat_at_times = bool(call.empirical_rules) and isinstance(mask, jax.core.Tracer)
            if name in inputs and (flat_at_times or families.is_improper(base, mask)):
                facts["flat"].append(name)
            if name in subspace:
                found["embedded"][name] = site["value"]
                if (groups := families.zero_sum_groups(base, shapes[name])) is not None:
                    facts["zero_sum"][name] = groups
            if families.is_flat(base) and name not in excluded:
                continue
            if families.is_gaussian(site) and name not in excluded:
                coordinates = inputs[name] if name in subspace else None
                found["rows"][name] = families.rows(site, coordinates)
            elif name in inputs and (prior := families.noise_prior(site)):
                facts["sign"][name], found["noise"][name] = prior
                found["others"][name] = prior[1]
            else:
                density = site["fn"].log_prob(site["value"])
                total = jnp.sum(density if site["scale"] is None else density * site["scale"])
                bounds = jax.tree.leaves(site["fn"].support) if name in inputs else []
                found["others"][name] = (total, *bounds)
        return found

    program, found, empirical = _run(call, shapes, subspace, traced, densities)
    order = list(call.sites)
    found = {k: {n: v[n] for n in order if n in v} for k, v in found.items()}
    return program, found, facts, empirical


def _choose(
    call: Call, found: dict, facts: dict, depends: dict[int, Dependence], excluded: Mapping
) -> tuple[dict[str, str], tuple[str, ...]]:
    """The reason for each latent site, and the largest set of sites that do not clash."""
    latent = call.named("latent")
    against: dict[str, str] = {}
    for name in latent:
        if name in found["others"]:
            plain = f"its {facts['type'][name]} prior is not Gaussian"
            against[name] = excluded.get(name) or facts["why"][name] or plain
    for name, variables in found["others"].items():
        what = "factor" if call.sites[name].kind == "factor" else f"{facts['type'][name]} site"
        for variable in variables:
            for read in depends[variable].reads:
                op = depends[variable].clashes.get(frozenset([read]))
                how = f" through {op.describe()}" if op and what == "factor" else ""
                against.setdefault(
                    read, f"it enters the {what} {name!r}{how}, which is not Gaussian"
                )
    pairs: dict[frozenset[str], str] = {}
    for name, rows in found["rows"].items():
        for read in depends[rows.scale].reads:
            against.setdefault(read, f"the scale of {name!r} depends on {read!r}")
        for sites, op in depends[rows.residual].clashes.items():
            names = " and ".join(map(repr, sorted(sites)))
            why = (
                f"the mean of {name!r} is not linear in {names}: it passes through {op.describe()}"
            )
            if len(sites) == 1:
                against.setdefault(min(sites), why)
            else:
                pairs.setdefault(sites, why)
        for read in depends[rows.extra].reads:
            against.setdefault(read, f"the normalising constant of {name!r} depends on {read!r}")

    pairs = {sites: why for sites, why in pairs.items() if sites.isdisjoint(against)}
    if pairs:
        import networkx as nx

        clashes = nx.Graph(sorted(map(sorted, pairs)))
        for component in nx.connected_components(clashes):
            compatible = nx.complement(nx.Graph(clashes.edges(sorted(component))))
            nx.set_node_attributes(
                compatible, {n: prod(facts["shapes"][n]) for n in component}, "n"
            )
            kept = set(nx.max_weight_clique(compatible, "n")[0])
            for name in component - kept:
                against[name] = next(why for sites, why in pairs.items() if name in sites)
    reasons = {
        name: against.get(name, "Gaussian, and linear wherever it is used") for name in latent
    }
    return reasons, tuple(name for name in latent if name not in against)


def _conjugate_noise(
    program: Program, found: dict, facts: dict, depends: dict, latent: tuple, block: tuple
) -> Noise | None:
    """The normal-inverse-gamma pattern: every scale is proportional to the noise sd."""
    rest = [name for name in latent if name not in block]
    if len(rest) != 1 or rest[0] not in found["noise"]:
        return None
    name = rest[0]
    noise = Noise(name, facts["sign"][name], found["noise"][name])
    elsewhere = [v for other, vs in found["others"].items() if other != name for v in vs]
    if any(depends[v].reads for v in (*elsewhere, *noise.prior)):
        return None
    power = degrees(program, latent.index(name))
    for rows in found["rows"].values():
        if (power[rows.residual], power[rows.scale], power[rows.extra]) != (0, noise.sign / 2, 0):
            return None
    if prod(facts["shapes"][name]) > 1 and not _separate(program, found, facts, depends, noise):
        return None
    return noise


def _separate(program: Program, found: dict, facts: dict, depends: dict, noise: Noise) -> bool:
    """Whether each row follows one entry of a vector of variances, and the residuals none."""
    rows = found["rows"].values()
    scales = program.only(r.scale for r in rows)
    free = not any(noise.name in depends[v].reads for r in rows for v in (r.residual, r.extra))
    return free and noise_groups(scales, facts["shapes"], noise.name, noise.sign) is not None


def noise_groups(
    scales: Program, shapes: Mapping[str, tuple[int, ...]], name: str, sign: float, *data: Any
) -> list[np.ndarray] | None:
    """For each entry of some scales, the entry of the noise site that it follows, if just one.

    The scales are already proved to be algebraic and homogeneous, so one irregular point tells.
    """
    codes = np.log(np.arange(prod(shapes[name])) + np.pi)

    def at(sds: np.ndarray) -> list[np.ndarray]:
        value = (sds ** (2 * sign)).reshape(shapes[name])
        return scales(*(value if n == name else np.zeros(()) for n in shapes), *data)

    found = []
    for probed, unit in zip(at(codes), at(np.ones_like(codes)), strict=True):
        with np.errstate(invalid="ignore"):
            ratio = np.nan_to_num(probed / unit, nan=codes[0])
        group = np.minimum(np.searchsorted(codes, ratio * (1 - 1e-12)), len(codes) - 1)
        if not np.allclose(codes[group], ratio, rtol=1e-12, atol=0):
            return None
        found.append(np.asarray(group))
    return found


def read_values(
    call: Call,
    block: Mapping[str, tuple[int, ...]],
    pick: Callable[[dict], Any],
    traced: tuple[Key, ...] = (),
) -> tuple[Program, dict[str, tuple[int, ...]]]:
    """The program from coordinates to what `pick` takes out of a trace, and its inputs' shapes."""
    shapes = {name: block.get(name, call.sites[name].shape) for name in call.named("latent")}
    subspace = [name for name in block if call.sites[name].coordinates is not None]
    return _run(call, shapes, subspace, traced, lambda sites, _: pick(sites))[0], shapes


def _run(
    call: Call,
    shapes: Mapping[str, tuple[int, ...]],
    subspace: Container[str],
    traced: tuple[Key, ...],
    pick: Callable[[dict, dict], Any],
) -> tuple[Program, Any, dict[str, tuple[list[int], Rule]]]:
    """Trace `pick(sites, coordinates)`, with the coordinates and `traced` arguments for inputs.

    The stand-ins for empirical priors are traced too, and then become constants of the program.
    """
    rules = call.empirical_rules

    def picked(values: list[Any], data: list[Any], priors: list[Any]) -> Any:
        inputs = dict(zip(shapes, values, strict=True))
        bound = call.with_values(dict(zip(traced, data, strict=True))) if traced else call
        embedded = {
            n: partial(families.embed, coordinates=x) for n, x in inputs.items() if n in subspace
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


def coordinate_name(call: Call, shapes: Mapping[str, tuple[int, ...]], coordinate: int) -> str:
    """Such as w[income]."""
    for site, shape in shapes.items():
        if coordinate < prod(shape):
            if not shape or call.sites[site].coordinates is not None:
                return site
            places = zip(call.dims[site], np.unravel_index(coordinate, shape), strict=True)
            labels = [call.coords[dim][i] if dim in call.coords else i for dim, i in places]
            return f"{site}[{', '.join(map(str, labels))}]"
        coordinate -= prod(shape)
    raise IndexError(coordinate)


def improper(
    call: Call, shapes: Mapping[str, tuple[int, ...]], error: SingularError
) -> ImproperPosteriorError:
    """The error that names an undetermined direction."""
    weights = np.abs(error.direction)
    names = list(shapes)  # where outputs share a factor, the direction is that of any one of them
    if len(weights) == sum(map(prod, shapes.values())):
        names = [
            coordinate_name(call, shapes, int(i))
            for i in np.flatnonzero(weights >= 1e-6 * weights.max())[:7]
        ]
    return ImproperPosteriorError(
        "the posterior is improper: neither a prior nor the data determine "
        f"{', '.join(names[:6]) + ', and more' * (len(names) > 6)}. Give a proper prior, drop a "
        "redundant column, or add rows. (A stream with flat priors may start from no rows.)"
    )
