"""The way to the caller's logger, which may be of either common kind, and may fail."""

import collections
import contextlib
import functools
import logging
import sys
from typing import Any, Literal

_STANDARD = logging.getLogger("nnsched")
_STANDARD.addHandler(logging.NullHandler())

_Level = Literal["info", "warning"]


class Log:
    def __init__(self, logger: Any, *, at_once: bool = False) -> None:
        """`logger` is a structlog logger, a standard one, or None for the default. With `at_once`, nothing waits."""
        self.logger, self._at_once = _structured(logger), at_once
        self.waiting: collections.deque[tuple[_Level, str, dict[str, object]]] = collections.deque()

    def write(self, level: _Level, event: str, **fields: object) -> None:
        self.note(level, event, **fields)
        self.flush()

    def note(self, level: _Level, event: str, **fields: object) -> None:
        """For the next `flush`, as a logger may call the runtime, and should not find it in the middle of a change."""
        self.waiting.append((level, event, fields))
        if self._at_once:
            self.flush()

    def flush(self) -> None:
        while self.waiting:
            level, event, fields = self.waiting.popleft()
            try:
                getattr(self.logger, level)(event, **fields)
            except Exception as error:
                report_fault(f"the logger has failed on {event}", error)


def report_fault(what: str, error: BaseException) -> None:
    """With its traceback, to the standard logger `nnsched`."""
    with contextlib.suppress(Exception):  # a handler may be the very thing that has failed
        _STANDARD.error("%s", what, exc_info=error)


class _Rendering:
    """Gives a standard logger each event as one line."""

    def __init__(self, logger: Any) -> None:
        self.info = functools.partial(self._write, logger, logging.INFO)
        self.warning = functools.partial(self._write, logger, logging.WARNING)

    @staticmethod
    def _write(logger: logging.Logger, level: int, event: str, /, **fields: object) -> None:
        if logger.isEnabledFor(level):
            logger.log(level, " ".join(f"{key}={value!r}" for key, value in {"event": event, **fields}.items()))


def _structured(logger: Any) -> Any:
    if logger is not None:
        return _Rendering(logger) if isinstance(logger, logging.Logger | logging.LoggerAdapter) else logger
    # Importing it takes long, and a program that has not done so cannot have configured it.
    structlog = sys.modules.get("structlog")
    return structlog.get_logger("nnsched") if structlog and structlog.is_configured() else _Rendering(_STANDARD)
