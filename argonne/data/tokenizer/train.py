"""Training a byte-level BPE tokenizer on a bounded sample of the training text."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Literal

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from argonne.console import format_bytes, log
from argonne.data.options import DATA_VERSION, DataOptions, ReadOptions
from argonne.data.readers.base import File, SkipCounter, format_of, stored_size
from argonne.data.readers.documents import CHUNK_CHARS, OVERLAP_CHARS, Chunk, FileOffset, no_documents, read_chunks
from argonne.data.readers.json import has_lines
from argonne.data.readers.text import open_text
from argonne.data.store.base import FORMAT, read_versioned, write_versioned
from argonne.data.store.cache import (
    digest_of,
    fingerprint_files,
    fingerprint_quickly,
    load_or_build,
    require_unchanged,
    stamps_of,
)
from argonne.data.store.inputs import Input
from argonne.data.store.tokenize import MAX_SAMPLED_FILES, estimate_size, evenly_spaced, in_batches
from argonne.data.store.tokens import MAX_VAL_SHARE, ValSelector
from argonne.data.tokenizer import Tokenizer
from argonne.files import cache_folder

SAMPLE_CHARS = 48_000_000

SPECIAL_TOKENS = ("<|start_of_text|>", "<pad>", "<|end_of_text|>", "<unk>", "<mask>")

# Qwen 3.5's words, which llama.cpp knows. GPT-2's would cut a word at each combining mark, such as a Hindi vowel.
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)

_WORD_CHARS = 256

HeldOut = Literal["nothing", "passages", "start"]  # part of the cache key; "passages" are ValSelector's chunks

READ_WHOLE_BYTES = 128_000_000  # larger data is sampled at a few points, which may include validation text

_SAMPLE_POINTS = 256
_MAX_REMOTE_FILES = 16


def cached_tokenizer(sources: Sequence[Input], options: DataOptions) -> Tokenizer:
    """Return the cached tokenizer for these sources and options, training it first if there is none."""
    cache, weights = cache_folder(options.cache_dir), options.mix or (1.0,)
    held_out: HeldOut = "nothing" if options.val_data else "start" if options.streaming else "passages"
    fingerprint = fingerprint_quickly if options.streaming else fingerprint_files
    stamps = stamps_of(file for source in sources for file in source.files)
    contents = [fingerprint(source.files, cache) for source in sources]
    key = digest_of(
        [FORMAT, contents, [source.reading.key for source in sources], weights, held_out, options.vocab_size]
    )
    path = cache / "tokenizers" / f"{key[:24]}.json"

    def train() -> None:
        texts, total = [], 0
        for source, weight in zip(sources, weights, strict=True):
            sample, chars = sample_text(
                source.files, source.reading, held_out, int(SAMPLE_CHARS * weight / sum(weights))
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


def sample_text(files: Sequence[File], reading: ReadOptions, held_out: HeldOut, chars: int) -> tuple[list[str], int]:
    """Return a sample of at most about `chars` characters, and the number of characters in all the files."""
    is_local = isinstance(files[0], Path)
    chosen = evenly_spaced(files, MAX_SAMPLED_FILES if is_local else _MAX_REMOTE_FILES)
    sizes = [stored_size(file) for file in chosen]
    if reading.is_shard or sum(sizes) * len(files) / len(chosen) <= READ_WHOLE_BYTES:
        return _sample_all(read_chunks(files, reading, None), held_out, chars)
    texts: list[str] = []
    for file, size in zip(chosen, sizes, strict=True):
        share = size / sum(sizes)
        points = round(_SAMPLE_POINTS * share) if is_local else 1
        texts += _sample_file(file, reading, int(chars * share), points)
    total, _ = estimate_size(files, reading, None)
    return texts, total


def _sample_all(chunks: Iterable[Chunk], held_out: HeldOut, chars: int) -> tuple[list[str], int]:
    """Read everything but the validation text, dropping every other chunk whenever the sample grows too large."""
    selector = ValSelector()
    texts = []
    size = count = 0
    stride = 1
    for chunk in chunks:
        if selector.select(chunk.size) and held_out == "passages":
            continue
        if count % stride == 0:
            texts.append(_text(chunk))
            size += chunk.size
        count += 1
        if size > chars and len(texts) > 1:
            texts = texts[::2]
            stride *= 2
            size = sum(map(len, texts))
    margin = 2 * size // MAX_VAL_SHARE  # generous, since the validation split is measured in tokens, not yet known
    if held_out == "start":
        texts = _between(texts, margin, size)
    elif held_out == "passages" and not selector.is_enough:
        texts = _between(texts, 0, size - margin)
    return texts, selector.seen


def _between(texts: list[str], start: int, stop: int) -> list[str]:
    """Keep the characters from `start` to `stop`, counted across the texts."""
    starts = accumulate(map(len, texts), initial=0)
    return [text[max(0, start - at) : max(0, stop - at)] for text, at in zip(texts, starts, strict=False)]


def _sample_file(file: File, reading: ReadOptions, chars: int, points: int) -> Iterator[str]:
    """Read about `chars` characters in all, from evenly spaced points of one file."""
    offsets = [0]
    if points > 1:
        length = _seekable_length(file, reading)
        offsets = sorted({point * length // points for point in range(points)})
    quota = chars // len(offsets) + 1
    for offset in offsets:
        lenient = replace(reading, skip_bad_rows=reading.skip_bad_rows or offset > 0)  # it may start mid-line
        chunks = read_chunks([file], lenient, None, FileOffset(offset=offset))
        for batch, _ in in_batches(chunks, quota):
            yield from _between([_text(chunk) for chunk in batch], 0, quota)
            break


def _seekable_length(file: File, reading: ReadOptions) -> int:
    """The range of offsets at which reading can start: a table's rows, a plain file's bytes, or else 0."""
    file_format = format_of(file, reading.format)
    if file_format in ("arrow", "parquet"):
        from argonne.data.readers.arrow import count_rows

        return count_rows(file, file_format)
    if file_format in ("text", "json", "jsonl"):
        with open_text(file, SkipCounter(quiet=True), reading) as source:
            if source.expansion() == 1 and (file_format == "text" or has_lines(source)):
                return stored_size(file)
    return 0


def _text(chunk: Chunk) -> str:
    return str(chunk.content)[OVERLAP_CHARS * chunk.start.inside :]
