"""Errors that a user can act on. The command line prints their message and no traceback."""


class LakemillError(Exception):
    """Work failed. The message names the thing, the cause and the remedy."""

    exit_status = 1


class UsageError(LakemillError):
    """The config, the call or the input is wrong, so trying again unchanged cannot help."""

    exit_status = 2


class Interrupted(LakemillError):
    """Work was told to stop and saved its progress. Running it again continues."""

    exit_status = 75  # EX_TEMPFAIL
