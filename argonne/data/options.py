"""The flags that say what to read and how. None means not given."""

from dataclasses import dataclass
from typing import Annotated

from tyro.conf import arg

from argonne.errors import UserError
from argonne.records import Given, Paths

DEFAULT_EVAL_TOKENS = 10_000_000

_LEAST = {"vocab_size": 261, "eval_tokens": 1, "skip_documents": 0, "max_documents": 1}


@dataclass(frozen=True)
class DataOptions:
    """What to read, and how."""

    data: Paths = None
    """Files, folders, globs, a store made by `prepare`, or hf://datasets/OWNER/NAME."""
    val_data: Paths = None
    """Validation data. Without it a small part of --data is held out."""
    mix: Annotated[Given[tuple[float, ...]], arg(metavar="WEIGHT...")] = None
    """One weight for each --data item: its share of the tokens in training."""
    tokenizer: Given[str] = None
    """A tokenizer.json, a folder or a Hub id. Without it a byte-level BPE is trained on the data."""
    vocab_size: Given[int] = None
    """The size of a new tokenizer. By default it follows the amount of text."""
    text_column: Given[str] = None
    """The column that holds text or token ids. By default `text`, or the only one that fits."""
    streaming: Given[bool] = None
    """Tokenize while training, with no token store."""
    cache_dir: Annotated[Given[str], arg(metavar="DIR")] = None
    """Where token stores go. By default ARGONNE_CACHE, else the user's cache folder."""
    eval_tokens: Given[int] = None
    """The most tokens to hold out, and to score in one evaluation. By default 10M."""
    skip_documents: Given[int] = None
    """Pass over this many documents at the start of the data."""
    max_documents: Given[int] = None
    """Read no more than this many documents."""
    skip_bad_rows: Given[bool] = None
    """Count broken rows and go on, instead of stopping at the first."""
    document_masks: Given[bool] = None
    """Keep attention and positions inside each packed document."""

    def check(self) -> None:
        if not self.data:
            raise UserError("there is no data. Give --data a file, a folder or a glob.")
        for name, least in _LEAST.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise UserError(f"--{name.replace('_', '-')} is {value}, but must be at least {least}")
        if self.mix and len(self.mix) != len(self.data):
            raise UserError(
                f"--mix has {len(self.mix)} weights for {len(self.data)} --data items. "
                "Give one for each, and quote a glob so that it stays one item."
            )
        if not all(0 < weight < float("inf") for weight in self.mix or ()):
            raise UserError(f"--mix is {self.mix}, but every weight must be a number above 0")
