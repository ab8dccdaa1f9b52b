"""Pretraining data: from the data flags to a mix of stored or streamed datasets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from argonne.batch import Batch
from argonne.console import format_count, log, plural, printable, warn
from argonne.data.loader import (
    BatchSource,
    Cursor,
    Dataset,
    Row,
    batched,
    collate_text,
    first_tokens,
    pack_text,
    val_caps,
)
from argonne.data.options import DATA_VERSION, DEFAULT_EVAL_TOKENS, DataOptions, ReadOptions
from argonne.data.readers.base import File, SkipCounter, describe_skips
from argonne.data.readers.documents import no_documents, read_chunks
from argonne.data.readers.sources import find_files, has_validation_split, list_files
from argonne.data.store.base import StoreT
from argonne.data.store.cache import digest_of
from argonne.data.store.duplicates import count_bits, find_duplicates, without_duplicates, without_leaks
from argonne.data.store.overlap import NGRAM, overlapping
from argonne.data.store.tokenize import encode, in_batches, tokenize_text
from argonne.data.store.tokens import MemmapDataset, TokenManifest, TokenStore, is_token_store
from argonne.data.stream import HeldChunks, StreamingDataset, plan_stream
from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.files import load_tokenizer
from argonne.data.tokenizer.train import cached_tokenizer
from argonne.errors import MissingData, UserError
from argonne.files import cache_folder
from argonne.hub import is_dataset

TextDataset = MemmapDataset | StreamingDataset
Inputs = dict[str, list[File] | TokenStore]  # what each source is read from, by its name

_SHOWN_DOCUMENTS, _SHOWN_LINES, _SHOWN_CHARS = 3, 3, 100
_HELD_OUT_SAMPLE = 100_000  # tokens; the hold-out has no exact copies, and is only checked for a gross leak


@dataclass(frozen=True)
class Corpus(BatchSource):
    sources: tuple[TextDataset, ...]
    val_sources: tuple[TextDataset, ...] = ()
    eval_tokens: int = DEFAULT_EVAL_TOKENS
    document_masks: bool = False
    kind: Literal["corpus"] = "corpus"
    duplicates: int = 0  # documents of the stores that repeat an earlier one
    dedup: bool = False  # whether they were dropped
    val_overlap: float | None = None  # the share of --val-data that is also trained on

    @property
    def fingerprint(self) -> str:
        training = [(source.identity, source.held) for source in self.sources]
        validation = [source.identity for source in self.val_sources]
        return digest_of([training, self.shares, validation, self.document_masks])

    @property
    def streaming(self) -> bool:
        return any(isinstance(source, StreamingDataset) for source in self.sources)

    @property
    def val_tokens(self) -> int:
        given = sum(min(source.tokens, self._val_cap) for source in self.val_sources)
        return given or sum(source.held for source in self.sources)

    @property
    def _val_cap(self) -> int:
        return max(1, self.eval_tokens // max(1, len(self.val_sources)))

    def describe(self) -> str:
        about, streamed = ("about ", ", streamed") if self.streaming else ("", "")
        validation = "to validate on" if self.val_sources else "held out"
        lines = [
            f"data: {about}{format_count(self.train_tokens)} tokens to train on{streamed}, "
            f"and {format_count(self.val_tokens)} {validation}"
        ]
        if len(self.sources) > 1:
            for source, share in zip(self.sources, self.shares, strict=True):
                lines.append(f"  {share:.1%} from {source.name} ({format_count(source.train_tokens)})")
        for source in (*self.sources, *self.val_sources):
            if isinstance(source, MemmapDataset) and (skipped := TokenStore(source.folder).manifest.counts.skipped):
                lines.append(f"  {source.name}: {describe_skips(skipped)}")
        return "\n".join(lines + [f"  {line}" for line in self.describe_duplicates()])

    def describe_duplicates(self) -> list[str]:
        lines = []
        if self.duplicates:
            fate = "dropped" if self.dedup else "kept; --dedup drops them"
            lines.append(f"duplicates: {plural(self.duplicates, 'document')}, {fate}")
        if copies := sum(source.copies for source in self.sources if isinstance(source, MemmapDataset)):
            lines.append(f"left out: {format_count(copies)} tokens that are copies of held-out ones")
        if self.val_overlap is not None:
            lines.append(f"{self.val_overlap:.1%} of the validation text is in {self.describe_scan()}")
        return lines

    def describe_scan(self) -> str:
        return f"{'the start of ' if self.streaming else ''}the training text (by {NGRAM}-grams)"

    def preview(self, tokenizer: Tokenizer) -> str:
        """The first lines of each source's first documents, decoded from the tokens that are trained on."""
        lines = []
        for source in self.sources:
            lines.append(f"{source.name} starts:")
            ids = next(source.train_ids(tokenizer))
            ends = np.flatnonzero(ids[:-1] == tokenizer.end_id)[:_SHOWN_DOCUMENTS] + 1
            for number, document in enumerate(np.split(ids, ends)[:_SHOWN_DOCUMENTS], 1):
                text = tokenizer.decode(document[: 4 * _SHOWN_LINES * _SHOWN_CHARS]).strip().splitlines()
                shown = [line if len(line) <= _SHOWN_CHARS else f"{line[:_SHOWN_CHARS]}…" for line in text]
                shown[_SHOWN_LINES:] = ["…"] * (len(shown) > _SHOWN_LINES)
                lines += [f"  {'' if index else number:>2} | {line}" for index, line in enumerate(shown)]
        return printable("\n".join(lines))

    def sequences_per_epoch(self, block_size: int) -> int:
        if self.train_tokens < block_size:
            raise UserError(
                f"there is too little text: {self.train_tokens} tokens to train on, and one sequence takes "
                f"{block_size}. Give more data, or a smaller --block-size."
            )
        return sum(-(-source.train_tokens // block_size) for source in self.sources)

    def steps(
        self, tokenizer: Tokenizer, block_size: int, batch_size: int, seed: int, cursor: Cursor | None
    ) -> Iterator[tuple[list[Row], Cursor]]:
        self.sequences_per_epoch(block_size)  # raises if there is too little text
        yield from super().steps(tokenizer, block_size, batch_size, seed, cursor)

    def sequences(self, tokenizer: Tokenizer, block_size: int, seed: int, cursors: list[Cursor]) -> list[Iterator]:
        """Streams skip copies of any stream's held-out text as they read. Stores excluded theirs when prepared."""
        held: HeldChunks = {}
        for source in self.sources:
            if isinstance(source, StreamingDataset) and self.version > 1:
                held |= {key: max(size, held.get(key, 0)) for key, size in source.held_chunks(tokenizer).items()}
        return [
            source.sequences(tokenizer, block_size, seed, at, *([held] if isinstance(source, StreamingDataset) else []))
            for source, at in zip(self.sources, cursors, strict=True)
        ]

    def collate(self, sequences: list[np.ndarray], block_size: int, end_id: int) -> Batch:
        return collate_text(sequences, block_size, end_id, self.document_masks)

    def val_sequences(self, source: TextDataset, tokenizer: Tokenizer, block_size: int) -> Iterator[np.ndarray]:
        ids = source.val_ids(tokenizer, self._val_cap if self.val_sources else None)
        return pack_text(ids, block_size, tokenizer.end_id)


def prepare_corpus(
    options: DataOptions, tokenizer: Tokenizer | None = None, known: Corpus | None = None, version: int = DATA_VERSION
) -> tuple[Corpus, Tokenizer]:
    """Find and tokenize the data, loading or training a tokenizer if none is given. `known` is a resumed run's."""
    options.check()
    version, cache = known.version if known else version, cache_folder(options.cache_dir)
    options = with_validation_splits(options, known, version)
    previous, previous_val = (known.sources, known.val_sources) if known else ((), ())
    inputs, readings = _text_inputs(options, previous, version)
    val_inputs, val_readings = _text_inputs(options, previous_val, version, validation=True)
    tokenizer = tokenizer or _choose_tokenizer(inputs, readings, options)
    for found in (*inputs.values(), *val_inputs.values()):
        _check_tokenizer(found, tokenizer)

    def tokenized(name: str, found: list[File] | TokenStore, reading: ReadOptions) -> list[File] | TokenStore:
        is_done = isinstance(found, TokenStore) or options.streaming
        return found if is_done else tokenize_text(name, found, reading, tokenizer, cache)  # type: ignore[arg-type]

    def dataset(name: str, found: list[File] | TokenStore, reading: ReadOptions, val_cap: int) -> TextDataset:
        if isinstance(found := tokenized(name, found, reading), TokenStore):
            return found.dataset(name, val_cap)
        return plan_stream(name, found, reading, tokenizer, val_cap, cache, (*previous, *previous_val))

    val_sources = tuple(dataset(name, found, val_readings[name], 0) for name, found in val_inputs.items())
    inputs = {name: tokenized(name, found, readings[name]) for name, found in inputs.items()}
    stores = {name: found for name, found in inputs.items() if isinstance(found, TokenStore)}
    duplicates = 0
    if version > 1 or options.dedup:
        duplicates = count_bits(repeats := find_duplicates(list(stores.values()), cache))
        inputs |= without_duplicates(stores, repeats, cache) if options.dedup and duplicates else {}

    sizes = [found.manifest.counts.tokens if isinstance(found, TokenStore) else 1 for found in inputs.values()]
    weights = tuple(map(float, options.mix or sizes)) if len(inputs) > 1 else (1.0,)
    eval_tokens = options.eval_tokens or DEFAULT_EVAL_TOKENS
    caps = val_caps(weights, 0 if val_inputs else eval_tokens, known)
    pairs = zip(inputs.items(), caps, strict=True)
    sources = {name: dataset(name, found, readings[name], cap) for (name, found), cap in pairs}
    if duplicates and not options.dedup and not val_inputs:
        stored = [source for source in sources.values() if isinstance(source, MemmapDataset)]
        sources |= {source.name: source for source in without_leaks(stored, cache)}
    if short := [name for name, source in sources.items() if source.tokens <= source.held or not source.train_tokens]:
        raise UserError(f"there is too little text in {short[0]} to train on, beside its hold-out. Give more data.")
    masks, kept = bool(options.document_masks), known.val_caps if known else ()
    corpus = Corpus(tuple(sources.values()), weights, val_sources, eval_tokens, masks, version=version, val_caps=kept)
    corpus = replace(corpus, duplicates=duplicates, dedup=bool(options.dedup))
    if known and previous and len(previous_val) == len(val_sources):  # else it is a branch with other data
        return replace(corpus, duplicates=known.duplicates, val_overlap=known.val_overlap), tokenizer
    return replace(corpus, val_overlap=_check_new_corpus(corpus, tokenizer, cache)), tokenizer


def with_validation_splits(options: DataOptions, known: BatchSource | None, version: int) -> DataOptions:
    """Without --val-data, if every --data item is a folder with a validation split, those are the validation data."""
    if options.val_data or version == 1:
        return options
    items = options.data or ()
    found = known.val_sources if known else all(not is_token_store(at) and has_validation_split(at) for at in items)
    return replace(options, val_data=options.data) if found else options


def _check_new_corpus(corpus: Corpus, tokenizer: Tokenizer, cache: Path) -> float | None:
    """Warn of data that is mostly skipped, and of validation text that leaks. Returns the overlap of --val-data."""
    for source in corpus.sources:
        if isinstance(source, MemmapDataset):
            counts = TokenStore(source.folder).manifest.counts
            if sum(counts.skipped.values()) > counts.documents:
                warn(f"most of {source.name} is not trained on ({describe_skips(counts.skipped)}). Check its column.")
    if corpus.streaming and not corpus.val_sources:
        return None
    first = corpus._val_cap if corpus.val_sources else None
    ids = (part for source in corpus.val_sources or corpus.sources for part in source.val_ids(tokenizer, first))
    texts = [np.concatenate(list(ids))] if first else list(first_tokens(ids, _HELD_OUT_SAMPLE))
    share = float(np.concatenate(overlapping(texts, corpus.sources, tokenizer, cache, sample=not first)).mean())
    if share > 0.5:
        fix = "Give --val-data other text" if first else "Remove near-duplicates, or give --val-data"
        warn(f"{share:.0%} of the validation text is in {corpus.describe_scan()}, so its loss will be too low. {fix}.")
    return share if first else None


def scoring_batches(options: DataOptions, tokenizer: Tokenizer, block_size: int, batch_size: int) -> Iterator[Batch]:
    """Batches of all of --data in order, or of its first --eval-tokens. No token store is written."""
    options.check()
    inputs, readings = _text_inputs(options, (), DATA_VERSION)
    ids = (part for name, found in inputs.items() for part in _read_in_order(name, found, readings[name], tokenizer))
    chosen = first_tokens(ids, options.eval_tokens) if options.eval_tokens else ids
    groups = batched(pack_text(chosen, block_size, tokenizer.end_id), batch_size)
    return (collate_text(group, block_size, tokenizer.end_id, bool(options.document_masks)) for group in groups)


def find_inputs(
    options: DataOptions,
    previous: Sequence[Dataset],
    cls: type[StoreT],
    matches: Callable,
    version: int,
    validation: bool,
) -> tuple[dict[str, list[File] | StoreT], dict[str, ReadOptions]]:
    """Each source's files or store, and how to read it. The items make one source, unless they are mixed or are stores.

    A resumed run's store in `previous` stands in for files that are gone or on the Hub, if its manifest `matches`.
    """
    items = (options.val_data if validation else options.data) or ()
    split = None if version == 1 else "validation" if validation else "train"
    stores = [item for item in items if is_token_store(item)]
    if stores and len(stores) < len(items) and not options.mix:
        raise UserError(
            f"{stores[0]} is a token store, and is given together with files. Give each a weight with --mix."
        )
    groups = [[item] for item in items] if options.mix or stores or not items else [items]
    names = [group[0] if len(group) == 1 else f"{group[0]} and {len(group) - 1} more" for group in groups]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{repeated[0]} is given twice. Give it once, with the sum of its weights in --mix.")
    inputs: dict[str, list[File] | StoreT] = {}
    readings: dict[str, ReadOptions] = {}
    for index, (name, group) in enumerate(zip(names, groups, strict=True)):
        reading = ReadOptions.of(options, index, version)
        readings[name] = reading.whole if validation else reading
        before = previous[index] if len(previous) == len(groups) else None
        folder = getattr(before, "folder", None)  # a stream has none
        store = (
            cls.reopen(folder, cache_folder(options.cache_dir), partial(matches, readings[name])) if folder else None
        )
        inputs[name] = (
            cls.verified(name) if name in stores else _find_source(name, group, options.streaming, split, before, store)
        )
    return inputs, readings


def _find_source(
    name: str,
    items: Sequence[str],
    streaming: bool | None,
    split: str | None,
    previous: Dataset | None,
    store: StoreT | None,
) -> list[File] | StoreT:
    if previous and previous.name == name and len(items) == 1 and is_dataset(name):
        if store:
            return store
        if isinstance(previous, StreamingDataset) and streaming and "://" in previous.files[0]:
            return previous.open_files()  # the same commit, even if the branch has moved
    try:
        if streaming and any(map(is_dataset, items)):
            return [
                file for item in items for file in (list_files(item) if is_dataset(item) else find_files([item], split))
            ]
        return [*find_files(items, split)]
    except MissingData:
        if store is None:
            raise
        log(f"{name} was not found: resuming from its tokenized copy, {store.folder}")
        return store


def _text_inputs(
    options: DataOptions, previous: Sequence[TextDataset], version: int, validation: bool = False
) -> tuple[Inputs, dict[str, ReadOptions]]:
    def matches(reading: ReadOptions, manifest: TokenManifest) -> bool:
        return manifest.reading == reading.selection

    inputs, readings = find_inputs(options, previous, TokenStore, matches, version, validation)
    for name, found in inputs.items():
        if isinstance(found, TokenStore) and readings[name].is_shard and not matches(readings[name], found.manifest):
            raise UserError(
                f"{name} is already tokenized. Give --skip-documents and --max-documents to `prepare`, "
                "or give the original files."
            )
    return inputs, readings


def _choose_tokenizer(inputs: Inputs, readings: dict[str, ReadOptions], options: DataOptions) -> Tokenizer:
    """Use --tokenizer, else the first token store's, else train a new one."""
    stores = [found for found in inputs.values() if isinstance(found, TokenStore)]
    if not options.tokenizer and not stores:
        files = {name: found for name, found in inputs.items() if isinstance(found, list)}
        return cached_tokenizer(files, readings, options)
    tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else stores[0].tokenizer()
    if options.vocab_size not in (None, tokenizer.vocab_size):
        if options.tokenizer:
            raise UserError(
                f"--vocab-size is {options.vocab_size}, but {options.tokenizer} has {tokenizer.vocab_size} tokens. "
                "Drop --vocab-size, which is for a new tokenizer."
            )
        warn(
            f"the token store's tokenizer has {tokenizer.vocab_size} tokens, and the preset or --vocab-size asks for "
            f"{options.vocab_size}. The store's is used. For one of that size, give `prepare` the same flag."
        )
    return tokenizer


def _check_tokenizer(found: list[File] | TokenStore, tokenizer: Tokenizer) -> None:
    if isinstance(found, TokenStore) and found.manifest.tokenizer != tokenizer.fingerprint:
        raise UserError(
            f"the store {found.folder} was made with another tokenizer than this run's. "
            "Give the files instead, or `prepare` them with the run's --tokenizer."
        )


def _read_in_order(
    name: str, found: list[File] | TokenStore, reading: ReadOptions, tokenizer: Tokenizer
) -> Iterator[np.ndarray]:
    _check_tokenizer(found, tokenizer)
    if isinstance(found, TokenStore):
        yield from found.read_in_order()
        return
    skips, is_empty = SkipCounter(reading.skip_bad_rows), True
    for batch, _ in in_batches(read_chunks(found, reading, tokenizer, skips=skips)):
        is_empty = False
        yield encode(batch, tokenizer).ids
    if is_empty:
        raise no_documents(name, reading)
    if skips.by_reason:
        log(f"{name}: {describe_skips(skips.by_reason)}")
