"""Files of token ids that other tools wrote: nanoGPT's, llm.c's, Megatron's, datatrove's and NumPy's."""

import io
import math
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from argonne.data.options import TOKEN_FORMATS, ReadOptions
from argonne.data.readers.base import File, damaged, format_of, open_raw, suffix_of
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError

BLOCK_TOKENS = 1 << 16  # a longer document is read in pieces
SUFFIXES = (".bin", ".ds", ".npy")

_LLMC = {struct.pack("<i", 20240520): "<u2", struct.pack("<i", 20240801): "<u4"}  # by its magic number
_LLMC_HEADER_BYTES = 1024
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # the magic, version, type of ids, sequences and documents
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_HEAD_BYTES = 1 << 14
_LARGEST_VOCABULARY = 1 << 19


@dataclass(frozen=True)
class Layout:
    dtype: str
    tokens: int
    offset: int = 0  # the bytes of its header

    def position(self, token: int) -> int:
        return self.offset + token * np.dtype(self.dtype).itemsize


def is_token_file(file: File, reading: ReadOptions) -> bool:
    """Whether --format, the suffix or the magic number says so. Tables and text may share a run with token files."""
    if reading.version < 3 or not isinstance(file, Path) or format_of(file, reading.format) != "text":
        return False
    if reading.format == "text" or suffix_of(file) == ".txt":
        return False
    head = _read(file, 0, _HEAD_BYTES)
    is_binary = re.search(rb"[\0-\x08]", head) is not None  # as every id below 2,304 is
    is_said = reading.format in TOKEN_FORMATS or suffix_of(file) in SUFFIXES
    return is_binary and (is_said or head.startswith((npy.MAGIC_PREFIX, *_LLMC))) and not is_side_file(file)


def is_side_file(file: Path) -> bool:
    is_index = file.suffix == ".idx" and file.with_suffix(".bin").exists()
    return is_index or file.name.endswith((".ds.index", ".ds.metadata", ".ds.loss", "meta.pkl"))


def refuse_token_files(files: Sequence[File], reading: ReadOptions) -> None:
    """A new tokenizer can't be the one that made them."""
    for file in files:
        if is_token_file(file, reading):
            raise UserError(
                f"{file} holds token ids. Give --tokenizer the one that made them, or name the text's files."
            )


def read_token_file(
    file: Path, reading: ReadOptions, tokenizer: Tokenizer, start: int
) -> Iterator[tuple[np.ndarray, int, bool]]:
    """Yield each document from token `start` on, or a long one's pieces, as (ids, position, whether it ends there)."""
    layout = layout_of(file, reading, tokenizer)
    while start < layout.tokens:
        stop = min(start + BLOCK_TOKENS, layout.tokens)
        size = layout.position(stop) - layout.position(start)
        content = _read(file, layout.position(start), size)
        if len(content) < size:
            raise damaged(file, "it shrank while it was being read")
        ids = np.frombuffer(content, layout.dtype)
        if not 0 <= ids.min() <= ids.max() < tokenizer.vocab_size:
            raise UserError(
                f"{file} has ids from {ids.min()} to {ids.max()}, outside the vocabulary of {tokenizer.vocab_size}. "
                f"Give --tokenizer the tokenizer that made them, or name their --format if it isn't {ids.dtype}."
            )
        if len(ids) == BLOCK_TOKENS and not ids.any():  # nanoGPT allots the whole file before it fills it
            raise UserError(f"{file} has {len(ids):,} zeros at id {start:,}. Let the script that writes it finish.")
        ends = np.flatnonzero(ids == tokenizer.end_id) + 1
        ends = ends[start + ends > 1]  # llm.c's files begin with an end token, which is no document
        *documents, rest = np.split(ids.astype(np.uint32), ends)
        for document in documents:
            yield document, start, True
            start += len(document)
        if not documents:  # else the next block begins with the rest, so that equal documents have equal pieces
            yield rest, start, stop == layout.tokens
            start = stop


