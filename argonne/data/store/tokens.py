"""The store of pretraining text. The field names of the manifest and of its counts are stored formats."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from argonne.console import log_if_large
from argonne.data.options import Selection
from argonne.data.store.base import Arrays, IndexedStore, read_versioned
from argonne.data.store.cache import cached_file
from argonne.data.store.checksums import CHECK_WHOLE_BYTES, CheckedArray, damaged, read_blocks, sha256_of
from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.files import read_tokenizer

IDS = "tokens.bin"
VAL_SPANS = "spare.bin"  # [n, 2] int64: the start and end of each chunk that may be held out
DOCUMENTS = "documents.bin"  # a DOCUMENT for each one; release 0.1.0 neither writes nor reads it
DOCUMENT = np.dtype([("hash", "<u8"), ("end", "<i8")])
TOKENIZER = "argonne_tokenizer.json"  # our exact copy; the Hugging Face files beside it are for other programs

MAX_VAL_SHARE = 20  # at most one token in this many is held out

_VAL_INTERVAL = 19  # a prime, so that data with a repeating pattern is sampled fairly


def holdout_size(tokens: int, cap: int) -> int:
    """The tokens to hold out: 5% of a small corpus and 1% of a large one, up to `cap`. A `cap` of 0 means none."""
    return min(cap, max(1, min(tokens // MAX_VAL_SHARE, 100_000), tokens // 100))


@dataclass
class ValSelector:
    """Marks every 19th chunk as a validation candidate. It needs no tokenizer, so a new one can leave them out."""

    passages: int = 0  # chunks seen
    seen: int = 0  # characters seen
    spared: int = 0  # characters selected

    def select(self, size: int) -> bool:
        self.passages += 1
        self.seen += size
        if self.passages % _VAL_INTERVAL:
            return False
        self.spared += size
        return True

    @property
    def is_enough(self) -> bool:
        """False if the text has too few chunks, in which case its end is held out instead."""
        return 2 * MAX_VAL_SHARE * self.spared >= self.seen


@dataclass
class Counts:
    documents: int = 0
    tokens: int = 0
    text_bytes: int = 0
    shortest: int = 0
    longest: int = 0
    lengths: list[int] = field(default_factory=lambda: [0] * 64)  # [i]: documents with ceil(log2(tokens)) == i
    skipped: dict[str, int] = field(default_factory=dict)
    reserve: ValSelector = field(default_factory=ValSelector)
    spare_spans: int = 0  # validation candidates
    spare_tokens: int = 0

    def add(self, lengths: np.ndarray, spans: ArrayLike) -> None:
        """Count documents of these lengths, and [n, 2] validation candidates."""
        span_lengths = np.diff(spans)
        self.spare_spans += len(span_lengths)
        self.spare_tokens += int(span_lengths.sum())
        if len(lengths):
            self.shortest = int(lengths.min(initial=self.shortest or lengths[0]))
            self.longest = int(lengths.max(initial=self.longest))
            _, log2_lengths = np.frexp(lengths - 1)
            self.lengths = (np.bincount(log2_lengths, minlength=64) + self.lengths).tolist()
            self.documents += len(lengths)


@dataclass
class TokenManifest:
    id_type: str
    sha256: str  # of the ids
    tokenizer: str  # its fingerprint
    reading: Selection
    counts: Counts

    def arrays(self) -> Arrays:
        return {
            IDS: (np.dtype(self.id_type), self.counts.tokens),
            VAL_SPANS: (np.dtype("<i8"), 2 * self.counts.spare_spans),
        }


class TokenStore(IndexedStore[TokenManifest]):
    """Pretraining text: every id in order, the validation candidates, and the tokenizer."""

    subfolder = "stores"
    manifest_name = "store.json"
    manifest_type = TokenManifest

    def read_in_order(self) -> Iterator[np.ndarray]:
        """All the ids in pieces, unchecked."""
        return (np.frombuffer(block, self.manifest.id_type) for block in read_blocks(self.folder / IDS))

    def ids(self) -> CheckedArray:
        return CheckedArray(self.folder / IDS, np.dtype(self.manifest.id_type))

    def _verify(self, name: str) -> None:
        ids = self.ids()
        if name != IDS:
            super()._verify(name)
        elif ids.nbytes > CHECK_WHOLE_BYTES:
            ids.check_last_bad()
        elif len(ids.crcs):
            ids.check_whole()
        elif sha256_of(self.folder / IDS) != self.manifest.sha256:
            raise damaged(self.folder / IDS, "it fails its checksum")

    def documents(self, cache: Path) -> CheckedArray:
        """A DOCUMENT for each document. If the store doesn't list them, they are found by their end tokens."""

        def write(path: Path) -> None:
            log_if_large(f"hashing the documents of {self.folder}", self.ids().nbytes)
            with path.open("wb") as file:
                for documents in find_documents(self.read_in_order(), self.tokenizer().end_id):
                    file.write(np.array(documents, DOCUMENT).data)

        path = self.folder / DOCUMENTS
        if not path.is_file() or path.stat().st_size != self.manifest.counts.documents * DOCUMENT.itemsize:
            path = cached_file(cache / "documents", self.manifest.sha256, write)
        return CheckedArray(path, DOCUMENT)

    def tokenizer(self) -> Tokenizer:
        exact = read_versioned(self.folder / TOKENIZER, Tokenizer)
        exported = read_tokenizer(self.folder) or exact
        return replace(exact, tokenizer_config=exported.tokenizer_config)

    def val_spans(self, tokens: int) -> np.ndarray:
        """[n, 2] starts and ends of evenly spaced validation candidates, which hold `tokens` in all."""
        counts = self.manifest.counts
        if not tokens or not counts.reserve.is_enough:
            return np.array([[counts.tokens - tokens, counts.tokens]])
        candidates = self.memmap(VAL_SPANS).reshape(-1, 2)
        count = -(-tokens * len(candidates) // counts.spare_tokens)
        while True:
            spans = candidates[np.arange(count) * len(candidates) // count]
            totals = np.diff(spans).cumsum()
            if totals[-1] >= tokens:
                break
            count = min(len(candidates), count + count // 16 + 1)
        last = totals.searchsorted(tokens)
        spans[last, 1] -= totals[last] - tokens
        return spans[: last + 1]


def find_documents(pieces: Iterable[np.ndarray], end_id: int) -> Iterator[list[tuple[int, int]]]:
    """For each piece of ids, the (hash, end) of the documents that end in it. Release 0.1.0 stored no index of them."""
    digest = xxhash.xxh3_64()
    offset = 0
    for ids in pieces:
        *endings, rest = np.split(ids, np.flatnonzero(ids == end_id) + 1)
        documents = []
        for ending in endings:
            digest.update(ending.data)
            offset += len(ending)
            documents.append((digest.intdigest(), offset))
            digest.reset()
        digest.update(rest.data)
        offset += len(rest)
        yield documents


def is_token_store(path: str | Path) -> bool:
    folder = Path(path).expanduser()
    has_manifest = folder.is_dir() and (folder / TokenStore.manifest_name).is_file()
    return has_manifest and any((folder / name).is_file() for name in (IDS, TOKENIZER))
