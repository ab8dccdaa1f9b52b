"""The flags that choose the data and how it is read. None means that a flag was not given."""

from dataclasses import asdict, dataclass, replace
from functools import cache
from string import Formatter
from typing import Annotated, Any, Literal

from tyro.conf import arg

from argonne.errors import UserError
from argonne.records import Given, Paths

DATA_VERSION = 3  # of how data is read. A run keeps the one that it began with
DEFAULT_EVAL_TOKENS = 10_000_000
BYTES_PER_TOKEN = 4  # --eval-tokens is measured in text, so that every tokenizer validates on the same

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "tokens", "uint16", "uint32"]
TOKEN_FORMATS = ("tokens", "uint16", "uint32")  # the last two are for a file that doesn't state the width of its ids

_MINIMUMS = {"vocab_size": 261, "eval_tokens": 1, "skip_documents": 0, "max_documents": 1}


@dataclass(frozen=True)
class DataOptions:
    """The data to read, and how to read it."""

    data: Paths = None
    """Files, folders, globs, a store made by `prepare`, or hf://datasets/OWNER/NAME."""
    val_data: Paths = None
    """Validation data, with a curve for each item. Without it a small part of --data is held out."""
    mix: Annotated[Given[tuple[float, ...]], arg(metavar="WEIGHT...")] = None
    """One weight for each --data item: its share of the tokens in training."""
    tokenizer: Given[str] = None
    """A tokenizer.json, a folder or a Hub id. Without it a byte-level BPE is trained on the data."""
    vocab_size: Given[int] = None
    """The size of a new tokenizer. By default it grows with the amount of text."""
    text_column: Annotated[Given[tuple[str, ...]], arg(metavar="COLUMN...")] = None
    """The column of text or ids, or a template such as '{q}\\n{a}'. One for all, or one for each --mix weight."""
    format: Given[Format] = None
    """The format of the files. By default each file's suffix says it."""
    separator: Annotated[Given[str], arg(metavar="TEXT")] = None
    """What ends a document inside a text file, such as '\\n\\n'. By default an end token on a line of its own."""
    encoding: Given[str] = None
    """The encoding of text, JSON and CSV files, such as cp1251. By default it is detected."""
    dedup: Given[bool] = None
    """Drop each document that repeats an earlier one."""
    streaming: Given[bool] = None
    """Tokenize while training, with no token store."""
    cache_dir: Annotated[Given[str], arg(metavar="DIR")] = None
    """Where token stores go. By default ARGONNE_CACHE, else the user's cache folder."""
    eval_tokens: Given[int] = None
    """The most text to hold out, and to score in one evaluation, at 4 bytes a token. By default 10M."""
    skip_documents: Given[int] = None
    """Skip this many documents at the start of the data."""
    max_documents: Given[int] = None
    """Read no more than this many documents."""
    skip_bad_rows: Given[bool] = None
    """Skip and count malformed rows, instead of stopping at the first."""
    document_masks: Given[bool] = None
    """Stop packed documents from attending to each other, and restart positions at each one."""

    def check(self) -> None:
        if not self.data:
            raise UserError("there is no data. Give --data a file, a folder or a glob.")
        for name, least in _MINIMUMS.items():
            value = getattr(self, name)
            if value is not None and value < least:
                raise UserError(f"--{name.replace('_', '-')} is {value}, but must be at least {least}")
        if self.mix and len(self.mix) != len(self.data):
            raise UserError(
                f"--mix has {len(self.mix)} weights for {len(self.data)} --data items. "
                "Give one for each, and quote a glob so that it stays one item."
            )
        if not all(0 < weight < float("inf") for weight in self.mix or ()):
            raise UserError(f"--mix is {self.mix}, but every weight must be a number above 0")
        if self.dedup and self.streaming:
            raise UserError("--dedup reads all the data before training, which a stream doesn't. Drop one of them.")
        if self.separator == "":
            raise UserError("--separator is empty. Quote it, as in --separator '\\n\\n'.")
        count = len(self.text_column or ())
        if count > 1 and len(self.mix or ()) != count:
            raise UserError(f"--text-column has {count} values, one for each source. Give --mix as many weights.")
        if count > 1 and len(self.val_data or ()) not in (0, count):
            raise UserError(f"--text-column has {count} values, one for each source. Give --val-data as many items.")
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UserError(f"--encoding {self.encoding} is unknown. Give a name such as utf-8 or cp1251.") from None


def _unescaped(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t")


@cache
def parse_template(column: str) -> tuple[tuple[str, str | None], ...]:
    """A template's pieces of text, each with the column after it. A plain column's name has none."""
    try:
        pieces = list(Formatter().parse(_unescaped(column)))
    except ValueError as error:
        raise UserError(f"--text-column {column!r} is not a template ({error}). Double a brace that is text.") from None
    if any(name == "" or spec or conversion for _, name, spec, conversion in pieces):
        raise UserError(
            f"--text-column {column!r} must have a column's name, and nothing else, in each pair of braces."
        )
    return tuple((text, name) for text, name, _, _ in pieces) if any(name for _, name, _, _ in pieces) else ()


@dataclass(frozen=True)
class Selection:
    """Which documents of the files are read. Stored in store.json."""

    text_column: str | None = None
    skip_documents: int = 0
    max_documents: int | None = None
    skip_bad_rows: bool = False


@dataclass(frozen=True)
class ReadOptions(Selection):
    """How one source is read. Stored in a stream's checkpoints."""

    encoding: str | None = None
    version: int = 1
    format: Format | None = None
    separator: str | None = None
    column: str | None = None  # without --text-column, the one in the source's first table

    @staticmethod
    def of(options: DataOptions, source: int, version: int) -> "ReadOptions":
        columns = options.text_column or (None,)
        return ReadOptions(
            text_column=columns[source if len(columns) > 1 else 0],
            skip_documents=options.skip_documents or 0,
            max_documents=options.max_documents,
            skip_bad_rows=bool(options.skip_bad_rows),
            encoding=options.encoding,
            version=version,
            format=options.format,
            separator=options.separator and _unescaped(options.separator),
        )

    @property
    def selection(self) -> Selection:
        return Selection(self.text_column, self.skip_documents, self.max_documents, self.skip_bad_rows)

    @property
    def key(self) -> dict[str, Any]:
        """What cache keys and a stream's identity hash. A later option counts only if it is given, so old keys stay."""
        key = asdict(self if self.version > 1 else self.selection)
        later = {"format": self.format, "separator": self.separator, "column": self.column}
        return {name: value for name, value in (key | later).items() if value or name not in later}

    @property
    def whole(self) -> "ReadOptions":
        """These options without --skip-documents and --max-documents."""
        return replace(self, skip_documents=0, max_documents=None)

    @property
    def is_shard(self) -> bool:
        return bool(self.skip_documents or self.max_documents)
