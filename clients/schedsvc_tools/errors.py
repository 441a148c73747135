"""The error that the tools raise for their user."""


class ToolError(Exception):
    """A tool cannot go on. The message says why, and a command prints it as it is."""
