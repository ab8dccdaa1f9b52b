"""What a new run is told about its data: a source that it repeats too often, and benchmarks that it trains on."""

import numpy as np

from argonne.console import log, plural, warn
from argonne.data.corpus import Corpus
from argonne.data.readers.tasks import Task
from argonne.data.store.overlap import overlapping
from argonne.files import cache_folder
from argonne.job.new_run import ResolvedConfig

MANY_EPOCHS = 40


def check_data(resolved: ResolvedConfig, tasks: tuple[Task, ...]) -> None:
    data, tokenizer, recipe = resolved.data, resolved.tokenizer, resolved.recipe
    if not data or not tokenizer or resolved.checkpoint:
        return
    passes = recipe.steps * recipe.batch_size / data.sequences_per_epoch(recipe.block_size)
    for source, share in zip(data.sources, data.shares, strict=True):
        if (epochs := passes * data.train_tokens * share / source.train_tokens) > MANY_EPOCHS:
            warn(
                f"this run passes over {source.name} {epochs:,.0f} times, and the model will learn it by heart. "
                "Check that --data is all the text that you meant, or train for fewer steps."
            )
    if tasks and isinstance(data, Corpus):
        texts = [np.array(tokenizer.encode(example.text), np.uint32) for task in tasks for example in task.examples]
        found = iter(overlapping(texts, data.sources, tokenizer, cache_folder(resolved.flags.get("cache_dir"))))
        for task in tasks:
            leaked = sum(bool(next(found).any()) for _ in task.examples)
            log(f"{task.name}: {leaked:,} of {plural(len(task.examples), 'example')} overlap {data.describe_scan()}")
