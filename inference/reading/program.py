import jax, numpy as np
def evaluate(f, *a):
    return jax.tree.map(np.asarray, jax.jit(f)(*a))
