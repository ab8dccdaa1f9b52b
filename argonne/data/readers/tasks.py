"""Benchmark tasks as text: a row becomes a context and a continuation for each choice, as in lm-evaluation-harness."""

import difflib
import inspect
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from argonne.data.options import DATA_VERSION, ReadOptions
from argonne.data.readers.base import BadRow, Record, SkipCounter, suffix_of
from argonne.data.readers.csv import parse_cell
from argonne.data.readers.documents import read_records
from argonne.data.readers.sources import find_files
from argonne.errors import MissingData, UserError


@dataclass(frozen=True)
class Example:
    """With several choices, the likeliest should be `gold`. A single one should be what greedy decoding writes."""

    choices: tuple[tuple[str, str], ...]  # each one's context, and its continuation, which starts with white space
    gold: int

    @property
    def text(self) -> str:
        """The question followed by its right answer."""
        return "".join(self.choices[self.gold])


@dataclass(frozen=True)
class Task:
    name: str
    examples: tuple[Example, ...]


def _hellaswag(activity_label: Any, ctx_a: Any, ctx_b: Any, endings: Any, label: Any) -> Example:
    def without_markup(text: str) -> str:  # rows from WikiHow have tags such as [header] and [step]
        return re.sub(r"\[[^\]\n]*\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    query = f"{_text(activity_label)}: {_text(ctx_a)} {_text(ctx_b or '').capitalize()}"
    choices = [without_markup(ending) for ending in _texts(endings)]
    return _multiple_choice(without_markup(query), choices, _index(label, len(choices)))


def _arc(question: Any, choices: Any, answerKey: Any) -> Example:
    choices = parse_cell(choices)
    if not isinstance(choices, dict) or not {"text", "label"} <= choices.keys():
        raise BadRow("its choices must hold two lists, `text` and `label`")
    texts = _texts(choices["text"])
    labels = _texts(choices["label"])
    key = _text(answerKey).strip()
    if key not in labels[: len(texts)]:
        raise BadRow(f"its answerKey is {key!r:.60}, which labels none of its choices")
    return _multiple_choice(f"Question: {_text(question)}\nAnswer:", texts, labels.index(key))


def _piqa(goal: Any, sol1: Any, sol2: Any, label: Any) -> Example:
    return _multiple_choice(f"Question: {_text(goal)}\nAnswer:", [_text(sol1), _text(sol2)], _index(label, 2))


def _winogrande(sentence: Any, option1: Any, option2: Any, answer: Any) -> Example:
    """The options go into the context, and the rest of the sentence is scored after each."""
    before, blank, after = _text(sentence).partition("_")
    if not blank:
        raise BadRow("its sentence has no _ for the options to fill")
    choices = tuple((before + _text(option), f" {after.strip()}") for option in (option1, option2))
    return Example(choices, _index(answer, 2, first=1))


def _boolq(passage: Any, question: Any, label: Any) -> Example:
    gold = _index({"false": 0, "true": 1}.get(str(label).strip().lower(), label), 2)
    return _multiple_choice(f"{_text(passage)}\nQuestion: {_text(question)}?\nAnswer:", ["no", "yes"], gold)


def _lambada(text: Any) -> Example:
    passage, _, word = _text(text).rpartition(" ")
    if not passage:
        raise BadRow("its text must be a passage, a space and a last word")
    return _multiple_choice(passage, [word], 0)


def _own(query: Any, choices: Any, gold: Any) -> Example:
    """`gold` is the right choice's index, or its text. One space precedes a choice, however many the row has."""
    texts = _texts(choices)
    if isinstance(gold, str) and gold in texts:
        if gold in map(str, range(len(texts))) and texts[int(gold)] != gold:
            raise BadRow(f"its gold {gold!r} is the text of one choice and the index of another. Make it a JSON number")
        gold = texts.index(gold)
    index = _index(gold, len(texts))
    context = _text(query).rstrip(" ")
    if context[-1:].isspace():  # a line end or a tab takes the space's place
        return _multiple_choice(context[:-1], texts, index, separator=context[-1])
    return _multiple_choice(context, [text.lstrip(" ") for text in texts], index)


@dataclass(frozen=True)
class _Format:
    to_example: Callable[..., Example]  # its parameters are named after the columns
    dataset: str = ""  # on the Hub
    split: str = "validation"

    @cached_property
    def columns(self) -> list[str]:
        return list(inspect.signature(self.to_example).parameters)


_LAMBADA = _Format(_lambada, "EleutherAI/lambada_openai:config=default", "test")
_OWN = _Format(_own)
_BUILT_IN = {
    "hellaswag": _Format(_hellaswag, "Rowan/hellaswag"),
    "arc_easy": _Format(_arc, "allenai/ai2_arc:config=ARC-Easy", "test"),
    "arc_challenge": _Format(_arc, "allenai/ai2_arc:config=ARC-Challenge", "test"),
    "piqa": _Format(_piqa, "baber/piqa"),
    "winogrande": _Format(_winogrande, "allenai/winogrande:config=winogrande_xl"),
    "boolq": _Format(_boolq, "aps/super_glue:config=boolq"),
    "lambada": _LAMBADA,
    "lambada_openai": _LAMBADA,
}


def load_tasks(items: Iterable[str]) -> tuple[Task, ...]:
    """Read and check tasks. An item is a built-in task's name, `NAME=FILE`, or a file of query, choices and gold."""
    parsed = [_parse(item) for item in items]  # every name is checked before the first download
    names = [name for name, _, _ in parsed]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"two tasks are named {repeated[0]!r}. Leave one out, or give it another name as NAME=FILE.")
    return tuple(_read_task(*task) for task in parsed)


