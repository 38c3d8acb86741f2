"""Everything that boundprop raises on purpose, and how it quotes other errors."""


class BoundpropError(Exception):
    """The base of every error that names a mistake in a model, a specification or a file."""


class SpecError(BoundpropError, ValueError):
    """A specification or an option is malformed, or does not fit the network."""


class ModelError(BoundpropError, ValueError):
    """A model cannot be read, or its import does not agree with it."""


class UnsupportedError(ModelError):
    """A model uses operations that cannot be bounded. The message lists them all."""


class FormatError(BoundpropError, ValueError):
    """A file is damaged, ambiguous or past a stated limit."""


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
