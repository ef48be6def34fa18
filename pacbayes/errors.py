"""The one exception that users are meant to see."""


class PACBayesError(ValueError):
    """Bad input or a broken assumption. The message gives the cause and the way out."""
