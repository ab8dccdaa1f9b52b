"""The example store, its split into training and validation, and packing its examples into sequences.

The field names of `ExampleManifest`, `Split` and `ChatDataset` are stored formats.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from argonne.data.chat.labels import Example
from argonne.data.loader import Cursor, Dataset, Row, Rows, shuffled_epochs
from argonne.data.store.base import Arrays, IndexedStore, StoreWriter
from argonne.data.store.holdout import Holdout
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError

IDS = "ids.bin"
LABELS = "labels.bin"  # a bool for each id
TABLE = "examples.bin"  # an entry for each example
TEXTS = "texts.bin"  # an entry for each conversation that was read, even if it was dropped
UNUSED = "unused.txt"  # the report of what goes unused; release 0.1.0 doesn't write it

_CHUNK = 1 << 22  # tokens
_ENTRY = np.dtype([("length", "<i8"), ("labels", "<i8"), ("hash", "<u8")])  # the lowest hashes are held out
TEXT = np.dtype([("hash", "<u8"), ("bytes", "<i8")])


@dataclass
class ExampleManifest:
    recipe: str  # a hash of the settings that the examples depend on
    id_type: str
    sha256: str = ""  # of the examples
    examples: int = 0
    tokens: int = 0
    truncated: int = 0
    dropped: dict[str, int] = field(default_factory=dict)  # by reason
    prompt: str = ""  # the first question of the example with the lowest hash
    texts: int = 0  # a release's store has none, and nor has a copy that --dedup made

    def arrays(self) -> Arrays:
        arrays: Arrays = {
            IDS: (np.dtype(self.id_type), self.tokens),
            LABELS: (np.dtype(bool), self.tokens),
            TABLE: (_ENTRY, self.examples),
        }
        if self.texts:
            arrays[TEXTS] = (TEXT, self.texts)
        return arrays


@dataclass(frozen=True)
class Split:
    """Those of a store's examples, sorted by hash, that are trained on or validated on."""

    first: int = 0
    examples: int = 0
    tokens: int = 0  # input tokens: all but the last of each example
    labels: int = 0


class ExampleStore(IndexedStore[ExampleManifest]):
    """Tokenized conversations: every example's ids and labels, concatenated."""

    subfolder, manifest_name, manifest_type = "conversations", "examples.json", ExampleManifest

    @cached_property
    def _mapped(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.memmap(IDS), self.memmap(LABELS), np.concatenate([[0], np.cumsum(self.memmap(TABLE)["length"])])

    @cached_property
    def by_hash(self) -> np.ndarray:
        return np.argsort(self.memmap(TABLE)["hash"], kind="stable")

    @cached_property
    def table(self) -> np.ndarray:
        """The examples' entries, sorted by hash."""
        return self.memmap(TABLE)[self.by_hash]

    def example(self, index: int) -> Example:
        ids, labels, starts = self._mapped
        start, end = starts[index : index + 2]
        return Example(ids[start:end], labels[start:end])

    def examples(self, indices: Iterable[int]) -> list[Example]:
        return list(map(self.example, indices))

    def unused(self) -> list[str]:
        path = self.folder / UNUSED
        return path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else []

    def labelled_ids(self) -> Iterator[int]:
        """The tokens that are labels, some of them more than once."""
        ids, labels, _ = self._mapped
        for start in range(0, len(ids), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            yield from np.unique(ids[chunk][labels[chunk]]).tolist()

    def packed(self, chosen: np.ndarray, block_size: int) -> list[np.ndarray]:
        """The indices of each sequence's examples. `chosen` has positions in `table`."""
        lengths = self.table["length"][chosen] - 1  # the last token is only a target
        if lengths.max(initial=0) > block_size:
            raise UserError(f"these conversations were prepared for a larger --block-size than {block_size}.")
        sequences = pack(lengths, block_size)
        in_order = self.by_hash[chosen][sequences.argsort(kind="stable")]
        return np.split(in_order, np.bincount(sequences).cumsum())[:-1]

    def trained(self, held: int, holdout: Holdout | None) -> np.ndarray:
        """The positions in `table` after the first `held`, less those that the hold-out leaves out."""
        return held + np.flatnonzero((holdout or Holdout()).trains_on(self.table["hash"][held:]))

    def dataset(self, name: str, held: int, holdout: Holdout | None = None) -> "ChatDataset":
        """The `held` examples with the lowest hashes are validated on."""
        training = _split(self.table[self.trained(held, holdout)], held)
        validation = _split(self.table[:held])
        return ChatDataset(name, str(self.folder), self.manifest.sha256, training, validation, holdout=holdout)

    def count_within(self, text_bytes: float) -> int:
        """How many examples, in the order of their hashes, have that much text, and at least one."""
        texts = np.sort(self.memmap(TEXTS), order="hash")
        fitting = texts["hash"][np.cumsum(texts["bytes"]) <= text_bytes]
        return max(1, int(np.isin(self.table["hash"], fitting).sum()))


def append_examples(writer: StoreWriter, examples: list[Example]) -> None:
    writer.append(IDS, np.concatenate([example.ids for example in examples]))
    writer.append(LABELS, np.concatenate([example.labelled for example in examples]))


def _split(entries: np.ndarray, first: int = 0) -> Split:
    return Split(first, len(entries), int(entries["length"].sum()) - len(entries), int(entries["labels"].sum()))


@dataclass(frozen=True)
class ChatDataset(Dataset):
    """Sequences of whole examples. The packing is fixed, and the sequences are shuffled in each epoch."""

    folder: str
    identity: str  # the hash of its examples
    training: Split
    validation: Split

    @property
    def store(self) -> ExampleStore:
        return ExampleStore(self.folder)

    @property
    def train_tokens(self) -> int:
        return self.training.tokens

    def trained(self) -> np.ndarray:
        return self.store.trained(self.training.first, self.holdout)

    def trained_hashes(self) -> np.ndarray:
        return self.store.table["hash"][self.trained()]

    def packed(self, block_size: int) -> list[np.ndarray]:
        return self.store.packed(self.trained(), block_size)

    def sequences(self, tokenizer: Tokenizer, block_size: int, seed: int, cursor: Cursor) -> Rows:
        store = self.store
        entries = store.memmap(TABLE)
        packed = self.packed(block_size)

        def files(indices: np.ndarray) -> list[str]:
            return [store.file_at(index) or self.name for index in indices for _ in store.example(index).ids[1:]]

        for _, number, after in shuffled_epochs(len(packed), seed, cursor):
            indices = packed[number]
            size = _split(entries[indices])
            yield Row(partial(store.examples, indices), size.tokens, size.labels, partial(files, indices)), after


def pack(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Assign each example a sequence by best-fit decreasing: longest first, into the fullest one that has room."""
    sequences = np.empty(len(lengths), dtype=np.int64)
    by_space: dict[int, list[int]] = {}  # the sequences that have this much room
    spaces: list[int] = []  # the keys of `by_space`, in order; never more than `capacity` of them
    count = 0
    order = np.argsort(-lengths, kind="stable")
    for example, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        fit = bisect_left(spaces, length)
        if fit == len(spaces):
            sequence = count
            space = capacity
            count += 1
        else:
            space = spaces[fit]
            sequence = by_space[space].pop()
            if not by_space[space]:
                del by_space[space], spaces[fit]
        sequences[example] = sequence
        if left := space - length:
            if left not in by_space:
                insort(spaces, left)
            by_space.setdefault(left, []).append(sequence)
    return sequences
