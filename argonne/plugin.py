"""The user's own code: a `--plugin` file, or functions given to `fit`. This does not import torch."""

import ast
import base64
import difflib
import hashlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle

from argonne.errors import UserError
from argonne.oom import oom_message

OPTIMIZER_SETTINGS = ("optimizer", "weight_decay", "beta1", "beta2", "embedding_lr")  # idle beside `make_optimizer`

_MODULE = "argonne_plugin"  # a plugin file's `__name__`


class Functions(NamedTuple):
    edit_model: Callable[[Any], None] | None = None
    make_optimizer: Callable[[list[tuple[str, Any]], float], Any] | None = None
    on_step: Callable[[Any, dict[str, Any]], None] | None = None

    def defined(self) -> tuple[str, ...]:
        return tuple(name for name, function in self._asdict().items() if function)


@dataclass(frozen=True)
class PluginRecord:
    """What a checkpoint stores of its plugin. It holds no code."""

    name: str
    functions: tuple[str, ...]
    digest: str | None  # of the file, if there is one
    args: tuple[str, ...] = ()  # as KEY=VALUE
    logits: tuple[float, ...] | None = None  # the edited model's `fixed_logits`

    @property
    def edits(self) -> bool:
        return "edit_model" in self.functions

    def refuse_if_needed(self, model: object) -> None:
        """For a caller that has no `edit_model`."""
        if self.edits:
            raise UserError(
                f"{model} holds a model that edit_model in {self.name} has changed, and Argonne runs no code that "
                "comes with a model. Give that plugin with --plugin, or in Python with plugin=."
            )


@dataclass(frozen=True)
class Plugin:
    """The code as the command found it, for the workers. So editing the file changes no run that is under way."""

    name: str  # the file's path, or a description of `fit`'s keywords
    source: str | None = None
    pickled: str | None = None
    import_paths: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    logits: tuple[float, ...] | None = None

    @staticmethod
    def from_file(path: str | Path) -> "Plugin":
        file = Path(path).expanduser().absolute()
        try:
            return Plugin(str(file), decode_source(file.read_bytes()), import_paths=(str(file.parent),))
        except (OSError, SyntaxError, UnicodeError) as error:
            raise UserError(f"the plugin {path} can't be read: {getattr(error, 'strerror', error)}.") from error

    @staticmethod
    def from_functions(functions: Mapping[str, Any]) -> "Plugin":
        keywords = (f"{key}={getattr(function, '__name__', '...')}" for key, function in functions.items())
        name = f"fit({', '.join(keywords)})"
        try:
            pickled = base64.b64encode(cloudpickle.dumps(dict(functions))).decode()
        except Exception as error:
            raise UserError(f"the functions in {name} can't be sent to the workers: {error}") from error
        return Plugin(name, pickled=pickled, import_paths=tuple(str(Path(path).absolute()) for path in sys.path))

    @property
    def unbound(self) -> Functions:
        return _load(replace(self, args=(), logits=None))

    @property
    def functions(self) -> Functions:
        """Each has the arguments that it names."""
        return Functions(*(function and with_args(function, self.args) for function in self.unbound))

    def takes(self, key: str) -> bool:
        return any(function and _takes(function, key) for function in self.unbound)

    def record(self) -> PluginRecord:
        digest = None if self.source is None else hashlib.sha256(self.source.encode()).hexdigest()
        return PluginRecord(self.name, self.unbound.defined(), digest, self.args, self.logits)


def split_args(args: Iterable[str]) -> dict[str, str]:
    """The text of each value in `--plugin-args`, by its key."""
    values: dict[str, str] = {}
    for word in args:
        key, equals, text = word.partition("=")
        key = key.strip().replace("-", "_")
        if not equals or not key.isidentifier():
            raise UserError(f"--plugin-args has {word!r}, but takes KEY=VALUE, with no spaces around the sign.")
        if key in values:
            raise UserError(f"--plugin-args gives {key} twice. Remove one.")
        values[key] = text
    return values


def with_args(function: Callable[..., Any], args: Iterable[str]) -> Callable[..., Any]:
    keywords = {key: _value(function, key, text) for key, text in split_args(args).items() if _takes(function, key)}
    return partial(function, **keywords) if keywords else function


def _takes(function: Callable[..., Any], key: str) -> bool:
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return True
    return key in list(parameters)[1:]


def _value(function: Callable[..., Any], key: str, text: str) -> Any:
    """A Python literal, or else text. Where the function's default is text, a number or a switch, so is the value."""
    parameter = inspect.signature(function).parameters.get(key)
    default = parameter.default if parameter else None
    if isinstance(default, str):
        return text
    value: Any = text
    with suppress(ValueError, SyntaxError, TypeError, RecursionError):
        value = ast.literal_eval(text.capitalize() if text.lower() in ("true", "false", "none") else text)
    if isinstance(default, int | float) and isinstance(value, str):
        expected = "true or false" if isinstance(default, bool) else "a number"
        raise UserError(f"--plugin-args has {key}={text}, but {key} is {default} by default, and must be {expected}.")
    return value


@cache
def _load(plugin: Plugin) -> Functions:
    sys.path += [path for path in plugin.import_paths if path not in sys.path]
    with reported(plugin.name):
        if plugin.pickled is not None:  # by this command's own `fit`, and never read from a file
            names = cloudpickle.loads(base64.b64decode(plugin.pickled))
        else:
            module = sys.modules[_MODULE] = ModuleType(_MODULE)
            module.__file__ = plugin.name
            names = vars(module)
            exec(compile(plugin.source or "", plugin.name, "exec"), names)
    functions = Functions(*map(names.get, Functions._fields))
    for name in Functions._fields:
        if name in names and not callable(names[name]):
            raise UserError(f"{name} in {plugin.name} is {names[name]!r}, but must be a function.")
        if name not in names and (close := difflib.get_close_matches(name, names, 1, cutoff=0.9)):
            raise UserError(f"{plugin.name} defines {close[0]}, which nothing calls. Did you mean {name}?")
    if not functions.defined():
        raise UserError(f"{plugin.name} defines none of {', '.join(Functions._fields)}.")
    return functions


def refuse_inside_plugin() -> None:
    """A script that is given as a plugin would otherwise start its training again."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") == _MODULE and frame.f_code.co_name == "<module>":
            raise UserError(
                f"the plugin {frame.f_code.co_filename} calls fit() as it loads. "
                'Put that call under `if __name__ == "__main__":`.'
            )


@contextmanager
def reported(what: str) -> Iterator[None]:
    """Turn an error in the user's code into one line that says where it was raised."""
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        if oom_message(error):
            raise
        raise UserError(f"{what} failed: {describe_error(error)}") from error


def describe_error(error: BaseException) -> str:
    """The error, and the last line outside the installed libraries that it passed through."""
    libraries = (str(Path(__file__).parent), sys.prefix, sys.base_prefix, "<frozen")
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    where = f" ({own[-1].filename}, line {own[-1].lineno}, in {own[-1].name})" if own else ""
    return f"{type(error).__name__}: {error}{where}"
