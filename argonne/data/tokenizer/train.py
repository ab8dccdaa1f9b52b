"""Training a byte-level BPE tokenizer on a bounded sample of the training text."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, pairwise
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from argonne.console import format_bytes, log
from argonne.data.loader import batched
from argonne.data.options import DATA_VERSION, DataOptions, ReadOptions
from argonne.data.readers.base import File, format_of, stored_size
from argonne.data.readers.documents import (
    CHUNK_CHARS,
    OVERLAP_CHARS,
    Chunk,
    FileOffset,
    no_documents,
    read_chunks,
    seekable_length,
)
from argonne.data.store.base import FORMAT, read_versioned, write_versioned
from argonne.data.store.cache import (
    digest_of,
    fingerprint_files,
    fingerprint_quickly,
    load_or_build,
    require_unchanged,
    stamps_of,
)
from argonne.data.store.holdout import Holdout, choose_holdout, hash_text
from argonne.data.store.inputs import Input
from argonne.data.store.passages import PASSAGE, describe_passage, find_cuts
from argonne.data.store.tokenize import MAX_SAMPLED_FILES, estimate_size, evenly_spaced, in_batches
from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.migrations import Places, between, released_places, sample_around
from argonne.data.tokenizer.patterns import WORD_PATTERN
from argonne.files import cache_folder

SAMPLE_CHARS = 48_000_000

SPECIAL_TOKENS = ("<|start_of_text|>", "<pad>", "<|end_of_text|>", "<unk>", "<mask>")

_WORD_CHARS = 256

READ_WHOLE_BYTES = 128_000_000  # larger data is sampled at a few points

_HEAD_CHARS = 1 << 22
_SURELY_TRAINED = 1 << 61  # an eighth of the hashes lie below it, and a large corpus holds out at most about 5%
_SAMPLE_POINTS = 256
_MAX_REMOTE_FILES = 16


def cached_tokenizer(sources: Sequence[Input], val_sources: Sequence[Input], options: DataOptions) -> Tokenizer:
    """Return the cached tokenizer for these sources and options, training it first if there is none."""
    cache = cache_folder(options.cache_dir)
    weights = options.mix or (1.0,)
    fingerprint = fingerprint_quickly if options.streaming else fingerprint_files
    stamps = stamps_of(file for source in sources for file in source.files)
    contents = [fingerprint(source.files, cache) for source in sources]
    is_released = sources[0].reading.version < 3
    places = released_places(options)
    held_out = (
        places
        if is_released
        else [(fingerprint(one.files, cache), one.reading.key) for one in val_sources if one.files]
    )
    key = digest_of(
        [FORMAT, contents, [source.reading.key for source in sources], weights, held_out, options.vocab_size]
    )
    path = cache / "tokenizers" / f"{key[:24]}.json"

    def train() -> None:
        holdout = places if is_released else _widest_holdout(sources, val_sources)
        texts = []
        total = 0
        for source, weight in zip(sources, weights, strict=True):
            sample, chars = sample_text(
                source.files, source.reading, holdout, int(SAMPLE_CHARS * weight / sum(weights))
            )
            if not chars:
                raise no_documents(source.name, source.reading)
            texts += sample
            total += chars
        require_unchanged(stamps)
        vocab_size = options.vocab_size or auto_vocab_size(total)
        log(f"training a tokenizer of {vocab_size:,} tokens on {format_bytes(sum(map(len, texts)))} of text")
        tokenizer = train_tokenizer(texts, vocab_size, sources[0].reading.version)
        if tokenizer.vocab_size < vocab_size:
            log(f"the text is enough for a vocabulary of only {tokenizer.vocab_size:,} tokens")
        write_versioned(path, tokenizer)

    return load_or_build(path, lambda path: read_versioned(path, Tokenizer), train)


def auto_vocab_size(text_bytes: int) -> int:
    """A power of two that grows with the text's square root: 1,024 for 1 MB, 8,192 for 100 MB, 32,768 over 512 MB."""
    doublings = round(math.log2(max(1, text_bytes) / 1e6) / 2)
    return int(min(32_768, max(512, 1024 * 2.0**doublings)))


def train_tokenizer(texts: Iterable[str], vocab_size: int, version: int = DATA_VERSION) -> Tokenizer:
    """Train a BPE. It has fewer than `vocab_size` tokens if the texts run out of pairs that occur twice."""
    backend = tokenizers.Tokenizer(models.BPE())
    words = pre_tokenizers.Split(tokenizers.Regex(WORD_PATTERN), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=version < 3)  # GPT-2's words, before that
    backend.pre_tokenizer = as_bytes if version < 3 else pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_split_huge_words(texts), trainer)
    return Tokenizer(backend.to_str(), SPECIAL_TOKENS.index("<|end_of_text|>"), pad_id=SPECIAL_TOKENS.index("<pad>"))


