"""The random choices of one run of a generated model, and the values that it has so far."""

import jax.numpy as jnp
import numpy as np


class Choices:
    """A model makes a new one from its seed on every run, so every run is the same model."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.made = []  # the names of the choices, which describe the model
        self.gaussian = []  # flat values that are affine in the Gaussian sites
        self.real = []  # flat values of the other latent sites
        self.positive = []  # those of them that are positive
        self.variance = None  # a conjugate noise variance
        self.depth = 0  # of expressions within expressions
        self._sites = 0

    def name(self, stem):
        self._sites += 1
        return f"{stem}{self._sites}"

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def integer(self, low, high):
        """From `low` to `high`, both included."""
        return int(self.rng.integers(low, high + 1))

    def among(self, *options):
        return options[self.rng.integers(len(options))]

    def named(self, table):
        """One entry of a table, whose name goes into the description."""
        self.made.append(name := self.among(*table))
        return table[name]

    def maybe(self, name, probability):
        """Whether to use a feature, whose name then goes into the description."""
        if used := self.chance(probability):
            self.made.append(name)
        return used

    def data(self, *shape):
        return self.rng.normal(size=shape) * 0.7

    def weights(self, *shape):
        return self.rng.uniform(0.5, 1.8, shape)

    def flags(self, *shape):
        return np.asarray(self.rng.random(shape) < 0.6)

    def index(self, size, *shape, outside=0):
        """Indices with repeats and negative entries, up to `outside` past either end."""
        return np.asarray(self.rng.integers(-size - outside, size + outside, shape))

    def covariance(self, size, *batch):
        root = self.data(*batch, size, size)
        return root @ root.mT / size + np.eye(size) / 2

    def fitted(self, value, *shape):
        """A value's entries, repeated or dropped to fill a shape."""
        flat, size = jnp.ravel(value), int(np.prod(shape))
        if flat.size == 1:
            return jnp.broadcast_to(flat[0], shape)
        if flat.size != size:
            flat = flat[np.resize(self.rng.permutation(flat.size), size)]
        return flat.reshape(shape)
