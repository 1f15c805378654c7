"""Read the rows of a model's prior and data, which are all that its closed form holds."""

from typing import Any

import jax
import numpy as np

from ..errors import NotConjugateError
from ..model.batches import Batches
from ..model.call import Call
from ..model.structure import Analysis, zero_sum_groups
from ..rows.constant import ConstantReader, finite
from .closed_form import ClosedForm
from .empirical import EmpiricalPrior, read_priors

_MOST_REASONS = 5  # in one error message


def closed_form_of(analysis: Analysis, batches: Batches) -> ClosedForm:
    """The closed form of a call. It is factored only when it is first read."""
    call, structure = analysis.call, analysis.structure
    if structure.sampled_sites:
        reasons = [structure.reasons[site] for site in structure.sampled_sites]
        said = [
            f"{s!r} has no closed form: {r}."
            for s, r in zip(structure.sampled_sites, reasons, strict=True)
        ]
        raise NotConjugateError(
            "\n".join([*said[:_MOST_REASONS], "Use fit(), which samples such sites."])
        )
    if not structure.exact_sites:
        raise ValueError("the model has no latent site, so there is nothing to infer.")
    shapes = {name: analysis.shapes[name] for name in analysis.block}

    data_sites = (*call.named("observed"), *call.named("factor"))
    if len(call.named("observed")) > 1 and not batches.fixed_sites >= set(call.named("observed")):
        # An observation that no argument touches, such as a soft constraint, is part of the prior.
        data_sites = tuple(name for name in data_sites if name not in batches.fixed_sites)
    prior_sites = [name for name in call.sites if name not in data_sites]
    outputs = _empirical_outputs(analysis)
    data = finite(ConstantReader(analysis, data_sites, outputs or 1)(), call)
    empirical, parameters = None, None
    if outputs:
        empirical = EmpiricalPrior(prior_sites, analysis)
        parameters = empirical.parameters(call, data)
    if empirical and parameters and _is_the_models_own(parameters, call):
        prior, noise = empirical.priors(call, parameters)
    else:
        empirical, analysis = None, analysis.with_priors(call.empirical_priors)
        prior, noise = read_priors(analysis, prior_sites, outputs or 1)
    fixed = (shapes, zero_sum_groups(analysis), noise, finite(prior, call))
    closed = bool(call.empirical_rules) and not empirical
    return ClosedForm(call, *fixed, data, data_sites, empirical, closed)


def _empirical_outputs(analysis: Analysis) -> int | None:
    """The number of outputs, if the model has just the sites that its empirical prior expects."""
    call, rules = analysis.call, list(analysis.call.empirical_rules.values())
    if len(rules) != 1 or len(call.named("observed")) != 1 or call.named("factor"):
        return None
    expected = rules[0].shapes == [analysis.shapes[name] for name in analysis.block]
    return rules[0].outputs if expected else None


def _is_the_models_own(parameters: dict[str, Any], call: Call) -> bool:
    """A handler around the function that asks for the prior may have changed what the rows mean."""
    (rule,) = call.empirical_rules.values()
    if getattr(call.model, "func", call.model) is rule.model:
        return True
    pairs = zip(*map(jax.tree.leaves, (parameters, call.empirical_priors)), strict=True)
    return all(
        np.allclose(a, b, 1e-6, 1e-9 * np.abs(b[np.isfinite(b)]).max(initial=0)) for a, b in pairs
    )
