"""Exceptions that end a command, and credential redaction for error messages."""

import re

URL_USER_INFO_PATTERN = r"(?<=://)[^/\s]*@"
SECRET_QUERY_PARAMETER_PATTERN = r"(?i)([?&][\w-]*(?:password|pwd|token|secret|key|sig)\w*=)[^&\s]*"


class PipelineError(Exception):
    """An error that the user can fix. Commands print its message without a traceback."""


class Interrupted(BaseException):
    """Raised on SIGINT or SIGTERM. It is not an `Exception`, so that libraries do not catch it."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def redact_credentials(text: str) -> str:
    """Remove `user:password@` and the values of secret query parameters from URLs in `text`."""
    text = re.sub(URL_USER_INFO_PATTERN, "", text)
    return re.sub(SECRET_QUERY_PARAMETER_PATTERN, r"\1", text)
