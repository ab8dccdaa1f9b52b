"""The stores that releases 0.1.0 and 0.2.0 left in a cache, whose keys have those releases' ways of reading."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import xxhash

from argonne.console import log
from argonne.data.readers.documents import OVERLAP_CHARS, read_chunks
from argonne.data.store.parts import Part
from argonne.data.store.tokens import TokenStore
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError


def released_store(whole: Part, tokenizer: Tokenizer, cache: Path) -> TokenStore | None:
    """A release's store of these files, if it read the same documents from them. Reading is cheap beside tokenizing."""
    reading = replace(whole.reading, column=None)
    for old in (replace(reading, version=2), replace(reading, version=1, encoding=None)):
        released = replace(whole, reading=old)
        with suppress(UserError):
            store = TokenStore.verified(TokenStore.place(cache, released.key))
            if _hash_documents(released, tokenizer) == _hash_documents(whole, tokenizer):
                log(f"using the tokens of {store.folder}, which an earlier release made")
                return store
    return None


def _hash_documents(part: Part, tokenizer: Tokenizer) -> int:
    """It doesn't depend on where a long document is cut."""
    digest = xxhash.xxh3_64()
    for chunk in read_chunks(part.files, part.reading, tokenizer):
        content = chunk.content[OVERLAP_CHARS * chunk.start.inside :]
        digest.update(content.data if isinstance(content, np.ndarray) else content.encode())
        if chunk.last and not chunk.verbatim:
            digest.update(b"\xff")  # which UTF-8 never has
    return digest.intdigest()
