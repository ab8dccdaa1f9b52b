"""The `evaluate` command: score a model on any text or conversations, and on benchmarks."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from tqdm import tqdm
from tyro.conf import FlagCreatePairsOff, arg

from argonne.checkpoint.logs import as_json
from argonne.cli import parse, run
from argonne.console import format_count, is_interactive, printable, throttled, warn
from argonne.data.chat.options import ChatOptions, LabelOptions
from argonne.data.options import DataOptions, Format
from argonne.errors import UserError
from argonne.inference.options import PlacedModelOptions
from argonne.ownership import is_run
from argonne.records import Given, Paths
from argonne.settings.flags import Flags, given, group

if TYPE_CHECKING:
    from argonne.batch import Batch
    from argonne.data.tokenizer import Tokenizer
    from argonne.model.gpt import GPT

OVERVIEW = """
usage: argonne evaluate MODEL [--data PATH...] [--tasks TASK...] [FLAGS]

Score a model on all of some text or conversations (loss, perplexity and bits per byte), on benchmarks, or on both.

  argonne evaluate pretrained --data news.txt 'code/*.py'    each item apart, and all together
  argonne evaluate finetuned --data chats.jsonl              the answers alone
  argonne evaluate pretrained --tasks piqa hellaswag --json

MODEL is a .pth, a run's folder (its newest checkpoint), a Hugging Face folder, an adapter or a Hub id.
"""
BATCH_TOKENS = 4096

_INHERITED = ("block_size", "document_masks", "mask_between", "drop_reasoning", "train_on_all")
_SCORES = """\
loss           {val_loss:.4f}
perplexity     {val_ppl:.2f}
bits per byte  {val_bpb:.4f}
scored         {tokens:,} tokens, {bytes:,} bytes"""
_SOURCE_SCORES = "loss {val_loss:.4f}, {val_bpb:.4f} bits per byte, {tokens:,} tokens, {bytes:,} bytes"


@dataclass(frozen=True, kw_only=True)
class Options(PlacedModelOptions):
    """Score a model on text, conversations or benchmarks."""

    data: Paths = None
    """Files, folders, globs or hf://datasets/OWNER/NAME, as for `train` or `finetune`. Each item is scored apart."""
    tasks: Annotated[Given[tuple[str, ...]], arg(metavar="TASK...")] = None
    """Benchmarks: a name such as hellaswag or piqa, NAME=FILE, or a file of query, choices and gold."""
    text_column: Annotated[Given[tuple[str]], arg(metavar="COLUMN")] = None
    """The column of text or ids, or a template like '{q}\\n{a}'."""
    format: Given[Format] = None
    """The format of the files. By default each file's suffix says it."""
    separator: Annotated[Given[str], arg(metavar="TEXT")] = None
    """What ends a document inside a text file."""
    encoding: Given[str] = None
    """The files' encoding, such as cp1251. By default detected."""
    skip_documents: Given[int] = None
    """Pass over this many documents at the start of each item."""
    max_documents: Given[int] = None
    """Read no more than this many documents of each item."""
    eval_tokens: Given[int] = None
    """Score no more than this many tokens, in equal shares of the items."""
    skip_bad_rows: FlagCreatePairsOff[bool] = False
    """Count broken rows and go on, instead of stopping at the first."""
    document_masks: Given[bool] = None
    """Keep attention and positions inside each packed document. By default as in the model's run."""
    cache_dir: Given[str] = None
    """Where the token stores of `prepare` are looked for. By default ARGONNE_CACHE, else the user's cache folder."""
    block_size: Given[int] = None
    """The tokens in a scored sequence. By default the run's, else the context. A rotary model may take more."""
    batch_size: Given[int] = None
    """The sequences to run at once. It changes speed and memory, never the result."""
    json: FlagCreatePairsOff[bool] = False
    """Print val_loss, val_ppl, val_bpb, tokens, bytes, sources and tasks as JSON."""
    conversations: LabelOptions

    def batch_tokens(self, block_size: int) -> int:
        return self.batch_size * block_size if self.batch_size else BATCH_TOKENS


