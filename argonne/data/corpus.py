"""Pretraining data: from the data flags to a mix of stored or streamed datasets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from argonne.batch import Batch
from argonne.console import format_count, log, plural, printable, warn
from argonne.data.loader import BatchSource, Cursor, Rows, batched, collate_text, first_tokens, pack_text, val_caps
from argonne.data.migrations import without_leaks
from argonne.data.options import BYTES_PER_TOKEN, DATA_VERSION, DEFAULT_EVAL_TOKENS, DataOptions, ReadOptions
from argonne.data.readers.base import SkipCounter, describe_skips
from argonne.data.readers.documents import no_documents, read_chunks, with_column
from argonne.data.readers.token_files import refuse_token_files
from argonne.data.scored_text import tokens_within
from argonne.data.store.cache import digest_of
from argonne.data.store.dataset import MemmapDataset, dataset_of
from argonne.data.store.duplicates import count_duplicates, without_duplicates
from argonne.data.store.executors import Executor
from argonne.data.store.inputs import Input, find_inputs, with_validation_splits
from argonne.data.store.overlap import NGRAM, overlapping
from argonne.data.store.shards import tokenize_text
from argonne.data.store.tokenize import encode_all
from argonne.data.store.tokens import TokenManifest, TokenStore
from argonne.data.stream import HeldChunks, StreamingDataset, TextDataset, plan_stream
from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.files import load_tokenizer
from argonne.data.tokenizer.settings import for_documents
from argonne.data.tokenizer.train import cached_tokenizer
from argonne.errors import UserError
from argonne.files import cache_folder

TextInput = Input[TokenStore]

_SHOWN_DOCUMENTS = 3
_SHOWN_LINES = 3
_SHOWN_CHARS = 100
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
    val_lengths: dict[str, int] = field(
        default_factory=dict
    )  # the first tokens that are scored of each --val-data item

    @property
    def fingerprint(self) -> str:
        training = [(source.identity, source.held) for source in self.sources]
        validation = [source.identity for source in self.val_sources]
        return digest_of([training, self.shares, validation, self.document_masks])

    @property
    def streaming(self) -> bool:
        return len(stored(self.sources)) < len(self.sources)

    @property
    def val_tokens(self) -> int:
        if self.val_sources:
            return sum(min(source.tokens, self.val_lengths[source.name]) for source in self.val_sources)
        return sum(source.held for source in self.sources)

    def describe(self) -> str:
        training = f"{format_count(self.train_tokens)} tokens to train on"
        if self.streaming:
            training = f"about {training}, streamed"
        validation = "to validate on" if self.val_sources else "held out"
        lines = [f"data: {training}, and {format_count(self.val_tokens)} {validation}"]
        if len(self.sources) > 1:
            for source, share in zip(self.sources, self.shares, strict=True):
                lines.append(f"{share:.1%} from {source.name} ({format_count(source.train_tokens)})")
        for source in stored(self.sources + self.val_sources):
            if skipped := source.store.manifest.counts.skipped:
                lines.append(f"{source.name}: {describe_skips(skipped)}")
        return "\n  ".join(lines + self.describe_duplicates())

    def describe_duplicates(self) -> list[str]:
        lines = []
        if self.duplicates:
            fate = "dropped" if self.dedup else "kept; --dedup drops them"
            lines.append(f"duplicates: {plural(self.duplicates, 'document')}, {fate}")
        if copies := sum(source.copies for source in stored(self.sources)):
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
                if len(shown) > _SHOWN_LINES:
                    shown[_SHOWN_LINES:] = ["…"]
                lines.append(f"{number:>4} | " + "\n     | ".join(shown))
        return printable("\n".join(lines))

    def sequences_per_epoch(self, block_size: int) -> int:
        if self.train_tokens < block_size:
            raise UserError(
                f"there is too little text: {self.train_tokens} tokens to train on, and one sequence takes "
                f"{block_size}. Give more data, or a smaller --block-size."
            )
        return sum(-(-source.train_tokens // block_size) for source in self.sources)

    def sequences(self, tokenizer: Tokenizer, block_size: int, seed: int, cursors: list[Cursor]) -> list[Rows]:
        """Streams skip copies of any stream's held-out text as they read. Stores excluded theirs when prepared."""
        self.sequences_per_epoch(block_size)  # raises if there is too little text
        held = HeldChunks()  # the streams share it, and it is complete before any of them is read
        sequences = []
        for source, cursor in zip(self.sources, cursors, strict=True):
            if isinstance(source, StreamingDataset) and self.version > 1:
                held |= source.held_chunks(tokenizer)
                sequences.append(source.sequences(tokenizer, block_size, seed, cursor, held))
            else:
                sequences.append(source.sequences(tokenizer, block_size, seed, cursor))
        return sequences

    def collate(self, sequences: list[np.ndarray], block_size: int, end_id: int) -> Batch:
        return collate_text(sequences, block_size, end_id, self.document_masks)

    def val_sequences(self, source: TextDataset, tokenizer: Tokenizer, block_size: int) -> Iterator[np.ndarray]:
        return pack_text(source.val_ids(tokenizer, self.val_lengths.get(source.name)), block_size, tokenizer.end_id)


