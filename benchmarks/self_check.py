"""What the check against NumPyro's density adds to a first call and to a warm one."""

import json
import sys
from statistics import median
from types import SimpleNamespace

import numpy as np
import numpyro
import numpyro.distributions as dist
from measure import fresh, row, seconds, table, warm

from ppl_inference import exact, fit
from ppl_inference.api import exact as exact_backend
from ppl_inference.api import fit as fit_backend
from ppl_models import linear_regression


def multilevel(X, y):
    group = np.arange(len(y)) % 20
    w = numpyro.sample("w", dist.Normal(0, 5).expand([X.shape[1]]))
    spread, noise = (numpyro.sample(name, dist.HalfNormal(2)) for name in ("spread", "noise"))
    effect = numpyro.sample("effect", dist.Normal(0, spread).expand([20]))
    numpyro.sample("y", dist.Normal(X @ w + effect[group], noise), obs=y)


CASES = {
    "`exact`, 500 × 10": (exact, linear_regression, 500, 10),
    "`exact`, 100,000 × 100": (exact, linear_regression, 100_000, 100),
    "`exact`, 1,000,000 × 10": (exact, linear_regression, 1_000_000, 10),
    "`exact`, 200 × 5,000": (exact, linear_regression, 200, 5000),
    "`fit`, multilevel, 400 × 2": (fit, multilevel, 400, 2),
}


def first_and_warm(case, checked):
    backend, model, rows, columns = CASES[case]
    if not checked:
        exact_backend.check_closed_form = lambda *_: None
        fit_backend.marginal_probes = lambda *_: None
        fit_backend.SelfCheck = lambda _: SimpleNamespace(require_read_right=lambda _: None)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns))
    y = X @ rng.normal(size=columns) + rng.normal(size=rows)

    def job():
        return backend(model, X, y).mean["w"]

    return seconds(job), warm(job, 15)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(first_and_warm(sys.argv[1], sys.argv[2] == "checked")))
        sys.exit()
    table("Call", "First call: adds, s", "Warm without, ms", "Warm: adds, ms", "Warm: adds")
    for case in CASES:
        runs = [[fresh(__file__, case, way) for way in ("checked", "not")] for _ in range(3)]
        (first, again), (plain_first, plain) = (
            map(median, zip(*way, strict=True)) for way in zip(*runs, strict=True)
        )
        added = again - plain
        row(case, first - plain_first, 1e3 * plain, 1e3 * added, f"{added / plain:.0%}")
