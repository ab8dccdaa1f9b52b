"""Resuming a stream after a broken row is repaired, although the repair changes the files' fingerprint.

At a broken row the stream saves a hash of what it has read. Files that match it give the same tokens up to that row.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from argonne.data.readers.base import ReadError
from argonne.data.readers.documents import Chunk, FileOffset, read_chunks
from argonne.data.store.cache import digest_of, fingerprint_quickly
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError
from argonne.files import read_json, write_text

if TYPE_CHECKING:
    from argonne.data.stream import SavedOffset, StreamingDataset


def record_broken_row(
    stream: "StreamingDataset", order: list[int], chunks: Iterator[Chunk], tokenizer: Tokenizer
) -> Iterator[Chunk]:
    """Yield `chunks`, and on an error save a hash of what was read. `order` is this epoch's order of the files."""
    last = None
    try:
        for last in chunks:
            yield last
    except UserError as error:
        if stream.cache and not isinstance(error, ReadError):
            whole, places = (order[: order.index(last.start.file)], [last.start]) if last else ([], [])
            with suppress(OSError, UserError):  # the row's own error matters more
                note = {"whole": whole, "places": places, "digest": _digest(stream, whole, places, tokenizer)}
                _note_path(stream).parent.mkdir(parents=True, exist_ok=True)
                write_text(_note_path(stream), json.dumps(note))
        raise


def was_repaired(stream: "StreamingDataset", tokenizer: Tokenizer) -> bool:
    """Whether the stream met a broken row, and its files are now the same as far as it had read."""
    with suppress(UserError, KeyError):
        note = read_json(_note_path(stream))
        return _digest(stream, note["whole"], note["places"], tokenizer) == note["digest"]
    return False


def _note_path(stream: "StreamingDataset") -> Path:
    return Path(stream.cache or "", "repairs", f"{(stream.repaired or stream.identity)[:24]}.json")


def _digest(stream: "StreamingDataset", whole: list[int], places: Sequence["SavedOffset"], tokenizer: Tokenizer) -> str:
    """A hash of the `whole` files, and of the chunks at `places`, which differ if anything before them has shifted."""
    files, reading = stream.open_files(), stream.reading.whole
    found = [fingerprint_quickly([files[index] for index in whole], Path(stream.cache or ""))] if whole else []
    for place in (stream.first, stream.split, *places):
        chunk = next(read_chunks(files, reading, tokenizer, FileOffset._make(place)), None)
        found.append(digest_of(chunk and [chunk.start, _plain(chunk)]))
    return digest_of(found)


def _plain(chunk: Chunk) -> str | list[int]:
    return chunk.content if isinstance(chunk.content, str) else chunk.content.tolist()