def stored(sources: Sequence[TextDataset]) -> list[MemmapDataset]:
    """Those of the sources that are not streamed."""
    return [source for source in sources if isinstance(source, MemmapDataset)]


def prepare_corpus(
    options: DataOptions,
    tokenizer: Tokenizer | None = None,
    known: Corpus | None = None,
    version: int = DATA_VERSION,
    executor: Executor | None = None,
) -> tuple[Corpus, Tokenizer]:
    """Find and tokenize the data, loading or training a tokenizer if none is given. `known` is a resumed run's."""
    options.check()
    cache = cache_folder(options.cache_dir)
    before = known or Corpus((), (), version=version)
    options = with_validation_splits(options, known, before.version)
    inputs = _find_text(options, before.sources, before.version)
    val_inputs = _find_text(options, before.val_sources, before.version, validation=True)
    tokenizer = tokenizer or _choose_tokenizer(inputs, val_inputs, options)
    tokenizer = _checked_tokenizer(inputs + val_inputs, tokenizer)

    if not options.streaming:
        for item in val_inputs + inputs:
            item.store = item.store or tokenize_text(item, tokenizer, cache, executor)
    stores = {item.name: item.store for item in inputs if item.store}
    duplicates = count_duplicates(list(stores.values()), cache) if before.version > 1 or options.dedup else 0
    if options.dedup:
        stores = without_duplicates(stores, cache)
        inputs = [replace(item, store=stores[item.name]) for item in inputs]

    def dataset(item: TextInput, val_cap: int = 0) -> TextDataset:
        if item.store:
            return dataset_of(item.store, item.name, val_cap)
        return plan_stream(item, tokenizer, val_cap, cache, before.sources + before.val_sources)

    sizes = [store.manifest.counts.tokens for store in stores.values()]
    weights = tuple(map(float, options.mix or sizes)) if len(inputs) > 1 else (1.0,)
    eval_tokens = options.eval_tokens or DEFAULT_EVAL_TOKENS
    caps = val_caps(weights, 0 if val_inputs else eval_tokens, known)
    sources = {source.name: source for source in map(dataset, inputs, caps)}
    if duplicates and not options.dedup and not val_inputs:
        sources |= {source.name: source for source in without_leaks(stored(list(sources.values())), cache)}
    for source in sources.values():
        if source.tokens <= source.held or not source.train_tokens:
            raise UserError(
                f"there is too little text in {source.name} to train on, beside its hold-out. Give more data."
            )
    corpus = Corpus(
        sources=tuple(sources.values()),
        weights=weights,
        val_sources=tuple(map(dataset, val_inputs)),
        eval_tokens=eval_tokens,
        document_masks=bool(options.document_masks),
        duplicates=duplicates,
        dedup=bool(options.dedup),
        version=before.version,
        val_caps=before.val_caps,
    )
    corpus = replace(corpus, val_lengths=_val_lengths(corpus, tokenizer))
    if before.sources and len(before.val_sources) == len(val_inputs):  # else it is new, or a branch with other data
        return replace(corpus, duplicates=before.duplicates, val_overlap=before.val_overlap), tokenizer
    return replace(corpus, val_overlap=_check_new_corpus(corpus, tokenizer, cache)), tokenizer


