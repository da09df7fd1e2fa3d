"""The errors that users see without a traceback."""


class UserError(Exception):
    """An error that the user can correct. The message names the cause and the fix."""


class Interrupted(BaseException):
    """SIGTERM, or a scheduler's request to stop. Like KeyboardInterrupt, it passes `except Exception`."""


def format_error(error: Exception) -> str:
    """Return the message for `error`: a UserError, or an OSError such as a full disk."""
    if isinstance(error, OSError) and error.strerror:
        file_suffix = f": {error.filename}" if error.filename else ""
        return f"{error.strerror}{file_suffix}. Put that right, and run the same command again."
    return str(error)
