"""The package's own exceptions."""


class NotConjugateError(ValueError):
    """The model has no closed-form posterior."""


class ImproperPosteriorError(ValueError):
    """Neither the prior nor the data determine some direction of the latent sites."""