def layout_of(file: Path, reading: ReadOptions, tokenizer: Tokenizer) -> Layout:
    """Where a file's ids are, by its header or its side files. Without those, --format or the ids say their width."""
    if file.suffix.lower() != suffix_of(file):
        raise UserError(f"{file} is compressed, and token files are read in place. Unpack it.")
    head = _read(file, 0, _HEAD_BYTES)
    size = file.stat().st_size
    index = file.with_suffix(".idx")
    try:
        if head.startswith(npy.MAGIC_PREFIX):
            layout = _numpy_layout(file, head)
        elif head[:4] in _LLMC:
            _, _, tokens = struct.unpack_from("<3i", head)
            layout = Layout(_LLMC[head[:4]], tokens, _LLMC_HEADER_BYTES)
        elif _read(index, 0, 7) == b"MMIDIDX":
            layout = _megatron_layout(index)
        else:
            layout = _bare_layout(file, head, reading, tokenizer)
    except UserError:
        raise
    except (struct.error, ValueError, KeyError) as error:
        raise damaged(file, f"its header or index can't be read: {error}") from error
    if layout.position(layout.tokens) != size:
        raise damaged(file, f"it has {size:,} bytes, and {layout.tokens:,} ids take {layout.position(layout.tokens):,}")
    return layout


def _numpy_layout(file: Path, head: bytes) -> Layout:
    stream = io.BytesIO(head)
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream)
    if dtype.kind not in "iu" or is_fortran:
        raise UserError(f"{file} holds {dtype} of shape {shape}, but token ids are integers in C order. Save them so.")
    if len(shape) == 2 and shape[1] > 1:
        before, last = np.load(file, mmap_mode="r")[:1000, -2:].T
        if np.mean(before == last) > 0.1:
            raise UserError(f"{file} has padded rows. Save them as a table's input_ids, whose padding is dropped.")
    return Layout(dtype.str, math.prod(shape), stream.tell())


def _megatron_layout(index: Path) -> Layout:
    """After its header, the index has each sequence's length as an int32, and then its position as an int64."""
    _, _, code, sequences, _ = _MEGATRON_HEADER.unpack(_read(index, 0, _MEGATRON_HEADER.size))
    lengths = np.memmap(index, "<i4", "r", _MEGATRON_HEADER.size, sequences)
    return Layout(_MEGATRON_TYPES[code], int(lengths.sum(dtype=np.int64)))


def _bare_layout(file: Path, head: bytes, reading: ReadOptions, tokenizer: Tokenizer) -> Layout:
    """datatrove's metadata has a line of `TOKENIZER|WIDTH`, and one with the number of ids."""
    if Path(f"{file}.loss").exists() and not reading.format:
        raise UserError(
            f"{file} has a loss mask, and pretraining scores every token. --format tokens ignores the mask."
        )
    metadata = _read(Path(f"{file}.metadata"), 0, _HEAD_BYTES)
    if stated := re.search(rb"\|([24])\s+(\d+)", metadata):
        return Layout(f"<u{int(stated[1])}", int(stated[2]))
    width = _width_of(file, head, reading, tokenizer)
    return Layout(f"<u{width}", -(-file.stat().st_size // width))


def _width_of(file: Path, head: bytes, reading: ReadOptions, tokenizer: Tokenizer) -> int:
    """The bytes of an id. Two ids that are read as one make a number beyond any vocabulary."""
    if reading.format in ("uint16", "uint32"):
        return np.dtype(reading.format).itemsize
    for width in (8, 4):
        if 0 < np.frombuffer(head, f"<u{width}", len(head) // width).max(initial=0) < _LARGEST_VOCABULARY:
            return width
    if tokenizer.vocab_size > 1 << 16:
        raise UserError(
            f"the width of the ids in {file} can't be told: they look like uint16, which can't hold the "
            f"{tokenizer.vocab_size:,} tokens of this tokenizer. Check --tokenizer, or pass --format uint16."
        )
    return 2


def _read(file: Path, offset: int, size: int) -> bytes:
    """A file that isn't there has no bytes."""
    if not file.is_file():
        return b""
    with open_raw(file) as raw:
        raw.seek(offset)
        return raw.read(size)
