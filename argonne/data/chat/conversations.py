"""Fine-tuning data: from the data flags to a mix of chat datasets."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

import numpy as np

from argonne.batch import IGNORE, Batch
from argonne.console import format_count, printable, warn
from argonne.data.chat import migrations
from argonne.data.chat.duplicates import without_duplicates
from argonne.data.chat.labels import Example
from argonne.data.chat.options import ChatOptions
from argonne.data.chat.store import TEXTS, ChatDataset, ExampleManifest, ExampleStore
from argonne.data.chat.tokenize import (
    ExampleSettings,
    chat_tokenizer,
    describe_dropped,
    today_for,
    tokenize_conversations,
)
from argonne.data.loader import BatchSource, val_caps
from argonne.data.options import BYTES_PER_TOKEN, DATA_VERSION, DEFAULT_EVAL_TOKENS, DataOptions, ReadOptions
from argonne.data.store.cache import digest_of
from argonne.data.store.given import is_store
from argonne.data.store.holdout import Holdout, threshold_for
from argonne.data.store.inputs import find_inputs, with_validation_splits
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError
from argonne.files import cache_folder

_SHOWN_EXAMPLES = 3
_SHOWN_CHARS = 300  # at each end of a long run of text


@dataclass(frozen=True)
class Conversations(BatchSource):
    sources: tuple[ChatDataset, ...]
    val_sources: tuple[ChatDataset, ...]
    block_size: int
    date: str | None = None  # for strftime_now, saved so that a resume renders the same text
    kind: Literal["conversations"] = "conversations"
    released_hash: bool = True  # a release's fine-tune passes its hash on, since its hold-out is in terms of it
    ancestors: tuple[ChatDataset, ...] = ()  # the other sources that earlier runs trained on

    @property
    def fingerprint(self) -> str:
        training = [(source.identity, source.training.first) for source in self.sources]
        return digest_of([training, self.shares, [source.identity for source in self.val_sources]])

    @property
    def sample_prompt(self) -> str:
        """A question that is not trained on. It is no field, since checkpoints hold those and get shared."""
        return self.scored_sources[0].store.manifest.prompt

    @property
    def train_labels(self) -> int:
        return sum(source.training.labels for source in self.sources)

    @property
    def val_tokens(self) -> int:
        return sum(source.validation.tokens for source in self.scored_sources)

    @property
    def longest_example(self) -> int:
        """The input tokens of the longest conversation that is trained on."""
        return max(int(source.store.table["length"][source.trained()].max()) for source in self.sources) - 1

    def labelled_ids(self) -> list[int]:
        """Every token that is a label in the files of `--data`."""
        return sorted({id_ for source in self.sources for id_ in source.store.labelled_ids()})

    def describe(self) -> str:
        examples = sum(source.training.examples for source in self.sources)
        validated = sum(source.validation.examples for source in self.scored_sources)
        lines = [
            f"data: {examples:,} conversations to train on ({format_count(self.train_tokens)} tokens, "
            f"{format_count(self.train_labels)} labelled), "
            f"and {validated:,} {'from --val-data' if self.val_sources else 'held out'}"
        ]
        if len(self.sources) > 1:
            for source, share in zip(self.sources, self.shares, strict=True):
                lines.append(f"  {share:.1%} from {source.name} ({source.training.examples:,})")
        for source in (*self.sources, *self.val_sources):
            store = source.store
            if store.manifest.truncated or store.manifest.dropped:
                lines.append(f"  {source.name}: {describe_losses(store.manifest)}")
            if left_out := store.manifest.examples - source.training.examples - source.validation.examples:
                lines.append(f"  {source.name}: {left_out:,} left out, which are validation conversations")
            lines += [f"  {source.name}: {printable(line)}" for line in store.unused()]
        return "\n".join(lines)

    def preview(self, tokenizer: Tokenizer) -> str:
        """A few examples from each source, with their labelled tokens marked."""
        paragraphs = ["The tokens between ⟦ and ⟧ are trained on."]
        for source in self.sources:
            store = source.store
            for number in sorted(store.by_hash[source.trained()])[:_SHOWN_EXAMPLES]:
                paragraphs.append(_show(store.example(number), tokenizer))
            capacity = len(source.packed(self.block_size)) * self.block_size
            full = source.training.tokens / capacity
            paragraphs.append(
                f"{source.name}: {store.manifest.examples:,} examples, {describe_losses(store.manifest)}. "
                f"Sequences of {self.block_size:,} tokens are {full:.1%} full."
            )
        return printable("\n\n".join(paragraphs))

    def sequences_per_epoch(self, block_size: int) -> int:
        return sum(len(source.packed(block_size)) for source in self.sources)

    def collate(self, sequences: list[list[Example]], block_size: int, end_id: int) -> Batch:
        """Positions restart at each example and at the padding, so that none attends to another."""
        inputs = np.full((len(sequences), block_size), end_id, dtype=np.int64)
        targets = np.full_like(inputs, IGNORE)
        positions = np.empty_like(inputs)
        for index, examples in enumerate(sequences):
            start = 0
            for example in examples:
                end = start + len(example.ids) - 1
                inputs[index, start:end] = example.ids[:-1]
                np.copyto(targets[index, start:end], example.ids[1:], where=example.labelled[1:])
                positions[index, start:end] = np.arange(end - start)
                start = end
            positions[index, start:] = np.arange(block_size - start)
        return Batch(inputs, targets, positions)

    def decode(self, sequence: list[Example], tokenizer: Tokenizer) -> str:
        return "\n".join(_show(example, tokenizer, whole=True) for example in sequence)

    def val_sequences(self, source: ChatDataset, tokenizer: Tokenizer, block_size: int) -> Iterator[list[Example]]:
        store = source.store
        chosen = np.arange(source.validation.examples)
        if self.version == 2 and not self.val_sources:  # another source may train on what this one holds out
            for other in self.sources:
                if other is not source:
                    chosen = chosen[~np.isin(store.table["hash"][chosen], other.trained_hashes())]
        return map(store.examples, store.packed(chosen, block_size))


def describe_losses(manifest: ExampleManifest) -> str:
    return f"{manifest.truncated:,} truncated, {describe_dropped(manifest.dropped)}"


def _show(example: Example, tokenizer: Tokenizer, whole: bool = False) -> str:
    pieces = []
    for labelled, ids in example.runs():
        text = tokenizer.decode(ids)
        if len(text) > 3 * _SHOWN_CHARS and not whole:
            text = f"{text[:_SHOWN_CHARS]} … {text[-_SHOWN_CHARS:]}"
        pieces.append(f"⟦{text}⟧" if labelled else text)
    return "".join(pieces)


def prepare_conversations(
    data: DataOptions,
    chat: ChatOptions,
    tokenizer: Tokenizer,
    block_size: int,
    known: Conversations | None = None,
    version: int = DATA_VERSION,
    parent: Conversations | None = None,
) -> tuple[Conversations, Tokenizer]:
    """Find and tokenize the data. Also returns the tokenizer with its chat additions.

    `known` is a resumed run's data, and `parent` that of the fine-tune whose weights a new run starts from.
    """
    _check(data, chat)
    version = known.version if known else version
    tokenizer = chat_tokenizer(tokenizer, chat, resumed=known is not None, must_stop=version >= 3)
    ancestor = parent or known
    released_hash = ancestor.released_hash if ancestor else version < 3
    data = with_validation_splits(data, known, version)
    day = known.date if known else today_for(tokenizer)
    settings = ExampleSettings(tokenizer, chat, ReadOptions(version=version), block_size, day, released_hash)

    stores = _stores(settings, data, known.sources if known else (), validation=False)
    val_stores = _stores(settings, data, known.val_sources if known else (), validation=True)
    eval_tokens = data.eval_tokens or DEFAULT_EVAL_TOKENS
    if known and known.sources and not parent:
        holdout = known.holdout
    else:
        holdout = _new_holdout(stores.values(), val_stores.values(), eval_tokens, parent, version)
    if data.dedup:
        stores = without_duplicates(stores, cache_folder(data.cache_dir))
    weights = tuple(data.mix or (1.0,))
    caps = val_caps(weights, 0 if val_stores else eval_tokens, known)
    sources = tuple(_source(name, stores[name], holdout, cap) for name, cap in zip(stores, caps, strict=True))
    val_sources = tuple(
        val_source(name, val_stores[name], eval_tokens // len(val_stores), version) for name in val_stores
    )
    ancestors = known.ancestors if known else ()
    if parent:
        ancestors = tuple(source for source in parent.sources + parent.ancestors if source not in sources)
        _warn_of_learned(val_sources, ancestors)
    conversations = Conversations(
        sources,
        weights,
        val_sources,
        block_size,
        day,
        released_hash=released_hash,
        version=version,
        val_caps=known.val_caps if known else (),
        ancestors=ancestors,
    )
    return conversations, tokenizer


def _warn_of_learned(val_sources: Sequence[ChatDataset], ancestors: Sequence[ChatDataset]) -> None:
    for source, ancestor in product(val_sources, ancestors):
        scored = source.store.table["hash"][: source.validation.examples]
        with suppress(UserError):  # the ancestor's store has been deleted
            count = np.isin(scored, ancestor.trained_hashes()).sum()
            if count:
                warn(
                    f"an ancestor of this run trained on {count:,} of the {len(scored):,} conversations in "
                    f"{source.name}, so their loss will be too low. Give --val-data others."
                )


def _new_holdout(
    stores: Collection[ExampleStore],
    val_stores: Collection[ExampleStore],
    eval_tokens: int,
    parent: Conversations | None,
    version: int,
) -> Holdout | None:
    """It follows from the conversations' text, and never has what the parent trained on."""
    if version < 3 and not parent:
        return None
    inherited = (parent.holdout or migrations.holdout_of(parent.sources)) if parent else None
    holdout = inherited or Holdout()
    if version >= 3 and not val_stores:
        tables = [store.memmap(TEXTS) for store in stores]
        holdout = replace(holdout, threshold=threshold_for(tables, eval_tokens, inherited))
    for store in val_stores:
        holdout = holdout.leaving_out(store.table["hash"])
    return holdout