def main(argv: list[str] | None = None) -> int:
    options = parse(Options, argv, "evaluate", OVERVIEW)
    if options.data:
        group(DataOptions, given(options)).check()
    elif not options.tasks:
        raise UserError("there is nothing to score. Give --data some text, or --tasks a benchmark such as piqa.")
    group(ChatOptions, given(options)).check()
    for flag, value in (("--block-size", options.block_size), ("--batch-size", options.batch_size)):
        if value is not None and value < 1:
            raise UserError(f"{flag} is {value}, but must be at least 1.")

    from argonne.data.readers.tasks import load_tasks

    tasks = load_tasks(options.tasks or ())  # a bad one fails before torch and the model are loaded

    from argonne.inference.local import token_logprobs
    from argonne.inference.scores import NOT_CAUSAL
    from argonne.inference.tasks import EncodedTask, describe_task

    model, tokenizer, settings = _load(options)
    results: dict[str, Any] = {}

    def show(line: str) -> None:
        if not options.json:
            print(printable(line), flush=True)

    if not model.causal:
        results["causal"] = False
        show(NOT_CAUSAL)
    if options.data:
        results |= _score_data(options, model, tokenizer, settings)
        show(_SCORES.format(**results))
        for name, source in results.get("sources", {}).items():
            show(f"  {name}: {_SOURCE_SCORES.format(**source)}")
    block_size = options.block_size or model.config.block_size
    for task in tasks:
        encoded = EncodedTask(task, tokenizer, block_size)
        batches = _with_progress(encoded.batches(options.batch_tokens(block_size)))
        metrics = encoded.metrics(token_logprobs(model, batch) for batch in batches)
        results.setdefault("tasks", {})[task.name] = metrics
        show(f"{task.name:<14} {describe_task(metrics)}")
    if options.json:
        print(json.dumps(as_json(results)))
    return 0


def _load(options: Options) -> tuple["GPT", "Tokenizer", Flags]:
    """The model, with room for --block-size, and the settings of the run whose folder or checkpoint it is in."""
    from argonne.api import load
    from argonne.checkpoint.load import Checkpoint, locate
    from argonne.parallel.devices import tune_allocator
    from argonne.reporting.runs import Run

    tune_allocator()
    found = locate(options.model)
    source: Any = options.model
    settings = {}
    if isinstance(found, Checkpoint):
        source = found
        settings = found.header.settings
    elif found.name in ("final", "adapter") and is_run(found.parent):
        settings = Run(found.parent, found.name).settings
    model, tokenizer = load(source, **options.for_load())

    context = model.config.block_size
    if options.block_size and options.block_size > context:
        if model.config.classic:
            raise UserError(f"--block-size is {options.block_size}, but the model's context holds {context}. Lower it.")
        warn(f"the model's context is {context}, so it has not been trained on the later positions.")
        model.config = replace(model.config, block_size=options.block_size)
    return model, tokenizer, settings


def _score_data(options: Options, model: "GPT", tokenizer: "Tokenizer", settings: Flags) -> dict[str, Any]:
    """The scores of all of --data, and of each item. They are read as the model's run read its own, by default."""
    from argonne.data.chat.scoring import conversation_batches, holds_conversations
    from argonne.data.corpus import scoring_batches
    from argonne.inference.local import score
    from argonne.inference.scores import Score

    flags = {name: settings[name] for name in _INHERITED if name in settings} | given(options)
    data = group(DataOptions, flags)
    chat = group(ChatOptions, flags)
    block_size = min(flags.get("block_size", math.inf), model.config.block_size)
    batch_size = max(options.batch_tokens(block_size) // block_size, 1)
    expects_chat = "model" in settings or chat != ChatOptions()  # only `finetune` has --model
    items = data.data or ()
    share = data.eval_tokens and max(data.eval_tokens // len(items), 1)

    batches = {}  # every item is found before the first is scored
    for item in items:
        one = replace(data, data=(item,), eval_tokens=share)
        if holds_conversations(one, chat, expects_chat):
            batches[item] = conversation_batches(one, chat, tokenizer, block_size, batch_size)
        else:
            batches[item] = scoring_batches(one, tokenizer, block_size, batch_size)
    scores = {item: score(model, tokenizer, _with_progress(own)) for item, own in batches.items()}

    def figures(scored: Score) -> dict[str, Any]:
        return {**scored.metrics(), "tokens": scored.tokens, "bytes": scored.bytes}

    results = figures(sum(scores.values(), Score()))
    if not math.isfinite(results["val_loss"]):
        warn("the loss is not finite. The model has diverged, or it overflows in this --precision.")
    if len(scores) > 1:
        results["sources"] = {item: figures(scored) for item, scored in scores.items()}
    return results


def _with_progress(batches: Iterable["Batch"]) -> Iterator["Batch"]:
    """A bar in a terminal, and now and then a line in a log file."""
    tokens = 0
    log_progress = throttled()
    with tqdm(
        desc="scoring", unit=" tokens", unit_scale=True, leave=False, delay=1, disable=not is_interactive()
    ) as bar:
        for batch in batches:
            yield batch
            tokens += batch.labelled
            bar.update(batch.labelled)
            if bar.disable:
                log_progress(f"scored {format_count(tokens)} tokens")


if __name__ == "__main__":
    run(main)
