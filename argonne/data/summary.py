"""What `prepare` reports."""

import hashlib
import shlex
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from argonne.console import plural
from argonne.data.ledger import describe_skips
from argonne.data.store import Store, open_store


@dataclass(frozen=True)
class Summary:
    """Of all of --data, hold-out included."""

    documents: int
    tokens: int
    text_bytes: int
    lengths: dict[str, int]  # of documents, in tokens
    skipped: dict[str, int]
    sha256: str
    stores: list[str]
    command: str

    def as_json(self) -> dict[str, Any]:
        return {
            "documents": self.documents,
            "tokens": self.tokens,
            "skipped": sum(self.skipped.values()),
            "sha256": self.sha256,
            "skipped_by_reason": self.skipped,
            "text_bytes": self.text_bytes,
            "bytes_per_token": self.text_bytes / self.tokens,
            "lengths": self.lengths,
            "stores": self.stores,
            "command": self.command,
        }

    def text(self) -> str:
        lengths = (
            "{shortest:,} to {longest:,} tokens, {mean:,} on average; "
            "half have at most {half_within:,} and 99% at most {most_within:,}"
        ).format(**self.lengths)
        lines = [
            f"{plural(self.documents, 'document')}, {self.tokens:,} tokens, "
            f"{self.text_bytes / self.tokens:.2f} bytes per token",
            *([f"lengths: {lengths}"] if self.documents > 1 else []),
            describe_skips(self.skipped),
            "train on it with:",
            f"  {self.command}",
        ]
        return "\n".join(lines)


def summary_of(folders: list[str], val_folders: list[str], flags: list[str]) -> Summary:
    stores = [open_store(folder) for folder in folders]
    counts = [store.index.counts for store in stores]
    documents, tokens = sum(count.documents for count in counts), sum(count.tokens for count in counts)
    longest = max(count.longest for count in counts)
    within = np.cumsum(np.sum([count.lengths for count in counts], axis=0))
    lengths = {
        "shortest": min(count.shortest for count in counts),
        "mean": round(tokens / documents),
        "longest": longest,
        "half_within": min(longest, 2 ** int(np.searchsorted(within, 0.5 * documents))),
        "most_within": min(longest, 2 ** int(np.searchsorted(within, 0.99 * documents))),
    }
    validation = ["--val-data", *val_folders] if val_folders else []
    return Summary(
        documents=documents,
        tokens=tokens,
        text_bytes=sum(count.text_bytes for count in counts),
        lengths=lengths,
        skipped=dict(sum((Counter(count.skipped) for count in counts), Counter[str]())),
        sha256=stores[0].index.sha256 if len(stores) == 1 else _joint_hash(stores),
        stores=folders,
        command=shlex.join(["python", "-m", "argonne.train", "--data", *folders, *validation, *flags]),
    )


def _joint_hash(stores: list[Store]) -> str:
    digest = hashlib.sha256()
    for store in stores:
        for ids in store.in_order():
            digest.update(ids.data)
    return digest.hexdigest()
