"""The package's own exceptions."""


class NotConjugateError(ValueError):
    """The model has no closed-form posterior."""


class MisreadError(NotConjugateError):
    """What was read from a model is not NumPyro's density of it."""


class ModelChangedError(ValueError):
    """A result's model no longer computes what it did when it was fitted."""


class ImproperPosteriorError(ValueError):
    """Neither the prior nor the data determine some direction of the latent sites."""
