"""What only the fine-tunes of releases 0.1.0 and 0.2.0 need. Each source held out a count of its lowest hashes."""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from argonne.data.chat.store import ChatDataset, ExampleStore
from argonne.data.store.holdout import Holdout
from argonne.data.store.tokens import holdout_size
from argonne.errors import UserError


def released_hash(text: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def count_within(store: ExampleStore, tokens: int) -> int:
    """How many examples, in the order of their hashes, fit in `tokens`, and at least one."""
    return max(1, bisect_right(np.cumsum(store.table["length"] - 1), tokens))


def count_held(store: ExampleStore, val_cap: int) -> int:
    """Whole examples of up to `val_cap` tokens, and their copies unless those are most of the store."""
    if not val_cap:
        return 0
    hashes = store.table["hash"]
    wanted = count_within(store, holdout_size(store.manifest.tokens, val_cap))
    with_copies = int(np.count_nonzero(hashes <= hashes[wanted - 1]))
    return with_copies if 2 * with_copies <= len(hashes) else min(wanted, len(hashes) - 1)


def holdout_of(sources: Sequence[ChatDataset]) -> Holdout:
    """For a branch: it validates below the lowest hash that was trained on, and trains on nothing that was held out."""
    with suppress(UserError):  # without the stores, nothing is known to be unseen
        hashes = [np.split(source.store.table["hash"], [source.training.first]) for source in sources]
        threshold = min(int(trained[0]) for _, trained in hashes)
        validated = np.concatenate([held[held < trained[0]] for held, trained in hashes])
        return Holdout(threshold).leaving_out(validated)
    return Holdout()
