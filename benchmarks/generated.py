"""Hold the package to NumPyro's own density on generated models.

    python benchmarks/generated.py 0 5000

It prints each model that is not right as it goes, and then the counts. With `--with NAME`
it also counts the models that have this feature, such as a family. It fails if any answer is wrong,
or if the package crashes on a model that NumPyro takes.
"""

import argparse
import gc
import sys
import time
from collections import Counter
from pathlib import Path

import jax

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from generator.judge import judge

CLEAR_EVERY = 500  # models; JAX keeps every program that it has compiled


def main() -> int:
    parser = argparse.ArgumentParser(description="Check generated models, one for each seed.")
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="one past the last seed")
    parser.add_argument("--with", dest="feature", help="a feature to count, such as CAR")
    options = parser.parse_args()
    gc.set_threshold(100_000)  # JAX's caches hold so many objects that a collection is slow
    seeds, reasons = range(options.start, options.stop), Counter[tuple[str, str]]()
    for seed in seeds:
        _, verdict, reason, features = judge(seed)
        reasons[verdict, reason] += 1
        if options.feature in features:
            reasons[verdict, f"of these, with {options.feature}"] += 1
        if verdict != "right":
            print(f"{seed} {verdict}: {reason} [{', '.join(features)}]", flush=True)
        if (seed + 1) % CLEAR_EVERY == 0:
            jax.clear_caches()
    print(f"\n{len(seeds):,} models, JAX {jax.__version__}, {time.process_time():.0f} s of CPU")
    for (verdict, reason), count in sorted(reasons.items()):
        print(f"{count:6,}  {verdict}: {reason}")
    return any(verdict in ("wrong", "crashed") for verdict, _ in reasons)


if __name__ == "__main__":
    sys.exit(main())
