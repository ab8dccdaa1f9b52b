"""Dataclasses from plain data: what is converted, and how what is refused is named."""

import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import pytest

from argonne.errors import UserError
from argonne.records import Given, Paths, from_dict, from_settings, parse_count, reject_unknown


@dataclass(frozen=True)
class Text:
    tokens: int
    kind: Literal["text"] = "text"

    def __post_init__(self):
        if self.tokens < 0:
            raise UserError("tokens can't be negative.")


@dataclass(frozen=True)
class Chat:
    tokens: int
    kind: Literal["chat"] = "chat"


@dataclass(frozen=True)
class Settings:
    steps: Given[int] = None
    lr: float = 1.0
    compile: bool = False
    out: str = ""
    data: Paths = None
    betas: tuple[float, float] = (0.9, 0.95)
    offset: tuple[int | bool, ...] = ()
    optimizer: Literal["adamw", "muon"] = "adamw"
    first: Text | None = None
    source: Text | Chat | None = None
    extra: dict[str, Any] = field(default_factory=dict)


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("steps", "20B", 20 * 10**9),
        ("steps", 1e6, 10**6),
        ("steps", 2**70 + 1, 2**70 + 1),
        ("steps", None, None),
        ("lr", "3e-4", 3e-4),
        ("lr", 1, 1.0),
        ("out", Path("a/b"), "a/b"),
        ("out", "not-utf8-\udcff", "not-utf8-\udcff"),
        ("data", "a.txt", ("a.txt",)),
        ("data", [Path("a"), "b"], ("a", "b")),
        ("offset", [1, True], (1, True)),
        ("first", Text(3), Text(3)),
        ("first", {"tokens": 1000}, Text(1000)),
        ("source", {"tokens": 3, "kind": "chat"}, Chat(3)),
        ("source", {"tokens": 3}, Text(3)),
        ("source", Chat(3), Chat(3)),
        ("extra", {"a": ["1", True]}, {"a": ["1", True]}),
    ],
)
def test_a_value_is_converted_to_its_fields_type(name, given, expected):
    settings = from_settings(Settings, {name: given})
    assert repr(getattr(settings, name)) == repr(expected)
    assert from_dict(Settings, asdict(settings)) == settings


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"steps": True}, "steps is True, but must be a whole number"),
        ({"steps": 1.5}, "steps is 1.5, but must be a whole number"),
        ({"lr": True}, "lr is True, but must be a valid number"),
        ({"lr": None}, "lr is None, but must be a valid number"),
        ({"compile": 1}, "compile is 1, but must be true or false"),
        ({"out": 3}, "out is 3, but must be text"),
        ({"data": ["a", 3]}, "data is 3, but must be text"),
        ({"betas": [1, 2, 3]}, "betas is [1, 2, 3], but must have at most 2 items"),
        ({"optimizer": "sgd"}, "optimizer is 'sgd', but must be 'adamw' or 'muon'"),
        ({"extra": 3}, "extra is 3, but must be a valid dictionary"),
        ({"first": {}}, "first.tokens is missing"),
        ({"first": {"tokens": -1}}, "tokens can't be negative."),
    ],
)
def test_a_bad_value_is_named_with_its_cause(values, message):
    with pytest.raises(UserError, match=f"^{re.escape(message)}"):
        from_settings(Settings, values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"steps": "many"}, "steps is 'many', but must be a valid integer"),
        ({"betas": [0.9]}, "betas has an entry with too few values"),
        ({"first": {"tokens": 1, "token": 1}}, "first.token is not a known field"),
        ([], "the whole value is [], but must be a dictionary"),
    ],
)
def test_damage_to_a_stored_record_is_named(values, message):
    with pytest.raises(UserError, match=f"^{re.escape(message)}"):
        from_dict(Settings, values)


@pytest.mark.parametrize(("name", "hint"), [("step", "Did you mean 'steps'?"), ("zzz", "The settings are: steps, lr.")])
def test_an_unknown_setting_gets_a_hint(name, hint):
    with pytest.raises(UserError, match=re.escape(f"unknown setting {name!r}. {hint}")):
        reject_unknown(["lr", name], ["steps", "lr"])


def test_counts():
    assert [parse_count(text) for text in ("1.5M", "10_000", "1e6", "-3", "2t")] == [
        1500000,
        10000,
        10**6,
        -3,
        2 * 10**12,
    ]
    with pytest.raises(UserError, match="not a whole number"):
        parse_count("1.5")
