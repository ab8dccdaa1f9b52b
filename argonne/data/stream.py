"""Sequences straight from the files, tokenized during training.

The shuffle buffer is a window of text. A cursor holds the window's start and how many of its sequences were used, so
a resume tokenizes that one window again and nothing before it. Checkpoints store the dataclasses' field names.

Repairing a broken row changes the files' fingerprint. So at such a row the stream saves a hash of what it has read,
and files that match it are the same stream.
"""

import json
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from itertools import islice, repeat
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from argonne.console import log, warn
from argonne.data.loader import Cursor, Dataset, Permutation, Row, Rows, map_ahead
from argonne.data.options import BYTES_PER_TOKEN, ReadOptions
from argonne.data.readers.base import File, ReadError, SkipCounter, as_file, describe_skips
from argonne.data.readers.documents import Chunk, FileOffset, no_documents, read_chunks
from argonne.data.store.cache import digest_of, fingerprint_quickly
from argonne.data.store.dataset import TextDataset
from argonne.data.store.holdout import Holdout
from argonne.data.store.inputs import Input
from argonne.data.store.passages import (
    Piece,
    candidates,
    encoded_pieces,
    find_passages,
    split_passages,
    tables_of,
    trained_ids,
)
from argonne.data.store.tokenize import encode, estimate_size, in_batches
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError
from argonne.files import read_json, write_text
from argonne.records import from_dict

WINDOW_CHARS = 8 << 20
SAMPLE_CHARS = 8 << 20  # the least of a stream's start in which its held-out passages are sought
PLANNING_CHARS = 1 << 18
RETRY_WAITS_S = (1, 2, 4, 8, 15, 30, 60)

T = TypeVar("T")
SavedOffset = tuple[int | bool, ...]


def with_retries(read: Callable[..., T]) -> Callable[..., T]:
    """Call `read` again after a read error, unless the program is exiting and would wait for this thread."""

    def retrying(*arguments: Any) -> T:
        for wait in RETRY_WAITS_S:
            try:
                return read(*arguments)
            except ReadError as error:
                if not threading.main_thread().is_alive():
                    raise
                warn(f"{error}. Trying again in {wait} s.")
                time.sleep(wait)
        return read(*arguments)

    return retrying


@dataclass(frozen=True)
class Unfinished:
    """A passage that goes on in the next window, which therefore starts with the chunks that it has so far."""

    chunks: int = 0
    skip: int = 0  # their tokens before it
    lead: str = ""  # in hex; see `find_passages`


Selector = Callable[[list[Chunk], "Tokenized", Unfinished, Tokenizer], tuple[np.ndarray, Unfinished]]


@dataclass(frozen=True)
class _Window:
    """Where a window starts."""

    previous: int  # the token before it
    epoch: int = 0
    window: int = 0  # its number in the epoch
    slot: int = 0  # its file's position in the epoch's shuffled order
    place: list[int | bool] | None = None  # a FileOffset; None means the file's first training chunk
    tokens: int = 0  # before it, in this epoch
    rest: Unfinished = Unfinished()


