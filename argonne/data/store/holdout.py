"""Which text a run does not train on. That follows from the text's hash, wherever the text lies."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import xxhash

from argonne.data.options import BYTES_PER_TOKEN

PASSAGE_BYTES = 1 << 14
PASSAGE_SIZES = (PASSAGE_BYTES, 1 << 12, 1 << 10, 1 << 8)  # the smaller ones are for a corpus with few passages
LOWEST = 1 << 18  # the most passages of a source that may be held out

_LAST_HASH = 2**64 - 1


def hash_text(text: bytes) -> int:
    """Whitespace doesn't count, since tokenizers add and drop it."""
    return xxhash.xxh3_64_intdigest(text.translate(None, b" \t\r\n"))


@dataclass(frozen=True)
class Holdout:
    """Checkpoints store these fields, and a branch inherits them."""

    threshold: int = 0  # text with a lower hash is held out
    passage_bytes: int = PASSAGE_BYTES  # a longer document is judged by its passages
    left_out: str = ""  # in base 64, the sorted hashes of other text that is scored: of --val-data and --eval-tasks

    @cached_property
    def left_out_hashes(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.left_out), "<u8")

    def leaving_out(self, hashes: np.ndarray) -> "Holdout":
        has_text = hashes != hash_text(b"")  # an end token alone leaks nothing
        joined = np.union1d(self.left_out_hashes, hashes[has_text])
        return replace(self, left_out=base64.b64encode(joined.tobytes()).decode())

    def holds_out(self, hashes: np.ndarray) -> np.ndarray:
        return hashes < np.uint64(self.threshold)

    def leaves_out(self, hashes: np.ndarray) -> np.ndarray:
        return self.left_out_hashes.searchsorted(hashes) < self.left_out_hashes.searchsorted(hashes, "right")

    def trains_on(self, hashes: np.ndarray) -> np.ndarray:
        return ~self.holds_out(hashes) & ~self.leaves_out(hashes)


def choose_holdout(
    tables_of: Callable[[int], Sequence[np.ndarray]], eval_tokens: int, parent: Holdout | None = None, scale: float = 1
) -> Holdout:
    """A first run takes the longest passages of which 5% are at least one. `tables_of` gives those of a size."""
    for size in [parent.passage_bytes] if parent else PASSAGE_SIZES:
        tables = tables_of(size)
        if len(np.unique(np.concatenate(tables)["hash"])) >= 20:
            break
    return replace(parent or Holdout(), threshold=threshold_for(tables, eval_tokens, parent, scale), passage_bytes=size)


def threshold_for(tables: Sequence[np.ndarray], eval_tokens: int, parent: Holdout | None, scale: float = 1) -> int:
    """The threshold that holds out 5% of a small corpus and 1% of a large one, up to `eval_tokens`.

    Each source's table has the "hash" and "bytes" of all its texts, or of the `LOWEST`. If they are a sample, the
    corpus is `scale` times as large. A parent's threshold is kept unless it holds out over twice as much.
    """
    known_below = min(_known_below(table["hash"]) for table in tables)
    entries = np.concatenate([table[["hash", "bytes"]] for table in tables])
    entries = entries[entries["hash"] <= np.uint64(known_below)]
    hashes, firsts, counts = np.unique(entries["hash"], return_index=True, return_counts=True)
    sizes = entries["bytes"][firsts].astype(float)
    total = sizes @ counts * (_LAST_HASH / max(1, known_below))
    share = np.clip(100_000 * BYTES_PER_TOKEN / max(1, total * scale), 0.01, 0.05)
    slack = 2 if parent else 1
    is_small_share = np.cumsum(sizes * counts) <= slack * share * total
    is_quick_to_score = np.cumsum(sizes) <= slack * eval_tokens * BYTES_PER_TOKEN
    count = max(1, int(np.count_nonzero(is_small_share & is_quick_to_score)))
    threshold = int(hashes[count]) if count < len(hashes) else known_below
    if parent:
        return min(threshold, parent.threshold)
    highest = [int(table["hash"].max(initial=0)) for table in tables]
    return min(threshold, *highest)  # so that each source trains on something


def _known_below(hashes: np.ndarray) -> int:
    """Up to which hash a table has all of its source's texts."""
    return int(hashes.max()) if len(hashes) == LOWEST else _LAST_HASH
