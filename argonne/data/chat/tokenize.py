"""Tokenizing conversations into an example store, and adding the chat template and new tokens to a tokenizer."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from functools import cached_property
from itertools import islice
from pathlib import Path

import tokenizers

from argonne.console import throttled
from argonne.data.chat.formats import Columns, Conversation, conversation_records, recognise
from argonne.data.chat.labels import Example, Rendered, TurnFinder, label, render
from argonne.data.chat.loss_masks import without_reasoning
from argonne.data.chat.migrations import released_hash
from argonne.data.chat.options import ChatOptions
from argonne.data.chat.store import TABLE, TEXT, TEXTS, UNUSED, ExampleManifest, ExampleStore, append_examples
from argonne.data.chat.template import Template, default_template, template_of, tool_use_template
from argonne.data.chat.unused import describe_unused, require_reasoning
from argonne.data.loader import map_ahead
from argonne.data.options import ReadOptions
from argonne.data.readers.base import File, Record, SkipCounter, list_reasons
from argonne.data.store.base import FILES, StoreWriter
from argonne.data.store.cache import digest_of, fingerprint_files, require_unchanged, stamps_of
from argonne.data.store.holdout import hash_text
from argonne.data.store.tokenize import id_type, in_batches
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError
from argonne.files import write_json

_BATCH_CHARS = 1 << 19  # the tokenizer holds a few hundred bytes for each token of a batch
NO_ANSWER = "with no answer to learn"
TOO_LONG = "with no answer within --block-size"


@dataclass(frozen=True)
class ExampleSettings:
    """Everything, apart from the files, that the examples depend on."""

    tokenizer: Tokenizer
    chat: ChatOptions
    reading: ReadOptions
    block_size: int
    date: str | None  # for a template that calls strftime_now
    released_hash: bool = False

    @cached_property
    def digest(self) -> str:
        tokenizer = self.tokenizer
        chat = self.chat
        rendering = [tokenizer.fingerprint, tokenizer.pad_id, tokenizer.chat_template, self.date]
        if for_tools := tool_use_template(tokenizer):
            rendering.append(for_tools)
        labelling = [chat.prompt_column, chat.response_column, chat.mask_between, bool(chat.train_on_all)]
        if chat.drop_reasoning:
            labelling.append("no reasoning")
        if self.released_hash and self.reading.version >= 3:
            labelling.append("released hash")
        return digest_of([rendering, labelling, self.reading.key, self.block_size])


def today_for(tokenizer: Tokenizer) -> str | None:
    """The date, if the template shows it. Else a store would be made anew each day."""
    if "strftime_now" in (tokenizer.chat_template or ""):
        return date.today().isoformat()
    return None


def tokenize_conversations(name: str, files: Sequence[File], settings: ExampleSettings, cache: Path) -> ExampleStore:
    """Return the cached store for these files and settings, tokenizing them first if there is none."""
    stamps = stamps_of(files)

    def write(folder: Path) -> ExampleManifest:
        manifest = _write_store(folder, name, files, settings)
        require_unchanged(stamps)
        return manifest

    return ExampleStore.cached(cache, [settings.digest, fingerprint_files(files, cache)], write)


def _write_store(partial: Path, name: str, files: Sequence[File], settings: ExampleSettings) -> ExampleManifest:
    now = datetime.fromisoformat(settings.date) if settings.date else None
    version = settings.reading.version
    turns = TurnFinder(Template(settings.tokenizer, now, convert=version > 1), version)
    unused: Counter[tuple[str, str]] = Counter()
    skips = SkipCounter(settings.reading.skip_bad_rows)
    manifest = ExampleManifest(settings.digest, id_type(settings.tokenizer))
    writer = StoreWriter(partial, manifest.arrays())
    text_writer = StoreWriter(partial, {TEXTS: (TEXT, 0)})  # apart, since the store's hash is of its examples
    hash_of = released_hash if settings.released_hash else hash_text
    lowest_hash = 2**64
    starts: dict[str, int] = {}  # each file's first example
    log_progress = throttled()
    for batch in _label_ahead(_render_all(files, settings, turns, skips), turns):
        examples = []
        entries = []
        texts = []
        for rendered, whole in batch:
            unused.update(rendered.unused)
            words = _words(rendered.conversation)
            digest = hash_of(words)
            texts.append((digest, len(words)))
            example = whole.cut(settings.block_size)
            if not len(example.ids):
                skips.by_reason[TOO_LONG if whole.labelled.any() else NO_ANSWER] += 1
                continue
            if digest < lowest_hash:
                lowest_hash = digest
                manifest.prompt = _first_question(rendered.conversation)
            starts.setdefault(rendered.file, manifest.examples)
            examples.append(example)
            entries.append((len(example.ids), example.labelled.sum(), digest))
            manifest.examples += 1
            manifest.tokens += len(example.ids)
            manifest.truncated += bool(whole.labelled[len(example.ids) :].any())
        text_writer.append(TEXTS, texts)
        manifest.texts += len(texts)
        if examples:
            append_examples(writer, examples)
            writer.append(TABLE, entries)
        log_progress(f"tokenizing {name}: {manifest.examples:,} conversations so far")
    if not manifest.examples:
        raise _nothing_left(name, skips.by_reason, settings)
    write_json(partial / FILES, {"names": list(starts), "starts": list(starts.values())})
    (partial / UNUSED).write_text("\n".join(describe_unused(unused)), encoding="utf-8", errors="replace")
    return replace(manifest, sha256=writer.combined_sha256(), dropped=dict(skips.by_reason))


def _label_ahead(rendered: Iterator[Rendered], turns: TurnFinder) -> Iterator[Iterator[tuple[Rendered, Example]]]:
    """Tokenize each batch while the next is rendered, which takes only one core."""
    batches = (batch for batch, _ in in_batches(rendered, _BATCH_CHARS, lambda item: len(item.text)))
    return map_ahead(lambda batch: zip(batch, label(batch, turns), strict=True), batches, threads=1)


def _render_all(
    files: Sequence[File], settings: ExampleSettings, turns: TurnFinder, skips: SkipCounter
) -> Iterator[Rendered]:
    reading = settings.reading
    conversations = _conversations(files, settings, skips)
    for _ in islice(conversations, reading.skip_documents):
        skips.by_reason.clear()  # those records belong to an earlier shard
    for record, conversation in islice(conversations, reading.max_documents):
        if reading.version > 2:
            for message in conversation.messages:
                settings.tokenizer.check_characters(message["content"], record.where)
        try:
            shown = conversation
            if settings.chat.drop_reasoning:
                shown = replace(conversation, messages=list(map(without_reasoning, conversation.messages)))
            rendered = render(shown, turns, settings.chat)
            if reading.version > 2:
                require_reasoning(turns.template, rendered.text, shown.messages, shown.template_variables)
            yield replace(rendered, conversation=conversation, file=str(record.file))
        except UserError as error:
            skips.bad_record(record.where, error)


def _conversations(
    files: Sequence[File], settings: ExampleSettings, skips: SkipCounter
) -> Iterator[tuple[Record, Conversation]]:
    named = Columns(settings.chat.prompt_column, settings.chat.response_column, settings.reading.text_column)
    for record in conversation_records(files, skips, settings.reading):
        try:
            conversation, columns = recognise(record.values, named, settings.reading.version)
        except UserError as error:
            skips.bad_record(record.where, error)
            continue
        if conversation.messages:
            skips.note(f"reading conversations from: {columns}")
            yield record, conversation
        else:
            skips.by_reason["empty"] += 1


def _words(conversation: Conversation) -> bytes:
    """The messages' text alone, so that copies are held out together, whatever the model."""
    return "\0".join(message["content"] for message in conversation.messages).encode(errors="replace")