def _split_huge_words(texts: Iterable[str]) -> Iterator[str]:
    """Split oversized chunks, which have no word boundaries. BPE training is quadratic in a word's length."""
    for text in texts:
        if len(text) > 2 * CHUNK_CHARS:
            yield from (text[start : start + _WORD_CHARS] for start in range(0, len(text), _WORD_CHARS))
        else:
            yield text


def _widest_holdout(sources: Sequence[Input], val_sources: Sequence[Input]) -> Holdout:
    """A hold-out that includes the run's own, which is chosen once there are tokens."""

    def head(source: Input, chars: int) -> tuple[list[Chunk], Chunk | None]:
        return next(in_batches(read_chunks(source.files, source.reading, None), chars), ([], None))

    def table(chunks: list[Chunk], size: int) -> np.ndarray:
        return np.array(list(map(describe_passage, _passages(chunks, size))), PASSAGE)

    if val_sources:
        holdout = Holdout()
        for source in val_sources:
            holdout = holdout.leaving_out(table(head(source, SAMPLE_CHARS)[0], holdout.passage_bytes)["hash"])
        return holdout
    heads = [head(source, _HEAD_CHARS) for source in sources]
    holdout = choose_holdout(lambda size: [table(chunks, size) for chunks, _ in heads], eval_tokens=_HEAD_CHARS)
    if any(following for _, following in heads):
        return replace(holdout, threshold=max(holdout.threshold, _SURELY_TRAINED))
    return holdout


def _passages(chunks: Iterable[Chunk], size: int) -> Iterator[bytes]:
    """The passages that end in these chunks."""
    rest = b""
    for chunk in chunks:
        text = rest + _text(chunk).encode()
        bounds = [0, *find_cuts(text, 0, len(text), size)]
        if chunk.last:
            bounds.append(len(text))
        yield from (text[start:end] for start, end in pairwise(bounds))
        rest = text[bounds[-1] :]


def _trained_texts(chunks: Iterable[Chunk], holdout: Holdout | Places) -> Iterator[str]:
    if not isinstance(holdout, Holdout):
        yield from map(_text, chunks)
        return
    for texts in batched(_passages(chunks, holdout.passage_bytes), 256):
        is_trained = holdout.trains_on(np.fromiter(map(hash_text, texts), np.uint64))
        yield from (text.decode(errors="ignore") for text in compress(texts, is_trained))


def sample_text(
    files: Sequence[File], reading: ReadOptions, holdout: Holdout | Places, chars: int
) -> tuple[list[str], int]:
    """Return a sample of at most about `chars` characters, and the number of characters in all the files."""
    is_local = isinstance(files[0], Path)
    chosen = evenly_spaced(files, MAX_SAMPLED_FILES if is_local else _MAX_REMOTE_FILES)
    sizes = [stored_size(file) for file in chosen]
    texts: list[str] = []
    if reading.is_shard or sum(sizes) * len(files) / len(chosen) <= READ_WHOLE_BYTES:
        chunks = read_chunks(files, reading, None)
        if not isinstance(holdout, Holdout):
            return sample_around(holdout, map(_text, chunks), partial(_thinned, chars=chars))
        texts = _thinned(_trained_texts(chunks, holdout), chars)
    else:
        for file, size in zip(chosen, sizes, strict=True):
            share = size / sum(sizes)
            points = round(_SAMPLE_POINTS * share) if is_local else 1
            texts += _sample_file(file, reading, holdout, int(chars * share), points)
    total, _ = estimate_size(files, reading, None)
    return texts, total


def _thinned(texts: Iterable[str], chars: int) -> list[str]:
    """Read all the texts, dropping every other one whenever the sample grows too large."""
    sample = []
    size = 0
    stride = 1
    for count, text in enumerate(texts):
        if count % stride == 0:
            sample.append(text)
            size += len(text)
        if size > chars and len(sample) > 1:
            sample = sample[::2]
            stride *= 2
            size = sum(map(len, sample))
    return sample


def _sample_file(file: File, reading: ReadOptions, holdout: Holdout | Places, chars: int, points: int) -> Iterator[str]:
    """Read about `chars` characters in all, from evenly spaced points of one file."""
    offsets = [0]
    if points > 1 and format_of(file, reading.format) not in ("csv", "tsv"):  # a line may lie inside a cell
        length = seekable_length(file, reading)
        offsets = sorted({point * length // points for point in range(points)})
    quota = chars // len(offsets) + 1
    for offset in offsets:
        lenient = replace(reading, skip_bad_rows=reading.skip_bad_rows or offset > 0)  # it may start mid-line
        chunks = read_chunks([file], lenient, None, FileOffset(offset=offset))
        for batch, _ in in_batches(chunks, quota):
            yield from between(list(_trained_texts(batch, holdout)), 0, quota)
            break


def _text(chunk: Chunk) -> str:
    return str(chunk.content)[OVERLAP_CHARS * chunk.start.inside :]
