"""The store of pretraining text. The field names of the manifest and of its counts are stored formats."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from argonne.console import log_if_large
from argonne.data.options import Selection
from argonne.data.store.base import Arrays, IndexedStore, read_versioned, require_size, write_versioned
from argonne.data.store.cache import digest_of, load_or_build
from argonne.data.store.checksums import (
    OPEN_SHARDS,
    CheckedArray,
    ShardedArray,
    TokenFile,
    damaged,
    in_pieces,
    sha256_of,
)
from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.files import read_tokenizer, save_tokenizer
from argonne.errors import UserError
from argonne.files import atomic
from argonne.ownership import is_store_folder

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

    def add(self, lengths: np.ndarray, spans: ArrayLike = ()) -> None:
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
    shards: list[TokenFile] = field(default_factory=list)  # if the ids are not in the folder's own IDS
    duplicates: int | None = None  # counted when shards are merged

    def arrays(self) -> Arrays:
        """The indexes."""
        return {VAL_SPANS: (np.dtype("<i8"), 2 * self.counts.spare_spans)}

    def token_files(self) -> list[TokenFile]:
        return self.shards or [TokenFile(IDS, self.id_type, self.counts.tokens)]

    def ids(self, folder: Path) -> ShardedArray:
        return ShardedArray(folder, self.token_files(), self.id_type)


class TokenStore(IndexedStore[TokenManifest]):
    """Pretraining text: every id in order, in one file or in shards, with its indexes and the tokenizer."""

    subfolder = "stores"
    manifest_name = "store.json"
    manifest_type = TokenManifest
    version = 2

    def ids(self) -> ShardedArray:
        return self.manifest.ids(self.folder)

    def read_in_order(self) -> Iterator[np.ndarray]:
        return in_pieces(self.ids())

    def require_shards(self) -> None:
        for shard in self.manifest.token_files():
            with shard.blamed():
                require_size(self.folder / shard.path, shard.size)

    def _verify(self, most_bytes: float) -> None:
        super()._verify(most_bytes)
        self.require_shards()
        path = self.folder / DOCUMENTS
        if path.is_file() and path.stat().st_size <= most_bytes:
            for documents in in_pieces(CheckedArray(path, DOCUMENT)):
                if np.diff(documents["end"], prepend=0).min() <= 0:  # release 0.2.0 wrote no checksums for it
                    raise damaged(path, "its documents are out of order")
        shards = self.manifest.token_files()
        opening_cost = max(0, len(shards) - OPEN_SHARDS) << 20  # in bytes that could be read instead
        if sum(shard.size for shard in shards) + opening_cost <= most_bytes:
            digest = sha256_of(self.read_in_order())
            if not self.manifest.shards and digest != self.manifest.sha256:  # release 0.1.0 wrote no other
                raise damaged(self.folder / IDS, "it fails its checksum")

    def documents(self, cache: Path) -> CheckedArray:
        """A DOCUMENT for each document. If the store doesn't list them, they are found by their end tokens."""

        with suppress(UserError):
            require_size(self.folder / DOCUMENTS, self.manifest.counts.documents * DOCUMENT.itemsize)
            return CheckedArray(self.folder / DOCUMENTS, DOCUMENT)

        def build() -> None:
            log_if_large(f"hashing the documents of {self.folder}", 2 * self.manifest.counts.tokens)
            with atomic(path) as temporary, temporary.open("wb") as file:
                for documents in find_documents(self.read_in_order(), self.tokenizer().end_id):
                    file.write(np.array(documents, DOCUMENT).data)

        path = cache / "documents" / digest_of(self.manifest.sha256)[:24]
        return load_or_build(path, partial(CheckedArray, dtype=DOCUMENT), build)

    def tokenizer(self) -> Tokenizer:
        exact = read_versioned(self.folder / TOKENIZER, Tokenizer)
        exported = read_tokenizer(self.folder) or exact
        return replace(exact, tokenizer_config=exported.tokenizer_config)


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


def keep_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Give a store its tokenizer, unless it has it. A shard needs none."""
    if not (folder / TOKENIZER).exists():
        save_tokenizer(tokenizer, folder)
        write_versioned(folder / TOKENIZER, tokenizer)


def is_token_store(path: str | Path) -> bool:
    folder = Path(path).expanduser()
    has_manifest = (folder / TokenStore.manifest_name).is_file()
    return has_manifest and (any((folder / name).is_file() for name in (IDS, TOKENIZER)) or is_store_folder(folder))
