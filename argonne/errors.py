"""The failures that a command reports in a sentence, without a traceback."""

import importlib
from types import ModuleType


class ArgonneError(Exception):
    """A failure whose message says all that the user needs."""

    exit_code = 1


class UserError(ArgonneError, ValueError):
    """Bad input. The message names the cause and the fix."""

    exit_code = 2


class MissingData(UserError):
    """The data was not found. A resumed run may still have its tokenized copy."""


class RunFailed(ArgonneError, RuntimeError):
    """A run failed, and restarting it did not help. Its checkpoints are intact."""


def first_line(error: BaseException | str) -> str:
    return str(error).strip().partition("\n")[0]


def import_extra(module: str, needed_for: str, package: str | None = None) -> ModuleType:
    """Import an optional dependency, or say what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        name = package or module.partition(".")[0]
        raise UserError(f"{needed_for} needs {name}, which could not be imported: pip install {name}") from error
