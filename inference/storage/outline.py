"""What a file records of a model's sites, so that a posterior can be read without the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, NoReturn

import numpy as np

from ..model.batches import Batches
from ..model.call import Call
from ..model.outline import Site
from ..model.replay import replay, size_of
from ..posteriors.closed_form import ClosedForm
from ..posteriors.fitted import Fitted
from ..posteriors.sampled import Sampled
from ..posteriors.solution import Solution
from ..rows.design import Design
from ..tracing.forms import Block, Form
from .posterior import Content, closed_form_fields, sampled_from, structure_from

# A deterministic site is recorded if it has no more entries than this, or than the latent sites
# together. That takes in contrasts and non-centred effects, but not one value for each row.
FEW_ENTRIES = 100


def outline_content(post: Fitted) -> Content:
    """The sites with their labels, and the values of those that the solution does not give."""
    call, solution = post.layout, post.solution
    most = max(FEW_ENTRIES, size_of(call, solution.latent))
    derived = [name for name in solution.deterministic if name in post.mean]
    small = [name for name in derived if size_of(call, [name]) <= most]
    content = {
        "sites": [_site_content(site, call) for site in call.sites.values()],
        "coords": dict(call.coords),
        "empirical_priors": list(call.empirical_rules),
        "derived_sites": derived,
    }
    if isinstance(solution, ClosedForm):
        return content | {"linear_maps": _linear_maps(solution, small)}
    assert solution.chains is not None
    chains = solution.draws()
    shape = next(iter(chains.values())).shape[:2]
    joined = {name: x.reshape(prod(shape), *x.shape[2:]) for name, x in chains.items()}
    found = replay(call, joined, [name for name in small if name not in solution.chains.draws])
    return content | {"draws": {k: x.reshape(*shape, *x.shape[1:]) for k, x in found.items()}}


def _site_content(site: Site, call: Call) -> Content:
    return {
        "name": site.name,
        "kind": site.kind,
        "shape": list(site.shape),
        "dims": call.dims.get(site.name),
        "event_axes": site.event_dim,
        "discrete": bool(site.discrete),
        "coordinate_shape": None if site.coordinates is None else list(site.coordinates),
    }


def _linear_maps(solution: ClosedForm, derived: list[str]) -> Content:
    """For each site that has one, the matrix that gives it from the coordinates and a final 1."""
    sites, keys, maps = solution.call.sites, np.arange(solution.size + 1), {}
    for name in [*(k for k in solution.shapes if sites[k].coordinates is not None), *derived]:
        form = solution.site_forms[name]
        if form is not None and (name in solution.shapes or solution.groups_of(form) is not None):
            maps[name] = Design(form, keys).sparse
    return maps


@dataclass(frozen=True)
class MissingModel:
    """Takes the place of a model that `load` was not given."""

    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.error("this")

    def error(self, what: str) -> ValueError:
        return ValueError(
            f"{what} needs the model {self.name}, and the posterior was loaded without it. Pass "
            "it, as in load(path, model=...)."
        )


@dataclass(frozen=True, eq=False)
class _RecordedCall(Call):
    """A call that answers from the outline, since its model cannot be run."""

    recorded: Mapping[str, Any] = field(default_factory=dict)

    @property
    def sites(self) -> dict[str, Site]:
        return self.recorded["sites"]

    @property
    def dims(self) -> dict[str, list[str]]:
        return self.recorded["dims"]

    @property
    def coords(self) -> dict[str, Any]:
        return self.recorded["coords"]

    @property
    def empirical_rules(self) -> dict[str, Any]:
        return self.recorded["rules"]


@dataclass(frozen=True, eq=False)
class _RecordedClosedForm(ClosedForm):
    maps: Mapping[str, Any] = field(default_factory=dict)

    @property
    def site_forms(self) -> dict[str, Form | None]:
        keys, sites = np.arange(self.size + 1)[:, None], self.call.sites
        return {k: Form(sites[k].shape, (Block(m, keys),)) for k, m in self.maps.items()}

    def sample(self, n: int, seed: int) -> dict[str, np.ndarray]:
        points, variance = self.sample_coordinates(n, seed)
        found, points = self.values_at(points, variance), np.c_[points, np.ones(n)]
        for name in self.deterministic:
            found[name] = (self.maps[name] @ points.T).T.reshape(n, *self.call.sites[name].shape)
        return found


class _RecordedDraws(Sampled):
    def sample(self, n: int, seed: int) -> dict[str, np.ndarray]:
        return self.picked(n, seed, self.deterministic)


def recorded_posterior(content: Content) -> Content:
    """The fields of a `Fitted` that has no model, and only the sites that the file can give."""
    outline, solution = content["outline"], content.get("closed_form") or content["sampled"]
    if "sampled" in content:
        solution = solution | {"draws": solution["draws"] | outline["draws"]}
    known = outline["linear_maps"] if "closed_form" in content else solution["draws"]
    readable = set(outline["derived_sites"]).intersection(known)
    sites = [s for s in outline["sites"] if s["kind"] != "deterministic" or s["name"] in readable]
    recorded = {
        "sites": {site["name"]: _site_from(site) for site in sites},
        "dims": {site["name"]: site["dims"] for site in sites if site["dims"] is not None},
        "coords": outline["coords"],
        "rules": dict.fromkeys(outline["empirical_priors"]),
    }
    call = _RecordedCall(MissingModel(content["model"]["name"]), (), 0, {}, recorded=recorded)
    found: Solution
    if "closed_form" in content:
        fields: Content = closed_form_fields(solution) | {"empirical": None}
        found = _RecordedClosedForm(call, **fields, maps=known)
    else:
        found = sampled_from(solution, call, _RecordedDraws)
    return {
        "solution": found,
        "batches": Batches(call, ()),
        "method": content["method"],
        "structure": structure_from(content["structure"]),
    }


def _site_from(content: Content) -> Site:
    free = content["coordinate_shape"]
    kind = content["name"], content["kind"], tuple(content["shape"])
    free = None if free is None else tuple(free)
    return Site(*kind, {}, content["event_axes"], content["discrete"], free)
