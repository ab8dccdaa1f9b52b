"""What only the runs and stores of earlier releases need.

A run keeps the `DATA_VERSION` that it began with, as `BatchSource.version` and `ReadOptions.version`. Version 1, of
release 0.1.0, reads all of a folder's splits and a row's padding, and may hold out a copy of a training document.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

DATA_VERSION = 2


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


def is_same_offset(one: tuple, other: tuple) -> bool:
    """Compare `FileOffset`s without their line numbers, which release 0.1.0 got wrong in `{"data": [...]}`."""
    return one[:2] == other[:2] and one[3:] == other[3:]
