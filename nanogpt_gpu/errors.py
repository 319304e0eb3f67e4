"""The one exception that users are meant to read."""


class UserError(ValueError):
    """A mistake in what was asked for. The command line prints it without a traceback."""
