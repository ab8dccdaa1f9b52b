"""Pretraining data: from the data flags to a mix of stored or streamed datasets."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from argonne.batch import Batch
from argonne.console import format_count, log, plural, printable, warn
from argonne.data.leaks import new_holdout, with_inherited_text, with_overlaps
from argonne.data.loader import BatchSource, Cursor, Rows, batched, collate_text, first_tokens, pack_text, val_caps
from argonne.data.migrations import Released, ReleasedStore, released_sequences, released_sources
from argonne.data.options import BYTES_PER_TOKEN, DATA_VERSION, DEFAULT_EVAL_TOKENS, DataOptions, ReadOptions
from argonne.data.readers.base import SkipCounter, describe_skips
from argonne.data.readers.documents import no_documents, read_chunks, with_column
from argonne.data.readers.tasks import Task
from argonne.data.readers.token_files import refuse_token_files
from argonne.data.scored_text import tokens_within
from argonne.data.store.cache import digest_of, load_arrays
from argonne.data.store.dataset import MemmapDataset, TextDataset
from argonne.data.store.duplicates import count_duplicates, without_duplicates
from argonne.data.store.executors import Executor
from argonne.data.store.inputs import Input, find_inputs, with_validation_splits
from argonne.data.store.overlap import NGRAM
from argonne.data.store.shards import tokenize_text
from argonne.data.store.tokenize import encode_all
from argonne.data.store.tokens import TokenManifest, TokenStore
from argonne.data.stream import StreamingDataset, open_stream, with_sample
from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.files import load_tokenizer
from argonne.data.tokenizer.settings import for_documents
from argonne.data.tokenizer.train import cached_tokenizer
from argonne.errors import UserError
from argonne.files import cache_folder

TextInput = Input[TokenStore]
Source = MemmapDataset | StreamingDataset | Released

_SHOWN_DOCUMENTS = 3
_SHOWN_LINES = 3
_SHOWN_CHARS = 100


@dataclass(frozen=True)
class Corpus(BatchSource):
    sources: tuple[Source, ...]
    val_sources: tuple[Source, ...] = ()
    eval_tokens: int = DEFAULT_EVAL_TOKENS
    document_masks: bool = False
    kind: Literal["corpus"] = "corpus"
    duplicates: int = 0  # documents of the stores that repeat an earlier one
    dedup: bool = False  # whether they were dropped
    val_overlap: float | None = None  # the share of --val-data that is also trained on
    val_lengths: dict[str, int] = field(default_factory=dict)  # how many first tokens of each --val-data item count
    task_overlap: dict[str, float] = field(default_factory=dict)  # the share of each task's examples that is trained on
    inherited: dict[str, str] = field(default_factory=dict)  # by source: the cache's file of a parent's validation text
    ancestors: tuple[MemmapDataset | ReleasedStore, ...] = ()  # the other stores that earlier runs trained on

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
        return sum(source.held for source in self.sources) + sum(len(self._inherited(name)) for name in self.inherited)

    def describe(self) -> str:
        training = f"{format_count(self.train_tokens)} tokens to train on"
        if self.streaming:
            training = f"about {training}, streamed"
        validation = "to validate on" if self.val_sources or self.inherited else "held out"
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
        if left_out := sum(source.left_out for source in self.sources):
            where = " in the start of the stream" if self.streaming else ""
            lines.append(f"left out: {plural(left_out, 'document')}{where}, for being validation text or examples")
        if self.val_overlap is not None:
            lines.append(f"{self.val_overlap:.1%} of the validation text is in {self.describe_scan()}")
        return lines

    def describe_scan(self) -> str:
        text = "the training text" + " of this run or an ancestor" * bool(self.ancestors)
        return f"{'the start of ' if self.streaming else ''}{text} (by {NGRAM}-grams)"

    def preview(self, tokenizer: Tokenizer) -> str:
        """The first lines of each source's first documents, decoded from the tokens that are trained on."""
        lines = []
        for source in self.sources:
            lines.append(f"{source.name} starts:")
            ids = next(source.train_ids(tokenizer))
            ends = np.flatnonzero(ids[1:-1] == tokenizer.end_id)[:_SHOWN_DOCUMENTS] + 2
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
        self.sequences_per_epoch(block_size)  # raises if there is too little text
        if self.holdout is None:
            return released_sequences(self, tokenizer, block_size, seed, cursors)
        return super().sequences(tokenizer, block_size, seed, cursors)

    def collate(self, sequences: list[np.ndarray], block_size: int, end_id: int) -> Batch:
        return collate_text(sequences, block_size, end_id, self.document_masks)

    def decode(self, sequence: np.ndarray, tokenizer: Tokenizer) -> str:
        return tokenizer.decode(sequence[1:])

    def val_sequences(self, source: TextDataset, tokenizer: Tokenizer, block_size: int) -> Iterator[np.ndarray]:
        return pack_text(source.val_ids(tokenizer, self.val_lengths.get(source.name)), block_size, tokenizer.end_id)

    def validation(self, tokenizer: Tokenizer, block_size: int, batch_size: int) -> Iterator[tuple[str, Batch]]:
        yield from super().validation(tokenizer, block_size, batch_size)
        for name in self.inherited:
            for sequences in batched(pack_text([self._inherited(name)], block_size, tokenizer.end_id), batch_size):
                yield name, self.collate(sequences, block_size, tokenizer.end_id)

    def scored_ids(self, tokenizer: Tokenizer) -> dict[str, np.ndarray]:
        """All the validation text, by source."""
        texts = {name: self._inherited(name) for name in self.inherited}
        for source in self.val_sources or [source for source in self.sources if source.held]:
            texts[source.name] = np.concatenate(list(source.val_ids(tokenizer, self.val_lengths.get(source.name))))
        return texts

    def _inherited(self, name: str) -> np.ndarray:
        return load_arrays(Path(self.sources[0].cache or "", "holdouts", self.inherited[name]))["ids"]