def _val_lengths(corpus: Corpus, tokenizer: Tokenizer) -> dict[str, int]:
    """The items of --val-data have equal shares of --eval-tokens. Before version 3 those were tokens, and not text."""
    lengths = {}
    for source in corpus.val_sources:
        length = max(1, corpus.eval_tokens // len(corpus.val_sources))
        if corpus.version >= 3:
            length = tokens_within(source.train_ids(tokenizer), tokenizer, length * BYTES_PER_TOKEN)
        lengths[source.name] = length
    return lengths


def _check_new_corpus(corpus: Corpus, tokenizer: Tokenizer, cache: Path) -> float | None:
    """Warn of data that is mostly skipped, and of validation text that leaks. Returns the overlap of --val-data."""
    for source in stored(corpus.sources):
        counts = source.store.manifest.counts
        if sum(counts.skipped.values()) > counts.documents:
            warn(f"most of {source.name} is not trained on ({describe_skips(counts.skipped)}). Check its column.")
    first = corpus.val_lengths
    if corpus.streaming and not first:
        return None
    sources = corpus.val_sources or corpus.sources
    ids = (part for source in sources for part in source.val_ids(tokenizer, first.get(source.name)))
    texts = [np.concatenate(list(ids))] if first else list(first_tokens(ids, _HELD_OUT_SAMPLE))
    share = float(np.concatenate(overlapping(texts, corpus.sources, tokenizer, cache, sample=not first)).mean())
    if share > 0.5:
        fix = "Give --val-data other text" if first else "Remove near-duplicates, or give --val-data"
        warn(f"{share:.0%} of the validation text is in {corpus.describe_scan()}, so its loss will be too low. {fix}.")
    return share if first else None


def scoring_batches(options: DataOptions, tokenizer: Tokenizer, block_size: int, batch_size: int) -> Iterator[Batch]:
    """Batches of all of --data in order, or of its first --eval-tokens. No token store is written."""
    options.check()
    inputs = _find_text(options, (), DATA_VERSION, split="validation")
    tokenizer = _checked_tokenizer(inputs, tokenizer)
    ids = (part for item in inputs for part in _read_in_order(item, tokenizer))
    chosen = first_tokens(ids, options.eval_tokens) if options.eval_tokens else ids
    groups = batched(pack_text(chosen, block_size, tokenizer.end_id), batch_size)
    return (collate_text(group, block_size, tokenizer.end_id, bool(options.document_masks)) for group in groups)


def _read_in_order(item: TextInput, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    if item.store:
        yield from item.store.read_in_order()
        return
    skips = SkipCounter(item.reading.skip_bad_rows)
    pieces = encode_all(read_chunks(item.files, item.reading, tokenizer, skips=skips), tokenizer)
    first = next(pieces, None)
    if first is None:
        raise no_documents(item.name, item.reading)
    yield first
    yield from pieces
    if skips.by_reason:
        log(f"{item.name}: {describe_skips(skips.by_reason)}")


def _find_text(
    options: DataOptions, previous: Sequence[TextDataset], version: int, validation: bool = False, split: str = "train"
) -> list[TextInput]:
    def matches(reading: ReadOptions, manifest: TokenManifest) -> bool:
        return manifest.reading == reading.selection

    inputs = find_inputs(options, previous, TokenStore, matches, version, validation, split)
    for item in inputs:
        item.reading = with_column(item.files, item.reading)
        if item.store and item.reading.is_shard and not matches(item.reading, item.store.manifest):
            raise UserError(
                f"{item.name} is already tokenized. Give --skip-documents and --max-documents to `prepare`, "
                "or give the original files."
            )
    return inputs


def _choose_tokenizer(inputs: list[TextInput], val_inputs: list[TextInput], options: DataOptions) -> Tokenizer:
    """Use --tokenizer, else the first token store's, else train a new one."""
    if options.tokenizer:
        tokenizer = load_tokenizer(options.tokenizer)
        if options.vocab_size not in (None, tokenizer.vocab_size):
            raise UserError(
                f"--vocab-size is {options.vocab_size}, but {options.tokenizer} has {tokenizer.vocab_size} tokens. "
                "Drop --vocab-size, which is for a new tokenizer."
            )
        return tokenizer
    stores = [item.store for item in inputs if item.store]
    if not stores:
        for item in inputs + val_inputs:
            refuse_token_files(item.files, item.reading)
        return cached_tokenizer(inputs, options)
    tokenizer = stores[0].tokenizer()
    if options.vocab_size not in (None, tokenizer.vocab_size):
        warn(
            f"the token store's tokenizer has {tokenizer.vocab_size} tokens, and the preset or --vocab-size asks for "
            f"{options.vocab_size}. The store's is used. For one of that size, give `prepare` the same flag."
        )
    return tokenizer


def _checked_tokenizer(inputs: list[TextInput], tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer as the data needs it. Before version 3, runs and stores ended documents with its own end token."""
    made_with = {item.store.manifest.tokenizer for item in inputs if item.store}
    if inputs[0].reading.version > 2 and tokenizer.fingerprint not in made_with:
        tokenizer = for_documents(tokenizer)
    for item in inputs:
        if item.store and item.store.manifest.tokenizer != tokenizer.fingerprint:
            raise UserError(
                f"the store {item.store.folder} was made with another tokenizer than this run's. "
                "Give the files instead, or `prepare` them with the run's --tokenizer."
            )
    return tokenizer
