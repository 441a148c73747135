"""How a command fails."""


class CommandError(Exception):
    """A failure that the user can mend. It is printed as one message, without a traceback."""
