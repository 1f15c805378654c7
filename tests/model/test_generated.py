"""A short run of the model generator. `benchmarks/generated.py` makes the long one."""

import importlib
from collections import Counter

import pytest
from generator.judge import SELF_CHECK, judge

from ppl_inference.model import families
from ppl_inference.rows import whiten
from ppl_inference.tracing import forms

SEEDS = [*range(1, 21), 182]  # the last has a compressed row that is all rounding error


def test_generated_models_are_read_right():
    outcomes = list(map(judge, SEEDS))
    faults = [o for o in outcomes if o.verdict in ("wrong", "crashed") or SELF_CHECK in o.reason]
    assert not faults
    right = Counter(o.reason for o in outcomes if o.verdict == "right")
    assert set(right) == {"closed form", "conjugate noise", "marginal"}
    assert right.total() >= 0.8 * len(SEEDS)


def _larger_residuals(site, coordinates, rows=families.residuals_of):
    found = rows(site, coordinates)
    return found._replace(residual=found.residual * 1.001)


@pytest.mark.parametrize(
    ("module", "name", "fault"),
    [
        (whiten, "_LOG_ROOT_2PI", 0.919),
        (families, "residuals_of", _larger_residuals),
        (forms, "value", lambda form, point, value=forms.value: value(form, point) + 1e-4),
    ],
    ids=["normaliser", "residuals", "means"],
)
def test_the_judge_finds_a_small_fault_without_the_self_check(monkeypatch, module, name, fault):
    exact = importlib.import_module("ppl_inference.api.exact")
    monkeypatch.setattr(exact, "check_closed_form", lambda *_: None)
    monkeypatch.setattr(module, name, fault)
    assert any(judge(seed).verdict == "wrong" for seed in SEEDS[:8])
