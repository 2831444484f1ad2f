"""The errors that users see. Each message names its cause and needs no traceback."""

import re
import shlex
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager


class SamebitsError(Exception):
    """The base of them all."""


class StartupError(SamebitsError, ValueError):
    """A setting, the checkpoint or the machine keeps the engine from starting."""


class InvalidRequestError(SamebitsError, ValueError):
    """A request was refused on arrival. `param` is the field at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


class RequestError(SamebitsError, RuntimeError):
    """A request that was accepted could not be finished."""


class EngineStoppedError(RequestError):
    """The engine has shut down or failed, and takes no requests."""


class DeviceLostError(EngineStoppedError):
    """A runner will never answer again."""


class ConflictError(SamebitsError, RuntimeError):
    """A control cannot be carried out in the engine's present state, and has changed nothing."""


class QueueFullError(SamebitsError):
    """The server has too many requests waiting to take another."""


@contextmanager
def renaming(**own_names: str) -> Iterator[None]:
    """For a front that has its own names for some of the engine's fields."""
    try:
        yield
    except InvalidRequestError as error:
        if error.param not in own_names:
            raise
        name = own_names[error.param]
        raise InvalidRequestError(re.sub(f"^{error.param}", name, str(error)), name, error.code) from None


def without_message(error: BaseException) -> str:
    """A traceback that is safe to log: the message of a bug may quote a prompt or a token."""
    return "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__


def install_hint(extra: str) -> str:
    """The project is not on PyPI, so the command names its source directory."""
    return f"run {shlex.quote(sys.executable)} -m pip install '.[{extra}]' in a clone of samebits"
