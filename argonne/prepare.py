"""Tokenize text into a store ahead of time, so that GPU hours are spent only on training."""

import json
import shlex
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import FlagCreatePairsOff, arg

from argonne.cli import parse, run
from argonne.console import plural, printable
from argonne.data.options import DEFAULT_EVAL_TOKENS, DataOptions
from argonne.data.readers.base import describe_skips
from argonne.data.store.executors import Executor
from argonne.errors import UserError
from argonne.records import Given
from argonne.settings.flags import given, group, with_config
from argonne.settings.options import PresetName, TrainOptions
from argonne.settings.presets import under_preset

if TYPE_CHECKING:
    from argonne.data.corpus import Corpus

OVERVIEW = """
usage: argonne prepare --data PATH... [FLAGS]

Tokenize text into a store, which `train` can read directly. The same command again does only what is missing.

  argonne prepare --data data/ --preset 125m
  argonne prepare --data 'crawl/*.jsonl.zst' --store stores/crawl --jobs 8

  --data PATH...     Arrow, Parquet, JSON, CSV, text or token files, as files, folders or globs
  --store DIR        A folder of its own for the store. Default: the cache
  --tokenizer NAME   A tokenizer.json, a folder or a Hub id. Default: train one on the data
  --preset NAME      Give a new tokenizer this preset's vocabulary size
  --jobs N           How many shards to tokenize at a time. Default: one, on all cores
  --executor NAME    What runs the jobs: local, slurm or ray. Default: local
"""


@dataclass(frozen=True)
class PrepareOptions:
    """Tokenize text into a store, which `train` can read directly."""

    text: DataOptions
    tokenizing: Executor
    store: Annotated[Given[str], arg(metavar="DIR")] = None
    """A folder of its own for the store, instead of the cache. Run it again with more files to add them."""
    preset: Given[PresetName] = None
    """Use this preset's vocabulary size."""
    config: Given[str] = None
    """A YAML file for `train`. Its data settings are used."""
    json: FlagCreatePairsOff[bool] = False
    """Print the counts and the ids' SHA-256 as JSON."""


def main(argv: list[str] | None = None) -> int:
    options = parse(PrepareOptions, argv, "prepare", OVERVIEW)
    from argonne.data.corpus import prepare_corpus, stored
    from argonne.data.store.given import StoreFolder

    flags = under_preset(with_config(TrainOptions, given(options)))
    text = group(DataOptions, flags)
    text.check()
    options.tokenizing.check()
    if text.streaming:
        raise UserError("a stream has no token store, so there is nothing to prepare. Drop --streaming.")
    folder = StoreFolder(options.store, text) if options.store else None
    if folder:
        text = replace(text, cache_dir=str(folder.path))
    corpus, tokenizer = prepare_corpus(text, folder.tokenizer() if folder else None, executor=options.tokenizing)
    if folder:
        folder.publish(stored(corpus.sources)[0].store)
    summary = summarize(corpus, folder.path if folder else None)
    if options.json:
        print(json.dumps(summary))
    else:
        print(corpus.preview(tokenizer))
        print(printable(format_summary(summary, corpus.describe_duplicates())))
    return 0


def summarize(corpus: "Corpus", store_folder: Path | None = None) -> dict[str, Any]:
    """What --json prints. It covers all of --data, including the held-out tokens."""
    from argonne.data.corpus import stored
    from argonne.data.store.checksums import sha256_of

    sources = stored(corpus.sources)
    val_folders = [source.folder for source in stored(corpus.val_sources)]
    folders = [str(store_folder or source.folder) for source in sources]
    stores = [source.store for source in sources]
    counts = [store.manifest.counts for store in stores]
    documents = sum(count.documents for count in counts)
    tokens = sum(count.tokens for count in counts)
    text_bytes = sum(count.text_bytes for count in counts)
    longest = max(count.longest for count in counts)
    skipped = sum((Counter(count.skipped) for count in counts), Counter[str]())
    within = list(accumulate(map(sum, zip(*(count.lengths for count in counts), strict=True))))  # [i]: 2**i tokens
    sha256 = sources[0].identity

    command = ["python", "-m", "argonne.train", "--data", *folders]
    if val_folders:
        command += ["--val-data", *val_folders]
    if corpus.eval_tokens != DEFAULT_EVAL_TOKENS:
        command += ["--eval-tokens", str(corpus.eval_tokens)]
    if len(sources) > 1:
        command += ["--mix", *(f"{weight:.15g}" for weight in corpus.weights)]
        sha256 = sha256_of(ids for store in stores for ids in store.read_in_order())
    if corpus.document_masks:
        command.append("--document-masks")
    return {
        "documents": documents,
        "tokens": tokens,
        "skipped": skipped.total(),
        "duplicates": corpus.duplicates,
        "val_overlap": corpus.val_overlap,
        "sha256": sha256,
        "skipped_by_reason": dict(skipped),
        "text_bytes": text_bytes,
        "bytes_per_token": text_bytes / tokens,
        "lengths": {
            "shortest": min(count.shortest for count in counts),
            "mean": round(tokens / documents),
            "longest": longest,
            "half_within": min(longest, 2 ** bisect_left(within, 0.5 * documents)),
            "most_within": min(longest, 2 ** bisect_left(within, 0.99 * documents)),
        },
        "stores": folders,
        "command": shlex.join(command),
    }


def format_summary(summary: dict[str, Any], duplicates: Sequence[str] = ()) -> str:
    documents = plural(summary["documents"], "document")
    lines = [f"{documents}, {summary['tokens']:,} tokens, {summary['bytes_per_token']:.2f} bytes per token"]
    if summary["documents"] > 1:
        lengths = (
            "lengths: {shortest:,} to {longest:,} tokens, {mean:,} on average; "
            "half have at most {half_within:,} and 99% at most {most_within:,}"
        )
        lines.append(lengths.format(**summary["lengths"]))
    lines += [describe_skips(summary["skipped_by_reason"]), *duplicates, "train on it with:", f"  {summary['command']}"]
    return "\n".join(lines)


if __name__ == "__main__":
    run(main)
