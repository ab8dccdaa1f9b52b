"""The `evaluate` command: score a model on any text, and on benchmarks."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Annotated, Any

from tqdm import tqdm
from tyro.conf import FlagCreatePairsOff, arg

from argonne.cli import parse, run
from argonne.console import format_count, is_interactive, printable, throttled, warn
from argonne.data.options import DataOptions, Format
from argonne.errors import UserError
from argonne.inference.options import PlacedModelOptions
from argonne.records import Given, Paths

if TYPE_CHECKING:
    from argonne.batch import Batch

BATCH_TOKENS = 4096


@dataclass(frozen=True, kw_only=True)
class Options(PlacedModelOptions):
    """Score a model on all of some text (loss, perplexity and bits per byte), on benchmarks, or on both."""

    data: Paths = None
    """Files, folders, globs or hf://datasets/OWNER/NAME, as for `train`."""
    tasks: Annotated[Given[tuple[str, ...]], arg(metavar="TASK...")] = None
    """Benchmarks: a name such as hellaswag or piqa, NAME=FILE, or a file of query, choices and gold."""
    text_column: Annotated[Given[tuple[str]], arg(metavar="COLUMN")] = None
    """The column of text or ids, or a template like '{q}\\n{a}'."""
    format: Given[Format] = None
    """The format of the files. By default each file's suffix says it."""
    encoding: Given[str] = None
    """The files' encoding, such as cp1251. By default detected."""
    skip_documents: Given[int] = None
    """Pass over this many documents at the start of the data."""
    max_documents: Given[int] = None
    """Read no more than this many documents."""
    eval_tokens: Given[int] = None
    """Score no more than this many tokens."""
    skip_bad_rows: FlagCreatePairsOff[bool] = False
    """Count broken rows and go on, instead of stopping at the first."""
    document_masks: FlagCreatePairsOff[bool] = False
    """Keep attention and positions inside each packed document."""
    cache_dir: Given[str] = None
    """Where the token stores of `prepare` are looked for. By default ARGONNE_CACHE, else the user's cache folder."""
    block_size: Given[int] = None
    """The tokens in a scored sequence. By default the model's context, which a rotary model may exceed."""
    batch_size: Given[int] = None
    """The sequences to run at once. It changes speed and memory, never the result."""
    json: FlagCreatePairsOff[bool] = False
    """Print val_loss, val_ppl, val_bpb, tokens, bytes and tasks as JSON."""


def main(argv: list[str] | None = None) -> int:
    options = parse(Options, argv, "evaluate")
    shared = [field.name for field in fields(DataOptions) if hasattr(options, field.name)]
    data = DataOptions(**{name: getattr(options, name) for name in shared})
    if options.data:
        data.check()
    elif not options.tasks:
        raise UserError("there is nothing to score. Give --data some text, or --tasks a benchmark such as piqa.")
    for flag, value in (("--block-size", options.block_size), ("--batch-size", options.batch_size)):
        if value is not None and value < 1:
            raise UserError(f"{flag} is {value}, but must be at least 1.")

    from argonne.data.readers.tasks import load_tasks

    tasks = load_tasks(options.tasks or ())  # a bad one fails before torch and the model are loaded

    from argonne.api import load
    from argonne.data.corpus import scoring_batches
    from argonne.inference.local import score, token_logprobs
    from argonne.inference.scores import NOT_CAUSAL
    from argonne.inference.tasks import EncodedTask, describe_task
    from argonne.parallel.devices import tune_allocator

    tune_allocator()
    model, tokenizer = load(options.model, **options.for_load())
    context = model.config.block_size
    block_size = options.block_size or context
    if block_size > context:
        if model.config.classic:
            raise UserError(f"--block-size is {block_size}, but the model's context holds {context}. Lower it.")
        warn(f"the model's context is {context}, so it has not been trained on the later positions.")
        model.config = replace(model.config, block_size=block_size)
    batch_tokens = options.batch_size * block_size if options.batch_size else BATCH_TOKENS
    results: dict[str, Any] = {}

    def show(line: str) -> None:
        if not options.json:
            print(printable(line), flush=True)

    if not model.causal:
        results["causal"] = False
        show(NOT_CAUSAL)
    if options.data:
        batches = scoring_batches(data, tokenizer, block_size, max(batch_tokens // block_size, 1))
        total = score(model, tokenizer, _with_progress(batches))
        if not math.isfinite(total.loss):
            warn("the loss is not finite. The model has diverged, or it overflows in this --precision.")
        means = total.metrics()
        show(f"loss           {means['val_loss']:.4f}")
        show(f"perplexity     {means['val_ppl']:.2f}")
        show(f"bits per byte  {means['val_bpb']:.4f}")
        show(f"scored         {total.tokens:,} tokens, {total.bytes:,} bytes")
        results |= {name: value if math.isfinite(value) else None for name, value in means.items()}
        results.update(tokens=total.tokens, bytes=total.bytes)
    for task in tasks:
        encoded = EncodedTask(task, tokenizer, block_size)
        batches = _with_progress(encoded.batches(batch_tokens))
        metrics = encoded.metrics(token_logprobs(model, batch) for batch in batches)
        results.setdefault("tasks", {})[task.name] = metrics
        show(f"{task.name:<14} {describe_task(metrics)}")
    if options.json:
        print(json.dumps(results))
    return 0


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
