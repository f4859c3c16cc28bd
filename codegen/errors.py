"""The one kind of exception that qgen raises on purpose."""


class Error(Exception):
    """A refusal. Its message names the cause."""


class MissingExtra(Error, ImportError):
    """An optional dependency is not installed."""