def _first_question(conversation: Conversation) -> str:
    return next((message["content"] for message in conversation.messages if message["role"] == "user"), "")


def describe_dropped(dropped: dict[str, int]) -> str:
    return f"{sum(dropped.values()):,} dropped ({list_reasons(dropped)})" if dropped else "0 dropped"


def _nothing_left(name: str, dropped: Counter[str], settings: ExampleSettings) -> UserError:
    if not dropped and (skipped := settings.reading.skip_documents):
        return UserError(f"{name} has no conversations after the first {skipped}. Lower --skip-documents.")
    if not dropped:
        return UserError(f"{name} has no rows. Check --data and --val-data.")
    if dropped[TOO_LONG]:
        fix = f"Raise --block-size, which is {settings.block_size}."
    else:
        fix = "Check that the data has questions and answers."
    return UserError(f"{name} leaves no example to train on: {describe_dropped(dropped)}. {fix}")


def chat_tokenizer(
    tokenizer: Tokenizer, options: ChatOptions, resumed: bool = False, must_stop: bool = False
) -> Tokenizer:
    """Add the new tokens, the chat template and its stop ids to a tokenizer. Doing so twice changes nothing."""
    source = _read_template(options.chat_template, resumed) or tokenizer.chat_template
    if source != tokenizer.chat_template:
        tokenizer = _without_tool_use_template(tokenizer)
    tokenizer = replace(add_tokens(tokenizer, options.add_tokens or ()), chat_template=source or default_template())
    turns = TurnFinder(template_of(tokenizer))
    if must_stop and turns.never_stops:
        raise UserError(
            "the chat template ends an answer with no token of its own, so the model would never learn to stop. End "
            "answers with {{ eos_token }}, name the end marker in --add-tokens, or pass --chat-template default."
        )
    return replace(tokenizer, stop_ids=tuple(dict.fromkeys(tokenizer.stop_ids + turns.stop_ids)))


