"""Compile a function once for each program, whatever data it closes over."""

import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256
from threading import Lock
from typing import Any, NamedTuple

import jax
import numpy as np

# XLA's batched LAPACK calls wait for its thread pool, and deadlock if other programs fill it.
_BATCHED_LAPACK = Lock()


@dataclass(unsafe_hash=True)
class _Program:
    identity: bytes
    lowered: Any = field(compare=False)


def _compile(program: _Program, effort: int) -> Future:
    lowered, program.lowered = program.lowered, None  # the cache must not keep the user's data
    thread = ThreadPoolExecutor(1)
    executable = thread.submit(
        jax.enable_x64(True)(lowered.compile), {"xla_backend_optimization_level": effort}
    )
    thread.shutdown(wait=False)
    return executable


_PROGRAMS_KEPT = 32  # enough for the fits and reports of a few models, and their memory is bounded
_cached = lru_cache(maxsize=_PROGRAMS_KEPT)(_compile)


class Compiled(NamedTuple):
    """A function that returns NumPy arrays."""

    executable: Future
    data: list[Any]
    shapes: Any  # of its results
    turn: AbstractContextManager

    def __call__(self, *args: Any) -> Any:
        with self.turn, jax.enable_x64(True):
            found = self.executable.result()([*self.data, *jax.tree.leaves(args)])
            return jax.tree.unflatten(jax.tree.structure(self.shapes), map(np.asarray, found))


def compile_with_data(function: Callable[..., Any], *example: Any, effort: int = 3) -> Compiled:
    """`function` in float64, for arguments shaped like `example`.

    XLA compiles on a thread of its own, and the first call waits for it.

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
    batched = re.search(r"@lapack_.*tensor<(?!1x\d+x\d+xf)(\d+x){3}", text)
    turn = _BATCHED_LAPACK if batched else nullcontext()
    return Compiled(executable, data, shapes, turn)
