"""A run's data: preparing it, holding a resumed run to its own, and telling a new one what is amiss."""

import shlex
from dataclasses import replace
from functools import partial
from typing import Any

from argonne.checkpoint.format import Origin
from argonne.console import warn
from argonne.data.chat.conversations import Conversations, prepare_conversations
from argonne.data.chat.options import ChatOptions
from argonne.data.corpus import Corpus, prepare_corpus
from argonne.data.options import DataOptions
from argonne.data.readers.tasks import load_tasks
from argonne.data.store.dataset import MemmapDataset
from argonne.data.store.tokens import is_token_store
from argonne.data.tokenizer import Tokenizer
from argonne.hub import is_dataset
from argonne.job.migrations import data_version, reopened_by_place
from argonne.job.stored import StoredRun
from argonne.records import from_dict
from argonne.settings.flags import Flags, flag_name, group, only
from argonne.training.job import Progress

Data = Corpus | Conversations

MANY_EPOCHS = 40


def prepare_data(
    flags: Flags, tokenizer: Any = None, finetune: bool = False, known: Any = None, parent: Any = None
) -> tuple[Any, Any]:
    """Returns the data and its tokenizer.

    `tokenizer` is a trained model's. `known` is a checkpoint's data, and `parent` that of the run this one is from.
    """
    options = group(DataOptions, flags)
    version = data_version(flags)
    if tokenizer:
        options = replace(options, tokenizer=None, vocab_size=None)
    if finetune or isinstance(known, Conversations):
        chat = group(ChatOptions, flags)
        return prepare_conversations(options, chat, tokenizer, flags["block_size"], known, version, parent)
    if flags.get("dry_run") and "data" not in flags:
        return None, tokenizer
    return prepare_corpus(options, tokenizer, known, version, parent, load_tasks(flags.get("eval_tasks", ())))


def parent_data(old: Data, settings: Flags, flags: Flags, tokenizer: Tokenizer) -> Data | None:
    """The data of the run that a new one is from. A release's hold-out is a set of places, so it needs their text."""
    if old.holdout or isinstance(old, Conversations):
        return old
    return reopened_by_place(old, settings, flags, partial(prepare_data, tokenizer=tokenizer))


def data_of_model(origin: Origin, flags: Flags, tokenizer: Tokenizer, finetune: bool) -> Data | None:
    """The data that the starting model last learned under the same command, if it is from runs of ours."""
    kind: Any = Conversations if finetune else Corpus
    run = origin.runs.get(kind.kind)
    if run is None or data_version(flags) < 3:
        return None
    return parent_data(from_dict(kind, run["data"]), run["settings"], flags, tokenizer)


def resumed_data(flags: Flags, tokenizer: Tokenizer, stored: StoredRun) -> tuple[Data, Progress]:
    """Refuse other data than the run had."""
    old = stored.state.data
    settings = stored.settings
    are_tasks_new = flags.get("eval_tasks") != settings.get("eval_tasks")
    data, _ = prepare_data(flags if are_tasks_new else flags | {"eval_tasks": ()}, tokenizer, known=old)
    if data.fingerprint != old.fingerprint:
        causes = [
            f"{flag_name(name)} was {_as_typed(settings.get(name, 'not given'))}, and is {_as_typed(value)} now"
            for name, value in (only(DataOptions, flags) | only(ChatOptions, flags)).items()
            if _as_typed(value) != _as_typed(settings.get(name)) and name not in ("data", "cache_dir")
        ]
        remedy = "leave the setting as it was" if causes else _way_to_the_old_text(old)
        causes = causes or ["the content of the files differs"]
        if old.train_tokens != data.train_tokens:
            causes.append(f"{old.train_tokens} tokens then, and {data.train_tokens} now")
        stored.refuse(f"other data ({'; '.join(causes)})", remedy)
    for name in {"data", "val_data"} & set(settings):  # a Hub dataset that wasn't found gets here too, by its store
        if any(is_dataset(item) and item not in settings[name] for item in flags[name]):
            flags[name] = settings[name]
    return replace(data, paired=old.paired), stored.state.progress


def _as_typed(value: Any) -> str:
    """A setting's value as on a command line."""
    if isinstance(value, tuple | list):
        return " ".join(map(_as_typed, value))
    return str(value).removesuffix(".0")


def _way_to_the_old_text(data: Data) -> str:
    """The run's token stores, while they exist, still hold the text as it was."""
    words = []
    for flag, sources in (("--data", data.sources), ("--val-data", data.val_sources)):
        if sources:
            words.append(flag)
        for source in sources:
            if not isinstance(source, MemmapDataset) or not is_token_store(source.folder):
                return "give it the files as they were"
            if any(shard.is_foreign for shard in source.store.manifest.shards):
                return "give it the files as they were"
            words.append(source.folder)
    return f"give it the files as they were, or their tokenized copy: {shlex.join(words)}"


def warn_of_repeats(data: Data, epochs: float) -> None:
    for source, share in zip(data.sources, data.shares, strict=True):
        passes = epochs * data.train_tokens * share / source.train_tokens
        if passes > MANY_EPOCHS:
            warn(
                f"this run passes over {source.name} {passes:,.0f} times, and the model will learn it by heart. "
                "Check that --data is all the text that you meant, or train for fewer steps."
            )
