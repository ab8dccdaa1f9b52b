"""Conversations for `evaluate`, which also takes plain text, and so has to tell the two apart."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from argonne.batch import Batch
from argonne.console import log, plural
from argonne.data.chat.conversations import Conversations, describe_losses, val_source
from argonne.data.chat.formats import Columns, conversation_records, recognise
from argonne.data.chat.options import ChatOptions
from argonne.data.chat.tokenize import ExampleSettings, chat_tokenizer, today_for, tokenize_conversations
from argonne.data.options import DATA_VERSION, DataOptions
from argonne.data.readers.base import SkipCounter, format_of
from argonne.data.store.inputs import Input, find_inputs
from argonne.data.store.tokens import TokenStore
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError
from argonne.files import cache_folder

_PROBE_RECORDS = 100


def holds_conversations(data: DataOptions, chat: ChatOptions, expected: bool) -> bool:
    """Whether an item's first rows have a conversation. What is plain text as well counts only if it is `expected`."""
    if chat.prompt_column or chat.response_column:
        return True
    item = _find(data)
    reading = item.reading
    files = [file for file in item.files[:1] if expected or format_of(file, reading.format) != "text"]
    with suppress(UserError):  # the reader of text will name the fault
        for record in islice(conversation_records(files, SkipCounter(reading.skip_bad_rows), reading), _PROBE_RECORDS):
            row = record.values
            if not expected and (isinstance(row.get(reading.text_column or "text"), str) or "input_ids" in row):
                break
            with suppress(UserError):
                conversation, _ = recognise(row, Columns(text=reading.text_column))
                if conversation.messages:
                    return True
    return False


def conversation_batches(
    data: DataOptions, chat: ChatOptions, tokenizer: Tokenizer, block_size: int, batch_size: int
) -> Iterator[Batch]:
    """Batches of an item's conversations, labelled and packed as a fine-tune's validation is."""
    item = _find(data)
    tokenizer = chat_tokenizer(tokenizer, chat)
    settings = ExampleSettings(tokenizer, chat, item.reading, block_size, today_for(tokenizer))
    store = tokenize_conversations(item.name, item.files, settings, cache_folder(data.cache_dir))
    log(f"{item.name}: {plural(store.manifest.examples, 'conversation')}, {describe_losses(store.manifest)}")
    source = val_source(item.name, store, data.eval_tokens or sys.maxsize, DATA_VERSION)
    conversations = Conversations((), (), (source,), block_size)
    return (batch for _, batch in conversations.validation(tokenizer, block_size, batch_size))


def _find(data: DataOptions) -> Input[TokenStore]:
    (item,) = find_inputs(data, (), TokenStore, lambda *_: False, DATA_VERSION, validation=False, split="validation")
    return item
