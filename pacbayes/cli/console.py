"""Notices and errors, as one line each on standard error."""

import logging
import sys


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The stream is looked up each time, since a progress bar replaces it while it shows.
        print(f"warning: {record.getMessage()}", file=sys.stderr)


def show_notices() -> None:
    logger = logging.getLogger("pacbayes")
    if not any(isinstance(handler, _Notices) for handler in logger.handlers):
        logger.addHandler(_Notices(logging.WARNING))
    logger.propagate = False


def show_error(error: object) -> None:
    print(f"error: {error}", file=sys.stderr)
