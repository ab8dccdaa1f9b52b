"""Keeping the text that a run scores apart from what it and its ancestors train on, and measuring what is left."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from argonne.console import log, plural, warn
from argonne.data.loader import first_tokens
from argonne.data.options import DEFAULT_EVAL_TOKENS
from argonne.data.readers.documents import Chunk, FileOffset
from argonne.data.readers.tasks import Task
from argonne.data.store.cache import cached_arrays
from argonne.data.store.dataset import TextDataset
from argonne.data.store.holdout import Holdout, choose_holdout
from argonne.data.store.overlap import overlapping
from argonne.data.store.passages import encoded_pieces, hashes_within, tables_of
from argonne.data.store.tokens import is_token_store
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError

if TYPE_CHECKING:
    from argonne.data.corpus import Corpus

_HELD_OUT_SAMPLE = 100_000  # tokens; the hold-out has no exact copies, and is only checked for a gross leak


def new_holdout(corpus: "Corpus", tokenizer: Tokenizer, parent: "Corpus | None", tasks: Sequence[Task]) -> Holdout:
    """The hold-out of a first run or a branch, which also leaves out --val-data and the tasks' examples."""

    def tables_for(size: int) -> list[np.ndarray]:
        return [source.candidates(tokenizer, Holdout(passage_bytes=size)) for source in corpus.sources]

    inherited = parent.holdout if parent else None
    holdout = inherited or Holdout()
    if holdout.threshold or not corpus.val_sources:
        tokens = sum(source.tokens for source in corpus.sources)
        sampled = sum(len(source.sample(tokenizer)) for source in corpus.sources)
        holdout = choose_holdout(tables_for, corpus.eval_tokens, inherited, scale=tokens / sampled)
    size = holdout.passage_bytes

    scored = []  # each source with its [n, 2] spans
    for source in corpus.val_sources:
        limit = max(DEFAULT_EVAL_TOKENS, 2 * corpus.val_lengths[source.name])  # checkpoints store the hashes
        scored.append((source, np.array([[0, limit]])))
    if parent and not inherited:  # a release's run, which trained on text of every hash
        holdout = replace(holdout, threshold=0)
        scored += [(source, np.array([[0, parent.val_lengths[source.name]]])) for source in parent.val_sources]
        scored += [(source, source.held_spans(tokenizer)) for source in parent.sources if source.held]
    hashes = [hashes_within(source.passages(tokenizer, size), spans) for source, spans in scored]
    examples = (example for task in tasks for example in task.examples)
    texts = (Chunk("".join(choice), FileOffset()) for example in examples for choice in example.choices)
    hashes += [table["hash"] for table in tables_of(encoded_pieces(texts, tokenizer), tokenizer, size)]
    return holdout.leaving_out(np.concatenate([np.empty(0, np.uint64), *hashes]))


def with_inherited_text(
    corpus: "Corpus", tokenizer: Tokenizer, parent: "Corpus | None", known: dict[str, str], cache: Path
) -> "Corpus":
    """A run that holds out nothing itself validates on its parent's text. `known` has a resumed run's copy of that."""
    if corpus.val_tokens:
        return corpus
    try:
        texts = (parent or replace(corpus, inherited=known)).scored_ids(tokenizer)
    except UserError as error:
        warn(f"the validation text of this run's parent can't be read: {error}")
        texts = {}
    files = {}
    for name, ids in texts.items():
        files[name] = cached_arrays(
            cache / "holdouts", xxhash.xxh3_128_hexdigest(ids.data), partial(dict, ids=ids)
        ).name
    if parent and files:
        log("This run validates on its parent's text, since it can hold out none that the parent couldn't train on.")
    elif not files:
        log("No text can be held out, so there is no validation loss. For one, give --val-data.")
    return replace(corpus, inherited=files)


def with_overlaps(
    corpus: "Corpus", tokenizer: Tokenizer, resumed: "Corpus | None", tasks: Sequence[Task], cache: Path
) -> "Corpus":
    """Measure how much of --val-data and of each task is in the training text, or in an ancestor's that is stored."""
    trained: list[TextDataset] = [*corpus.sources]
    trained += [source for source in corpus.ancestors if is_token_store(source.folder)]
    val_overlap = resumed.val_overlap if resumed else _val_overlap(corpus, trained, tokenizer, cache)

    shares = dict(corpus.task_overlap)
    tasks = [task for task in tasks if not resumed or task.name not in shares]
    texts = [np.array(tokenizer.encode(example.text), np.uint32) for task in tasks for example in task.examples]
    found = iter(overlapping(texts, trained, tokenizer, cache) if texts else ())
    for task in tasks:
        leaked = sum(bool(next(found).any()) for _ in task.examples)
        log(f"{task.name}: {leaked:,} of {plural(len(task.examples), 'example')} overlap {corpus.describe_scan()}")
        shares[task.name] = max(shares.get(task.name, 0), leaked / len(task.examples))
    return replace(corpus, val_overlap=val_overlap, task_overlap=shares)


def _val_overlap(corpus: "Corpus", trained: list[TextDataset], tokenizer: Tokenizer, cache: Path) -> float | None:
    """Warn of validation text that leaks. Returns the overlap of --val-data."""
    is_given = bool(corpus.val_sources)
    if corpus.streaming and not is_given:
        return None
    texts = list(corpus.scored_ids(tokenizer).values())
    if not is_given:
        texts = list(first_tokens(texts, _HELD_OUT_SAMPLE))
    if not texts:
        return None
    share = float(np.concatenate(overlapping(texts, trained, tokenizer, cache, sample=not is_given)).mean())
    if share > 0.5:
        fix = "Give --val-data other text" if is_given else "Remove near-duplicates, or give --val-data"
        warn(f"{share:.0%} of the validation text is in {corpus.describe_scan()}, so its loss will be too low. {fix}.")
    return share if is_given else None
