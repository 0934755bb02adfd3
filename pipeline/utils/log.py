"""Logging setup for entry points. Library code only calls its module's logger."""

import logging
import sys


class _StderrHandler(logging.Handler):
    """A handler that looks up `sys.stderr` per record, because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        print(prefix + self.format(record), file=sys.stderr, flush=True)


def configure_logging() -> None:
    """Send the package's messages, from INFO up, to standard error."""
    logger = logging.getLogger("pipeline")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO)
    # A dependency may install a root handler, which would print each message a second time.
    logger.propagate = False
