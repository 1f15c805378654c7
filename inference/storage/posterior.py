"""A posterior as plain content: its model, its arguments, and its rows or its draws."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from ..model.call import Call
from ..model.structure import Structure
from ..posteriors.closed_form import ClosedForm
from ..posteriors.empirical import EmpiricalPrior, NoisePrior
from ..posteriors.fitted import Fitted
from ..posteriors.sampled import Sampled
from ..posteriors.solution import Solution
from ..rows.rows import RowBlock, Rows
from ..samplers.chains import Chains
from .arguments import arguments_content, batches_from
from .models import fingerprint_content, hold_to_fingerprint, model_content, model_from

Content = dict[str, Any]


def posterior_content(post: Fitted, *, model_is_left_out: bool) -> Content:
    """`model_is_left_out` says that this is for a file, which cannot hold a user's model."""
    solution, structure = post.solution, post.structure
    content = {
        "method": post.method,
        "structure": structure and _structure_content(structure),
        "model": model_content(post.layout.model),
        "fingerprint": fingerprint_content(post, for_file=model_is_left_out),
        "arguments": arguments_content(post.batches),
        "has_all_rows": post.has_rows,
    }
    if isinstance(solution, ClosedForm):
        return content | {"closed_form": _closed_form_content(solution)}
    assert solution.chains is not None
    sampled = {
        "draws": dict(solution.chains.draws),
        "sample_stats": dict(solution.chains.stats),
        "pareto_k": solution.chains.pareto_k,
        "log_evidence": solution.log_evidence,
        "log_evidence_error": solution.log_evidence_error,
    }
    return content | {"sampled": sampled}


def posterior_from(content: Content) -> Content:
    """The fields of `Fitted`. The model is not run."""
    batches = batches_from(content["arguments"], model_from(content["model"]))
    if content["fingerprint"]:
        hold_to_fingerprint(batches.first, content["fingerprint"])
    solution: Solution
    if "closed_form" in content:
        solution = ClosedForm(batches.first, **closed_form_fields(content["closed_form"]))
    else:
        solution = sampled_from(content["sampled"], batches.first)
    return {
        "solution": solution,
        "batches": batches,
        "method": content["method"],
        "structure": structure_from(content["structure"]),
        "has_rows": content["has_all_rows"],
    }


def _structure_content(structure: Structure) -> Content:
    return {
        "exact_sites": list(structure.exact_sites),
        "sampled_sites": list(structure.sampled_sites),
        "flat_sites": list(structure.flat_sites),
        "reasons": dict(structure.reasons),
    }


def structure_from(content: Mapping[str, Any] | None) -> Structure | None:
    if content is None:
        return None
    exact, sampled, flat = (tuple(content[f"{k}_sites"]) for k in ("exact", "sampled", "flat"))
    return Structure(exact, sampled, content["reasons"], flat)


def sampled_from(content: Content, call: Call, kind: type[Sampled] = Sampled) -> Sampled:
    chains = Chains(content["draws"], content["sample_stats"], content["pareto_k"])
    return kind(call, chains, content["log_evidence"], content["log_evidence_error"])


def _closed_form_content(solution: ClosedForm) -> Content:
    (prior, noise), empirical = solution.priors, solution.empirical
    return {
        "coordinates": [{"site": k, "shape": list(x)} for k, x in solution.shapes.items()],
        "zero_sum_groups": solution.zero_sum,
        "noise": None if noise is None else _noise_content(noise),
        "prior": _rows_content(prior),
        "data": _rows_content(solution.data),
        "data_sites": list(solution.data_sites),
        "empirical_prior_sites": None if empirical is None else list(empirical.sites),
        "takes_more_rows": not solution.closed,
    }


def closed_form_fields(content: Content) -> Content:
    """The fields of a closed form, but for its call."""
    shapes = {block["site"]: tuple(block["shape"]) for block in content["coordinates"]}
    columns, noise = sum(map(prod, shapes.values())) + 1, content["noise"]
    empirical = content["empirical_prior_sites"]
    return {
        "shapes": shapes,
        "zero_sum": content["zero_sum_groups"],
        "noise": None if noise is None else _noise_from(noise),
        "prior": _rows_from(content["prior"], columns),
        "data": _rows_from(content["data"], columns),
        "data_sites": tuple(content["data_sites"]),
        "empirical": None if empirical is None else EmpiricalPrior(empirical),
        "closed": not content["takes_more_rows"],
    }


def _noise_content(noise: NoisePrior) -> Content:
    site = {"site": noise.name, "shape": list(noise.shape), "is_precision": bool(noise.sign < 0)}
    return site | {"concentration": noise.a, "rate": noise.b, "log_norm": noise.c}


def _noise_from(content: Content) -> NoisePrior:
    site = content["site"], tuple(content["shape"]), -1.0 if content["is_precision"] else 1.0
    return NoisePrior(*site, content["concentration"], content["rate"], content["log_norm"])


def _rows_content(rows: Rows) -> Content:
    blocks = [{"matrix": block.matrix, "group": block.group} for block in rows.blocks]
    content = {"blocks": blocks, "log_norm": float(rows.log_norm), "counts": rows.counts}
    return content if rows.origin is None else content | {"origin": rows.origin}


def _rows_from(content: Content, columns: int) -> Rows:
    keys, origin = np.arange(columns), content.get("origin")
    blocks = tuple(RowBlock(block["matrix"], keys, block["group"]) for block in content["blocks"])
    height = sum(block.matrix.shape[0] for block in blocks)
    return Rows(blocks, content["log_norm"], content["counts"], height, origin=origin)