def stored(sources: Sequence[TextDataset]) -> list[MemmapDataset]:
    """Those of the sources that are not streamed."""
    return [source for source in sources if isinstance(source, MemmapDataset)]


def prepare_corpus(
    options: DataOptions,
    tokenizer: Tokenizer | None = None,
    known: Corpus | None = None,
    version: int = DATA_VERSION,
    parent: Corpus | None = None,
    tasks: Sequence[Task] = (),
    executor: Executor | None = None,
) -> tuple[Corpus, Tokenizer]:
    """Find and tokenize the data, loading or training a tokenizer if none is given.

    `known` is a resumed run's, or what a branch keeps of its `parent`'s. A run from a model of ours has a `parent` too.
    """
    options.check()
    cache = cache_folder(options.cache_dir)
    before = known or Corpus((), (), version=version)
    options = with_validation_splits(options, known, before.version)
    inputs = _find_text(options, before.sources, before.version)
    val_inputs = _find_text(options, before.val_sources, before.version, validation=True)
    if before.version >= 3:
        _leave_out_files(inputs, val_inputs)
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

    def dataset(item: TextInput, previous: Sequence[Source], eval_tokens: int) -> Source:
        if store := item.store:
            identity = store.manifest.sha256
            tokens = store.manifest.counts.tokens
            return MemmapDataset(
                item.name, folder=str(store.folder), identity=identity, tokens=tokens, cache=str(cache)
            )
        return with_sample(open_stream(item, tokenizer, cache, previous), tokenizer, eval_tokens)

    sizes = [store.manifest.counts.tokens for store in stores.values()]
    weights = tuple(map(float, options.mix or sizes)) if len(inputs) > 1 else (1.0,)
    eval_tokens = options.eval_tokens or DEFAULT_EVAL_TOKENS
    held_tokens = 0 if val_inputs else eval_tokens
    resumed = None if parent else known
    sources: tuple[Source, ...]
    val_sources: tuple[Source, ...]
    is_released = resumed.holdout is None if resumed else before.version < 3 and not parent
    if is_released:
        previous = before.sources + before.val_sources
        has_duplicates = bool(duplicates and held_tokens and not options.dedup)
        caps = val_caps(weights, held_tokens, known)
        sources = released_sources(inputs, caps, previous, tokenizer, cache, has_duplicates)
        val_sources = released_sources(val_inputs, [0] * len(val_inputs), previous, tokenizer, cache)
    else:
        sources = tuple(dataset(item, before.sources, eval_tokens) for item in inputs)
        val_sources = tuple(dataset(item, before.val_sources, 0) for item in val_inputs)
    corpus = Corpus(
        sources=sources,
        weights=weights,
        val_sources=val_sources,
        eval_tokens=eval_tokens,
        document_masks=bool(options.document_masks),
        duplicates=resumed.duplicates if resumed else duplicates,
        dedup=bool(options.dedup),
        version=before.version,
        val_caps=before.val_caps,
        ancestors=before.ancestors,
        task_overlap=(parent or before).task_overlap,
    )
    corpus = replace(corpus, val_lengths=_val_lengths(corpus, tokenizer, parent or before))
    if not is_released:
        holdout = (resumed and resumed.holdout) or new_holdout(corpus, tokenizer, parent, tasks)
        corpus = replace(corpus, sources=tuple(one.holding_out(holdout, tokenizer, held_tokens) for one in sources))
        corpus = with_inherited_text(corpus, tokenizer, parent, before.inherited, cache)
    if parent:
        learned = stored(parent.sources + parent.ancestors)
        corpus = replace(corpus, ancestors=tuple(source for source in learned if source not in corpus.sources))
    if not resumed:
        _warn_of_skips(corpus)
    return with_overlaps(corpus, tokenizer, resumed, tasks, cache), tokenizer


def _leave_out_files(inputs: list[TextInput], val_inputs: list[TextInput]) -> None:
    """Hashes would leave out only the start of a long file of --val-data. A source's last file is left to them."""
    val_files = {os.path.realpath(file) for item in val_inputs for file in item.files}
    for item in inputs if val_files else ():
        others = [file for file in item.files if os.path.realpath(file) not in val_files]
        if 0 < len(others) < len(item.files):
            log(f"{item.name}: left out {plural(len(item.files) - len(others), 'file')} of --val-data")
            item.files = others


def _val_lengths(corpus: Corpus, tokenizer: Tokenizer, before: Corpus) -> dict[str, int]:
    """The items of --val-data have equal shares of --eval-tokens. Before version 3 those were tokens, and not text."""
    kept = {source.identity: before.val_lengths.get(source.name, 0) for source in before.val_sources}
    is_same = (len(kept), before.eval_tokens) == (len(corpus.val_sources), corpus.eval_tokens)
    lengths = {}
    for source in corpus.val_sources:
        length = max(1, corpus.eval_tokens // len(corpus.val_sources))
        if is_same and kept.get(source.identity):
            length = kept[source.identity]
        elif corpus.version >= 3:
            length = tokens_within(source.train_ids(tokenizer), tokenizer, length * BYTES_PER_TOKEN)
        lengths[source.name] = length
    return lengths


def _warn_of_skips(corpus: Corpus) -> None:
    for source in stored(corpus.sources):
        counts = source.store.manifest.counts
        if sum(counts.skipped.values()) > counts.documents:
            warn(f"most of {source.name} is not trained on ({describe_skips(counts.skipped)}). Check its column.")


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
        return cached_tokenizer(inputs, val_inputs, options)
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
