"""The jobs that the prepare benchmark compares. Each times its own work, excluding imports."""

import json
import os
import time
from collections import deque
from pathlib import Path
from typing import Any

import tokenizers

from argonne.data.corpus import prepare_corpus
from argonne.data.options import DataOptions
from argonne.data.store import parts
from argonne.data.store.executors import Executor
from tools.bench.measure import peak_memory, serve

BARE_BATCH = 1000
BLOCK_SIZE, BATCH_SIZE = 1024, 64


def bare(job: dict[str, Any]) -> dict[str, Any]:
    """Time `encode_batch_fast` alone, on documents that are already in memory, discarding its results."""
    backend = tokenizers.Tokenizer.from_file(str(Path(job["tokenizer"], "tokenizer.json")))
    backend.encode_special_tokens = True
    with open(job["data"], encoding="utf-8") as file:
        texts = [json.loads(line)["text"] for line in file]
    start = time.perf_counter()
    batches = (texts[first : first + BARE_BATCH] for first in range(0, len(texts), BARE_BATCH))
    deque((backend.encode_batch_fast(batch, add_special_tokens=False) for batch in batches), maxlen=0)
    return {"seconds": time.perf_counter() - start}


def datatrove(job: dict[str, Any]) -> dict[str, Any]:
    """Time datatrove's reader and tokenizer in this process, without the shuffling that it does by default."""
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    data = Path(job["data"])
    reader = JsonlReader(str(data.parent), glob_pattern=data.name, recursive=False)
    definition = str(Path(job["tokenizer"], "tokenizer.json"))
    writer = DocumentTokenizer(job["cache"], definition, eos_token="<|end_of_text|>", shuffle_documents=False)
    start = time.perf_counter()
    writer.run(reader.run())
    return {"seconds": time.perf_counter() - start}


def prepare(job: dict[str, Any]) -> dict[str, Any]:
    if "shards" in job:  # tiny files stand for large ones, and this is not what is timed
        parts.UNGROUPED_FILES = job["shards"]
        os.fsync = lambda fd: None
    options = DataOptions(data=(job["data"],), tokenizer=job["tokenizer"], cache_dir=job["cache"])
    start = time.perf_counter()
    corpus, _ = prepare_corpus(options, executor=Executor(job.get("jobs")))
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "peak_memory": peak_memory(), "store": getattr(corpus.sources[0], "folder", None)}


def first_batch(job: dict[str, Any]) -> dict[str, Any]:
    """Time opening a store and reading one batch, at an epoch's start or, as on a resume, at its end."""
    start = time.perf_counter()
    corpus, tokenizer = prepare_corpus(DataOptions(data=(job["data"],)))
    sequences = corpus.sequences_per_epoch(BLOCK_SIZE) - 1
    cursor = {"sources": [{"rows": sequences, "tokens": sequences * BLOCK_SIZE}]} if job["resume"] else None
    next(corpus.batches(tokenizer, BLOCK_SIZE, BATCH_SIZE, 0, cursor))
    return {"seconds": time.perf_counter() - start, "peak_memory": peak_memory()}


def main(job: dict[str, Any]) -> dict[str, Any]:
    return {"bare": bare, "datatrove": datatrove, "prepare": prepare, "first_batch": first_batch}[job["task"]](job)


if __name__ == "__main__":
    serve(main)
