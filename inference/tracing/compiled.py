"""Compile a function once for each program, whatever data it closes over."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256
from threading import Lock
from typing import Any

import jax
import numpy as np

# XLA's batched LAPACK calls wait for its thread pool, and deadlock if other programs fill it.
_BATCHED_LAPACK = Lock()


@dataclass(unsafe_hash=True)
class _Program:
    identity: bytes
    lowered: Any = field(compare=False)


def _compile(program: _Program, effort: int) -> Any:
    lowered, program.lowered = program.lowered, None  # the cache must not keep the user's data
    return lowered.compile({"xla_backend_optimization_level": effort})


_PROGRAMS_KEPT = 32  # enough for the fits and reports of a few models, and their memory is bounded
_cached = lru_cache(maxsize=_PROGRAMS_KEPT)(_compile)


def compile_with_data(
    function: Callable[..., Any], *example: Any, effort: int = 3
) -> Callable[..., Any]:
    """`function` in float64, returning NumPy arrays, for arguments shaped like `example`.

    Closed-over arrays become arguments. XLA is slow on large constants, and new data of the same
    shapes then give the same program, which is not compiled again. `effort` is LLVM's
    optimisation level: below 2, random number generators compile several times faster.
    """
    with jax.enable_x64(True):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*example)
        data = jax.device_put(list(closed.consts))
        count, jaxpr = len(data), [closed.jaxpr]
        run = jax.jit(
            lambda flat: jax.core.eval_jaxpr(jaxpr[0], flat[:count], *flat[count:]),
            keep_unused=True,
        )
        flat = [*data, *jax.tree.leaves(example)]
        lowered = run.lower(flat)
        module: Any = lowered.compiler_ir()
        text = lowered.as_text()
        main = next(op for op in module.body.operations if hasattr(op, "arguments"))
        # The text shows neither a callback's function nor data that JAX passes by itself.
        complete = "callback" not in text and len(main.arguments) == len(flat)
        identity = sha256(text.encode()).digest()
        executable = (_cached if complete else _compile)(_Program(identity, lowered), effort)
        jaxpr.clear()
    layout: Any = jax.tree.structure(shapes)

    turn = _BATCHED_LAPACK if re.search(r"@lapack_.*tensor<(\d+x){3}", text) else nullcontext()

    def compiled(*args: Any) -> Any:
        with turn, jax.enable_x64(True):
            return layout.unflatten(map(np.asarray, executable([*data, *jax.tree.leaves(args)])))

    return compiled
