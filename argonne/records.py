"""Dataclasses from plain data (JSON, YAML, keywords), with every value checked against its field's type."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from types import NoneType
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

from pydantic_core import ErrorDetails, ValidationError
from tyro.conf import arg

from argonne.errors import UserError

T = TypeVar("T")
Given = Annotated[T | None, arg(help_behavior_hint="")]  # a flag that is None until the user gives it
Paths = Annotated[Given[tuple[str, ...]], arg(metavar="PATH...")]

_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_KINDS = {int: "a whole number", float: "a valid number", bool: "true or false"}


def from_dict(cls: type[T], values: Mapping[str, Any]) -> T:
    """The inverse of `dataclasses.asdict`. Raises a UserError that names the first bad field."""
    try:
        return _adapter(cls).validate_python([values])[0]  # type: ignore[arg-type]
    except ValidationError as error:
        raise _explain(error.errors()[0]) from None


def from_settings(cls: type[T], values: Mapping[str, Any]) -> T:
    """`from_dict` for what a user wrote as YAML or keywords: `20B` is a number, and one item is a list of one."""
    hints = get_type_hints(cls)
    return from_dict(cls, {name: _convert(name, hints[name], value) for name, value in values.items()})


def reject_unknown(names: Iterable[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The settings are: {', '.join(known)}."
            raise UserError(f"unknown setting {name!r}. {hint}")


def parse_count(text: str) -> int:
    """Parse a whole number, which may be written as `20B`, `1.5M`, `1e6` or `10_000`."""
    match = re.fullmatch(r"(-?\d+(?:\.\d+)?(?:e\+?\d{1,2})?)([kmbgt]?)", text.strip().lower().replace("_", ""))
    if not match or (not match[2] and float(match[1]) % 1):
        raise UserError(f"{text!r} is not a whole number such as 5000, 10M or 20B")
    number = int(match[1]) if match[1].isdigit() else float(match[1])  # a float would round a large int
    return round(number * _MULTIPLIERS[match[2]])


def _convert(name: str, hint: Any, value: Any) -> Any:
    inner = get_args(hint)
    if NoneType in inner:
        return None if value is None else _convert(name, inner[0], value)
    if get_origin(hint) is tuple:
        items = value if isinstance(value, tuple | list) else [value]
        return [_convert(name, inner[0], item) for item in items]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hint is bool and isinstance(value, str):
        value = _SWITCHES.get(value.lower(), value)
    if hint is int:
        with suppress(UserError):
            return parse_count(str(value))
    # pydantic would take `true` for a number, and 1 for a switch.
    if hint is int or (hint in _KINDS and isinstance(value, bool) != (hint is bool)):
        raise UserError(f"{name} is {value!r}, but must be {_KINDS[hint]}")
    return value


@cache
def _adapter(cls: Any) -> Any:
    from pydantic import TypeAdapter  # takes 0.1 s, which `--help` should not wait for

    # In a list, because pydantic takes no config for a bare dataclass.
    return TypeAdapter(list[cls], config={"arbitrary_types_allowed": True, "extra": "forbid"})


def _explain(error: ErrorDetails) -> Exception:
    if isinstance(cause := error.get("ctx", {}).get("error"), Exception):  # from a `__post_init__`
        return cause
    name = ".".join(part for part in error["loc"] if isinstance(part, str)) or "the whole value"
    if error["type"] == "missing" and isinstance(error["loc"][-1], int):
        return UserError(f"{name} has an entry with too few values: {error['input']!r}. Write each entry as a list.")
    if error["type"] == "missing":
        return UserError(f"{name} is missing")
    if error["type"] == "unexpected_keyword_argument":
        return UserError(f"{name} is not a known field")
    rule = error["msg"].partition("should ")[2] or f"be valid: {error['msg']}"
    return UserError(f"{name} is {error['input']!r}, but must {rule.replace('a valid string', 'text')}")
