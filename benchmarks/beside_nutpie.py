"""`fit` beside nutpie's sampling alone, which leaves out its compiling.

PyMC needs an older NumPy, so name a Python that has it and nutpie: `beside_nutpie.py PYTHON`.
"""

import json
import pickle
import subprocess
import sys
import time

import numpy as np

NAMES = "cbpp", "epil", "contraception", "verbagg", "grouseticks"


def by_nutpie(family, X, groups, *data):
    """The median ESS a second of three seeds, on the non-centred form."""
    import arviz
    import nutpie
    import pymc as pm

    with pm.Model() as model:
        total = X @ pm.Normal("w", 0, 2.5, shape=X.shape[1])
        for name, index in groups.items():
            effects = pm.Normal(name, shape=int(index.max()) + 1)
            total += pm.HalfNormal(f"{name}_sd", 1.25) * effects[index]
        if family == "poisson":
            pm.Poisson("y", pm.math.exp(total), observed=data[0])
        elif family == "binomial":
            pm.Binomial("y", data[0], logit_p=total, observed=data[1])
        else:
            pm.Bernoulli("y", logit_p=total, observed=data[0])
    compiled, rates = nutpie.compile_pymc_model(model), []
    for seed in range(3):
        start = time.perf_counter()
        tree = nutpie.sample(compiled, draws=1000, chains=4, seed=seed, progress_bar=False)
        elapsed = time.perf_counter() - start
        rates.append(min(float(x.min()) for x in arviz.ess(tree).data_vars.values()) / elapsed)
    return float(np.median(rates))


def compare(python):
    from likelihoods import median
    from measure import row, table
    from outcomes import OUTCOMES

    table("Model", "fit, ESS/s", "nutpie's sampling, ESS/s", "÷ nutpie")
    ratios = []
    for name in NAMES:
        model, *args = OUTCOMES[name]()
        problem = pickle.dumps([model.__name__, *args], protocol=4)
        done = subprocess.run([python, __file__], input=problem, stdout=subprocess.PIPE, check=True)
        peer, rate = json.loads(done.stdout.splitlines()[-1]), median(name, "fit", "centred")[1]
        ratios.append(rate / peer)
        row(name, rate, peer, ratios[-1])
    row("**Geometric mean**", "", "", float(np.exp(np.log(ratios).mean())))


if __name__ == "__main__":
    if sys.argv[1:]:
        compare(sys.argv[1])
    else:
        print(json.dumps(by_nutpie(*pickle.load(sys.stdin.buffer))))