@dataclass(frozen=True, kw_only=True)
class StreamingDataset(TextDataset):
    """Files that are read in a shuffled order each epoch. Of their held-out passages, the first ones are scored."""

    files: tuple[str, ...]
    reading: ReadOptions
    first: SavedOffset  # the shard's first chunk
    last_file: int
    last_documents: int | None  # how many documents of the last file belong to the shard; None means all
    kind: Literal["files"] = "files"
    sample_chars: int = 0
    repaired: str | None = None  # the hash since a broken row was repaired; `identity` stays the first one
    stamps: tuple[int | None, ...] = ()  # of the files, when the command began

    @property
    def start(self) -> FileOffset:
        """The first chunk that may be trained on."""
        return FileOffset._make(self.first)

    @property
    def is_unchanged(self) -> bool:
        return self.stamps == tuple(map(_stamp, self._open_files()))

    def sequences(
        self, tokenizer: Tokenizer, block_size: int, seed: int, cursor: Cursor, select: Selector | None = None
    ) -> Rows:
        first = from_dict(_Window, cursor["mark"]) if cursor else _Window(tokenizer.end_id)
        used = cursor.get("used", 0)
        windows = self._windows(tokenizer, seed, first, select or self._select)
        for window, ids, files in map_ahead(next, repeat(windows), threads=1):
            mark = asdict(window)
            count = -(-(len(ids) - 1) // block_size)
            order = Permutation(count, seed, window.epoch, window.window)
            for index in range(used, count):
                start = order[index] * block_size
                sequence = ids[start:][: block_size + 1]
                length = len(sequence) - 1
                into = min(len(ids) - 1, (index + 1) * block_size)
                names = partial(self._names, files[start:][:length])
                yield Row(sequence.view, length, length, names), {"mark": mark, "used": index + 1, "into": into}
            used = 0

    def epochs(self, cursor: Cursor) -> float:
        if not cursor:
            return 0.0
        return cursor["mark"]["epoch"] + min(1.0, (cursor["mark"]["tokens"] + cursor["into"]) / self.train_tokens)

    def sample(self, tokenizer: Tokenizer) -> np.ndarray:
        return self._sample(tokenizer).ids

    def passages(self, tokenizer: Tokenizer, size: int) -> Iterator[np.ndarray]:
        return tables_of(self._pieces(tokenizer), tokenizer, size)

    def candidates(self, tokenizer: Tokenizer, holdout: Holdout) -> np.ndarray:
        sample = self._sample(tokenizer)
        passages, _ = find_passages(sample.ids, tokenizer, holdout.passage_bytes, ends=sample.ends)
        return candidates([passages], holdout)

    def _sample(self, tokenizer: Tokenizer) -> "Tokenized":
        return _tokenize_start(self.files, self.reading, self.sample_chars, tokenizer, (self.identity, self.stamps))

    @lru_cache(maxsize=64)  # noqa: B019  # every evaluation asks for these, and --eval-tokens bounds their total size
    @with_retries
    def val_ids(self, tokenizer: Tokenizer, first: int | None) -> list[np.ndarray]:
        ids = list(super().val_ids(tokenizer, first))
        self._require_unchanged(range(len(self.files)))
        return ids

    def train_ids(self, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
        assert self.holdout
        for ids, passages in split_passages(self._pieces(tokenizer), tokenizer, self.holdout.passage_bytes):
            yield trained_ids(ids, passages, self.holdout)

    def _pieces(self, tokenizer: Tokenizer) -> Iterator[Piece]:
        return encoded_pieces(self.chunks_from(self.first, tokenizer), tokenizer, PLANNING_CHARS)

    def _names(self, indices: np.ndarray) -> list[str]:
        return [self.files[index] for index in indices]

    def _open_files(self) -> list[File]:
        return [as_file(name) for name in self.files]

    def chunks_from(self, start: SavedOffset, tokenizer: Tokenizer) -> Iterator[Chunk]:
        return read_chunks(self._open_files(), self.reading, tokenizer, FileOffset._make(start))

    def _require_unchanged(self, indices: Iterable[int]) -> None:
        for index in indices if self.stamps else ():
            if _stamp(as_file(self.files[index])) not in (None, self.stamps[index]):
                raise UserError(
                    f"{self.files[index]} has changed while it was being streamed. Put it back as it was, and run the "
                    "command again. To go on with the new text, use --branch-from."
                )

    def _windows(
        self, tokenizer: Tokenizer, seed: int, window: _Window, select: Selector
    ) -> Iterator[tuple[_Window, np.ndarray, np.ndarray]]:
        """Yield each window forever, with its ids, which begin with the token before it, and each own token's file."""
        skips = SkipCounter(self.reading.skip_bad_rows)
        buffers: Iterator = iter(())
        carried: list[Chunk] = []

        @with_retries
        def read() -> tuple[list[Chunk], Chunk | None]:
            nonlocal buffers
            buffer = next(buffers, None)
            if buffer is None:  # the epoch has ended, or a read error has closed its files
                epoch = self._read_epoch(tokenizer, order, window, skips)
                carried[:] = islice(epoch, window.rest.chunks)
                buffers = in_batches(epoch, WINDOW_CHARS)
                buffer = next(buffers, None)
            if buffer is None:
                raise UserError(f"{self.name} has changed while it was being streamed: it has nothing left to read")
            return buffer

        order = self._file_order(seed, window.epoch)
        while True:
            chunks, following = read()
            self._require_unchanged([chunks[-1].start.file])
            chunks = carried + chunks
            text = _tokenize(chunks, tokenizer)
            trained, rest = select(chunks, text, window.rest, tokenizer)
            carried[:] = chunks[len(chunks) - rest.chunks :]
            ids = np.concatenate([np.array([window.previous], np.uint32), text.ids[trained]])
            files = np.array([chunk.start.file for chunk in chunks], np.uint32).repeat(np.diff(text.bounds))
            tokens = window.tokens + len(ids) - 1
            if not following and not tokens:
                raise UserError(f"all of {self.name} is a copy of held-out text, so none of it can be trained on")
            yield window, ids, files[trained]
            if following:
                start = [*carried, following][0].start
                slot = order.index(start.file)
                window = _Window(int(ids[-1]), window.epoch, window.window + 1, slot, list(start), tokens, rest)
            else:
                if skips.by_reason and window.epoch == 0:
                    log(f"{self.name}: {describe_skips(skips.by_reason)}")
                window = _Window(tokenizer.end_id, window.epoch + 1)
                order = self._file_order(seed, window.epoch)

    def _file_order(self, seed: int, epoch: int) -> list[int]:
        first = self.start.file
        count = self.last_file - first + 1
        shuffled = Permutation(count, seed, epoch)
        return [first + shuffled[slot] for slot in range(count)]

    def _select(
        self, chunks: list[Chunk], text: "Tokenized", rest: Unfinished, tokenizer: Tokenizer
    ) -> tuple[np.ndarray, Unfinished]:
        """The indices to train on, of the passages that end in these chunks, and what is left for the next window."""
        assert self.holdout
        ids = text.ids[rest.skip :]
        size = self.holdout.passage_bytes
        passages, lead = find_passages(ids, tokenizer, size, bytes.fromhex(rest.lead), text.ends - rest.skip)
        done = rest.skip + int(passages["tokens"].sum())
        whole = int(text.bounds.searchsorted(done, "right")) - 1
        trained = trained_ids(np.arange(rest.skip, done), passages, self.holdout)
        return trained, Unfinished(len(chunks) - whole, done - int(text.bounds[whole]), lead.hex())

    def _read_epoch(
        self, tokenizer: Tokenizer, order: list[int], window: _Window, skips: SkipCounter
    ) -> Iterator[Chunk]:
        """Yield the chunks from `window` to the end of its epoch, whose files are in `order`."""
        files = self._open_files()
        split = self.start
        starts = [split if index == split.file else FileOffset(index) for index in order[window.slot :]]
        if window.place:
            starts[0] = FileOffset._make(window.place)
        last = None
        try:
            for start in starts:
                end = self.last_documents if start.file == self.last_file else None
                reading = replace(self.reading, skip_documents=0, max_documents=end)
                for last in read_chunks(files, reading, tokenizer, start, skips, stop=start.file + 1):
                    yield last
                self._require_unchanged([start.file])
        except UserError as error:
            self._require_unchanged([start.file])
            if self.cache and not isinstance(error, ReadError):
                with suppress(OSError, UserError):  # the row's own error matters more
                    self._note_broken_row([*range(split.file), *order], last, tokenizer)
            raise

    def _note_broken_row(self, order: list[int], last: Chunk | None, tokenizer: Tokenizer) -> None:
        whole = order[: order.index(last.start.file)] if last else []
        places = [last.start] if last else []
        note = {"whole": whole, "places": places, "digest": self._digest(whole, places, tokenizer)}
        self._note_path.parent.mkdir(parents=True, exist_ok=True)
        write_text(self._note_path, json.dumps(note))

    def was_repaired(self, tokenizer: Tokenizer) -> bool:
        """Whether the stream met a broken row, and its files are now the same as far as it had read."""
        with suppress(UserError, KeyError):
            note = read_json(self._note_path)
            return self._digest(note["whole"], note["places"], tokenizer) == note["digest"]
        return False

    @property
    def _note_path(self) -> Path:
        return Path(self.cache or "", "repairs", f"{(self.repaired or self.identity)[:24]}.json")

    def _digest(self, whole: list[int], places: list, tokenizer: Tokenizer) -> str:
        """A hash of the `whole` files, and of the chunks at `places`, which differ if anything before has shifted."""
        files = self._open_files()
        found = [fingerprint_quickly([files[index] for index in whole], Path(self.cache or ""))] if whole else []
        for place in (self.first, self.start, *places):
            chunk = next(read_chunks(files, self.reading.whole, tokenizer, FileOffset._make(place)), None)
            found.append(digest_of(chunk and [chunk.start, _as_json(chunk)]))
        return digest_of(found)


class Tokenized(NamedTuple):
    ids: np.ndarray
    bounds: np.ndarray  # where each chunk starts, and where the last one ends
    ends: np.ndarray  # of the documents
    is_all: bool = False


def _tokenize(chunks: list[Chunk], tokenizer: Tokenizer) -> Tokenized:
    parts = [encode(batch, tokenizer) for batch, _ in in_batches(chunks)]
    bounds = np.concatenate([[0], *(np.diff(part.bounds) for part in parts)]).cumsum()
    ends = bounds[1:][[chunk.last for chunk in chunks]]
    return Tokenized(np.concatenate([part.ids for part in parts]), bounds, ends)


@lru_cache(maxsize=64)
def _tokenize_start(
    files: tuple[str, ...], reading: ReadOptions, chars: int, tokenizer: Tokenizer, content: Hashable
) -> Tokenized:
    chunks, following = next(in_batches(read_chunks(list(map(as_file, files)), reading, tokenizer), chars))
    return _tokenize(chunks, tokenizer)._replace(is_all=following is None)


def _stamp(file: File) -> int | None:
    """A number that changes with a local file's size or time."""
    with suppress(OSError):  # reading it will say what is wrong
        if isinstance(file, Path):
            state = file.stat()
            return state.st_size + state.st_mtime_ns
    return None


def _as_json(chunk: Chunk) -> str | list[int]:
    return chunk.content if isinstance(chunk.content, str) else chunk.content.tolist()


def open_stream(
    source: Input, tokenizer: Tokenizer, cache: Path, previous: Sequence[Dataset], val_cap: int | None = None
) -> StreamingDataset:
    """Find where the shard lies in the files, or reuse a `previous` result. Only a release's run has a `val_cap`."""
    files = source.files
    reading = source.reading
    names = tuple(str(file.absolute() if isinstance(file, Path) else file) for file in files)
    stamps = tuple(map(_stamp, files))
    content = fingerprint_quickly(files, cache)
    # No broken row gets past a stream that doesn't skip them, so turning skipping on changes nothing that was read.
    readings = [reading, replace(reading, skip_bad_rows=not reading.skip_bad_rows)]
    identities = [digest_of([content, one.key, tokenizer.fingerprint, val_cap]) for one in readings]
    for plan in previous:
        if isinstance(plan, StreamingDataset):
            moved = replace(plan, name=source.name, files=names, reading=reading, cache=str(cache), stamps=stamps)
            if (plan.repaired or plan.identity) in identities:
                return moved
            if plan.reading in readings and len(names) == len(plan.files) and moved.was_repaired(tokenizer):
                log(f"{moved.name} has changed since its broken row was met, but not in the part read before it.")
                return replace(moved, repaired=identities[0])

    first = next(read_chunks(files, reading, tokenizer), None)
    if first is None:
        raise no_documents(source.name, reading)
    _, tokens = estimate_size(files, reading, tokenizer)
    last_file, last_documents = end_of_shard(source, tokenizer, first.start)
    return StreamingDataset(
        name=source.name,
        files=names,
        identity=identities[0],
        reading=reading,
        tokens=tokens,
        first=tuple(first.start),
        last_file=last_file,
        last_documents=last_documents,
        cache=str(cache),
        stamps=stamps,
    )


def with_sample(stream: StreamingDataset, tokenizer: Tokenizer, eval_tokens: int) -> StreamingDataset:
    """Read the start of a new stream: 2% of it, up to `eval_tokens`. If that is all of it, its size is exact."""
    if stream.sample_chars:
        return stream
    chars = BYTES_PER_TOKEN * min(stream.tokens // 50, eval_tokens)
    stream = replace(stream, sample_chars=max(chars, SAMPLE_CHARS) if eval_tokens else PLANNING_CHARS)
    sample = stream._sample(tokenizer)
    return replace(stream, tokens=len(sample.ids) if sample.is_all else max(stream.tokens, len(sample.ids) + 1))


def end_of_shard(source: Input, tokenizer: Tokenizer, split: FileOffset) -> tuple[int, int | None]:
    """The index of the shard's last file, and how many of that file's documents the shard takes."""
    if not source.reading.max_documents:
        return len(source.files) - 1, None
    last = split
    base = 0
    for chunk in read_chunks(source.files, source.reading, tokenizer, split):
        if chunk.start.file != last.file:
            base = chunk.start.document
        last = chunk.start
    return last.file, last.document + 1 - base
