"""The exceptions that users are meant to read."""


class UserError(ValueError):
    """A mistake in what was asked for. The command line prints it without a traceback."""


class OutOfMemory(UserError):
    """The device cannot give, or cannot bind, a buffer of the size needed."""