def _parse(item: str) -> tuple[str, str, _Format]:
    """A task's name, where its rows are, and their format."""
    if known := _BUILT_IN.get(item):
        return item, f"hf://datasets/{known.dataset}:split={known.split}", known
    is_path = os.path.exists(os.path.expanduser(item))
    if not is_path and (named := re.fullmatch(r"([\w.-]+)=(.+)", item, re.DOTALL)):
        return named[1], named[2], _BUILT_IN.get(named[1], _OWN)
    if not is_path:
        close = difflib.get_close_matches(item.lower(), _BUILT_IN, n=1, cutoff=0.75)
        hint = f"Did you mean {close[0]}?" if close else f"The tasks are: {', '.join(_BUILT_IN)}."
        raise UserError(f"{item!r} is neither a task nor a file. {hint}")
    path = Path(os.path.abspath(item))
    return path.name[: path.name.lower().rfind(suffix_of(path))], item, _OWN


def _read_task(name: str, source: str, row_format: _Format) -> Task:
    path = Path(source).expanduser()
    if path.is_dir() and not (path / "state.json").is_file():  # as data, a folder stands for its training split
        raise UserError(f"{source} is a folder. Give the task {name} the file of the split to score.")
    try:
        files = find_files([source], ReadOptions(version=DATA_VERSION))
    except MissingData as error:
        if row_format.dataset and row_format.dataset in source:
            raise UserError(f"{error} Or give a local copy of the task as {name}=FILE.") from error
        raise
    records = (record for file in files for record in read_records(file, _NoSkips(), ReadOptions(), row_format.columns))
    if not (examples := tuple(_example(record, row_format) for record in records)):
        raise UserError(f"{source} has no rows, so the task {name} has nothing to score.")
    return Task(name, examples)


class _NoSkips(SkipCounter):
    """A score over some of a task's rows would not compare with anyone else's, so --skip-bad-rows doesn't apply."""

    def bad_record(self, where: str, problem: str | Exception) -> None:
        raise UserError(f"{where}: {problem}. Repair the row.")


def _example(record: Record, row_format: _Format) -> Example:
    values = {name.strip().lower(): value for name, value in record.values.items()}
    if missing := [column for column in row_format.columns if column.lower() not in values]:
        fix = " For a copy of a built-in task, write NAME=FILE, as in piqa=valid.jsonl." if row_format is _OWN else ""
        raise UserError(f"{record.where} has no {missing[0]!r}. The task needs: {', '.join(row_format.columns)}.{fix}")
    try:
        return row_format.to_example(*(values[column.lower()] for column in row_format.columns))
    except BadRow as problem:
        raise UserError(f"{record.where}: {problem}.") from None


def _multiple_choice(query: str, choices: Sequence[str], gold: int, separator: str = " ") -> Example:
    return Example(tuple((query, separator + choice) for choice in choices), gold)


def _text(value: Any) -> str:
    if type(value) not in (str, int, float) or value != value:  # pandas writes NaN for an empty cell
        raise BadRow(f"it has {value!r:.60} where text belongs")
    if re.search(r"[\ud800-\udfff]", text := str(value)):
        raise BadRow("its text is not valid Unicode")
    return text


def _texts(value: Any) -> list[str]:
    items = parse_cell(value)
    if not isinstance(items, list) or len(items) < 2:
        raise BadRow(f'its choices are {value!r:.60}, but must be a list of two or more, such as ["yes", "no"]')
    return [_text(item) for item in items]


def _index(answer: Any, count: int, first: int = 0) -> int:
    """The index of the right choice, where `answer` counts from `first`."""
    number = re.fullmatch(r"\s*([0-9]{1,9})(\.0*)?\s*", str(answer))
    if not number or not 0 <= int(number[1]) - first < count:
        hidden = " (a test split hides its answers)" if answer in ("", "-1", -1, None) else ""
        raise BadRow(f"its answer is {answer!r:.60}{hidden}, but must be a number from {first} to {first + count - 1}")
    return int(number[1]) - first