def _source(name: str, store: ExampleStore, holdout: Holdout | None, val_cap: int) -> ChatDataset:
    held = int(holdout.holds_out(store.table["hash"]).sum()) if holdout else migrations.count_held(store, val_cap)
    source = store.dataset(name, held, holdout)
    if not source.training.examples:
        raise UserError(f"all of {name} is validated on, so none of it can be trained on. Give other conversations.")
    return source


def val_source(name: str, store: ExampleStore, eval_tokens: int, version: int) -> ChatDataset:
    if version < 3:
        return store.dataset(name, migrations.count_within(store, eval_tokens))
    return store.dataset(name, store.count_within(eval_tokens * BYTES_PER_TOKEN))


def _stores(
    settings: ExampleSettings, data: DataOptions, previous: Sequence[ChatDataset], validation: bool
) -> dict[str, ExampleStore]:
    """Each source's store, by the source's name."""

    def matches(reading: ReadOptions, manifest: ExampleManifest) -> bool:
        return manifest.recipe == replace(settings, reading=reading).digest

    inputs = find_inputs(data, previous, ExampleStore, matches, settings.reading.version, validation)
    cache = cache_folder(data.cache_dir)
    return {
        item.name: item.store
        or tokenize_conversations(item.name, item.files, replace(settings, reading=item.reading), cache)
        for item in inputs
    }


def _check(data: DataOptions, chat: ChatOptions) -> None:
    data.check()
    chat.check()
    if data.streaming:
        raise UserError("conversations can't be streamed, since packing needs them all. Drop --streaming.")
    if data.tokenizer or data.vocab_size:
        raise UserError(
            "fine-tuning uses the model's own tokenizer. Drop --tokenizer and --vocab-size; see --add-tokens."
        )
    if data.document_masks is False:
        raise UserError("packed conversations never attend to each other. Drop --no-document-masks.")
    if data.text_column and (chat.prompt_column or chat.response_column):
        raise UserError("--text-column names whole conversations. Give it, or --prompt-column and --response-column.")
    for item in filter(is_store, (*(data.data or ()), *(data.val_data or ()))):
        raise UserError(f"{item} is a store of pretraining text, which has no turns. Give the conversations' files.")
