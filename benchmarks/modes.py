"""`fit` on forty multimodal problems, with quadrature as the truth.

Run `python benchmarks/modes.py [SEED ...]`. Each seed gives forty problems of its own.
"""

import sys
import time
import warnings

import numpy as np
from measure import row, table
from problems.multimodal import CDF_GAP, EVIDENCE_GAP, FAMILIES, gaps

from ppl_inference import fit


def attempt(family, case, seed):
    """Whether the result is right, whether it warned, its CPU seconds, its gaps and its method."""
    problem = family(np.random.default_rng([seed, FAMILIES.index(family), case]), case)
    start = time.process_time()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        post = fit(problem.model, seed=seed, progress=False)
    taken, (cdf, evidence) = time.process_time() - start, gaps(problem, post)
    warned = any(w.category is UserWarning for w in caught)
    right = cdf < CDF_GAP and abs(evidence) < EVIDENCE_GAP
    return right, warned, taken, float(cdf), float(evidence), post.method.split(", with")[0]


def main(seed):
    table(f"Seed {seed}", "Right", "Warned", "CPU s", "CDF gap", "Evidence gap", "Method")
    found = []
    for family in FAMILIES:
        for case in range(10):
            found.append(attempt(family, case, seed))
            row(f"{family.__name__} {case}", *found[-1])
    right, warned, taken = np.array([outcome[:3] for outcome in found]).T
    print(
        f"\n{right.sum():.0f} of {len(found)} right, {warned.sum():.0f} warned, "
        f"{((1 - right) * (1 - warned)).sum():.0f} wrong without a warning. "
        f"CPU seconds: median {np.median(taken):.2f}, largest {taken.max():.1f}."
    )


if __name__ == "__main__":
    for argument in sys.argv[1:] or ["0"]:
        main(int(argument))