def _without_tool_use_template(tokenizer: Tokenizer) -> Tokenizer:
    """It would take the place of a new template whenever there are tools, here and in transformers."""
    settings = json.loads(tokenizer.tokenizer_config)
    if kept := [item for item in settings.pop("chat_template", ()) if item["name"] != "tool_use"]:
        settings["chat_template"] = kept
    return replace(tokenizer, tokenizer_config=json.dumps(settings))


def add_tokens(tokenizer: Tokenizer, tokens: tuple[str, ...]) -> Tokenizer:
    """Add non-special tokens, which messages may contain. A token that is already known keeps its id."""
    present = {token.content: token for token in tokenizer.backend.get_added_tokens_decoder().values()}
    if all(token_text in present and not present[token_text].special for token_text in tokens):
        return tokenizer
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    backend.add_tokens([tokenizers.AddedToken(new, normalized=False) for new in tokens if new not in present])
    if len(set(ids := backend.get_vocab().values())) < len(ids):
        raise UserError("this tokenizer's ids have gaps, so a new token would take an id in use. Drop --add-tokens.")
    definition = json.loads(backend.to_str())
    for token in definition["added_tokens"]:
        token["special"] &= token["content"] not in tokens
    return replace(tokenizer, definition=json.dumps(definition, ensure_ascii=False))


def _read_template(choice: str | None, resumed: bool) -> str | None:
    """The text of --chat-template, or None to keep the tokenizer's own."""
    if choice == "default":
        return default_template()
    if not choice or "{{" in choice or "{%" in choice:
        return choice
    path = os.path.expanduser(choice)
    if resumed and not os.path.exists(path):  # a resumed run's tokenizer has the template already
        return None
    try:
        source = Path(path).read_text(encoding="utf-8-sig")
        if path.endswith(".json"):  # tokenizer_config.json or chat_template.json
            source = dict(json.loads(source)).get("chat_template", "")
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            f"--chat-template {choice} can't be read ({error}). Give a Jinja file, a template's text or `default`."
        ) from error
    if not isinstance(source, str) or "messages" not in source:
        raise UserError(f"--chat-template {choice} is not a chat template. Give a Jinja file that renders `messages`.")
    return source
