"""What every command shares: flags made from a dataclass, and errors turned into exit codes."""

import sys
import textwrap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar, get_args, get_type_hints

import tyro

from argonne.console import log, printable, silence
from argonne.errors import ArgonneError
from argonne.files import describe_os_error
from argonne.records import parse_count
from argonne.settings.flags import flag_name, names

T = TypeVar("T")

_WHOLE_NUMBER = tyro.constructors.PrimitiveConstructorSpec(
    nargs=1,
    metavar="N",
    instance_from_str=lambda words: parse_count(words[0]),
    is_instance=lambda value: isinstance(value, int),
    str_from_instance=lambda value: [str(value)],
)


def parse(cls: type[T], argv: list[str] | None, name: str, overview: str | None = None) -> T:
    """Nested dataclasses are groups in `--help`, and their flags have no prefix. Whole numbers may be spelt `20B`.

    A command with too many flags for a screen has an `overview` for `--help`, and explains each under `--help-all`.
    """
    argv = sys.argv[1:] if argv is None else argv
    if overview and {"-h", "--help"} & set(argv):
        print(f"{overview.strip()}\n\n{_index(cls)}")
        sys.exit(0)
    argv = ["--help"] if "--help-all" in argv else argv
    registry = tyro.constructors.ConstructorRegistry()

    @registry.primitive_rule
    def whole_numbers(info: tyro.constructors.PrimitiveTypeInfo) -> Any:
        return _WHOLE_NUMBER if info.type is int else None

    markers = (tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone)
    read = partial(tyro.cli, cls, prog=f"argonne {name}", config=markers, registry=registry)
    escaped = list(map(printable, argv))
    if escaped != argv:  # tyro's errors repeat an argument as it is, so those come from the escaped ones
        with suppress(SystemExit):
            return read(args=argv, console_outputs=False)
    return read(args=escaped)


def _index(cls: type) -> str:
    """Every flag's name, a group to a paragraph."""
    hints = get_type_hints(cls)
    groups = {title: names(hint) for title, hint in hints.items() if isinstance(hint, type) and is_dataclass(hint)}
    annotated = get_type_hints(cls, include_extras=True)
    positional = [name for name in hints if tyro.conf.Positional in get_args(annotated[name])]
    groups["run"] = [*(name for name in hints if name not in (*groups, *positional)), *groups.get("run", ())]
    wrapper = textwrap.TextWrapper(100, subsequent_indent=" " * 17, break_on_hyphens=False)
    lines = [wrapper.fill(f"  {title:<15}{' '.join(map(flag_name, flags))}") for title, flags in groups.items()]
    return "\n".join(["Every flag, which --help-all explains (--no-compile and its like turn a switch off):", *lines])


def run(main: Callable[[], int]) -> NoReturn:
    try:
        code = main()
        sys.stdout.flush()
    except ArgonneError as error:
        log(f"error: {error}")
        code = error.exit_code
    except KeyboardInterrupt:
        code = 130
    except BrokenPipeError:  # the reader, such as `head`, has what it wanted
        silence(sys.stdout)
        code = 141
    except OSError as error:
        if not error.filename:
            raise
        log(f"error: {describe_os_error(error)}")
        code = 1
    sys.exit(code)
