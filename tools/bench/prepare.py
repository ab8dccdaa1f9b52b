"""How fast `prepare` is, how it grows with the data, and what streaming costs in training."""

import json
import random
import string
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from argonne.console import format_bytes
from argonne.data.tokenizer.files import save_tokenizer
from argonne.data.tokenizer.train import train_tokenizer
from argonne.files import remove
from tools.bench import ours
from tools.bench.measure import cores, count_rounds, in_turns, run_job
from tools.bench.table import Figure, ratio, section, table

VOCAB_SIZE = 8192
DOCUMENT_CHARS = 4000
WARMUP_STEPS = 5
FILES = 16

Results = list[dict[str, Any]]


def run(text: Path, work: Path, quick: bool) -> str:
    size, rounds = 1_000_000 if quick else 100_000_000, count_rounds(quick)
    source = text.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory(dir=work) as name:
        folder = Path(name)
        small, large, whole = folder / "small.jsonl", folder / "large.jsonl", folder / "small.txt"
        for path, length in {small: size, large: 10 * size, whole: size}.items():
            write_corpus(path, varied_documents(source, length))
        write_files(folder / "files", varied_documents(source, size), FILES)
        save_tokenizer(train_tokenizer([source], VOCAB_SIZE), folder / "tokenizer")
        contestants = {
            "bare encode_batch_fast": partial(_job, "bare", small),
            "prepare, JSON Lines": partial(_prepare, small),
            "prepare, one text file": partial(_prepare, whole),
            f"prepare, {FILES} files": partial(_prepare, folder / "files"),
            f"the same with --jobs {cores()}": partial(_prepare, folder / "files", jobs=cores()),
            "datatrove, JSON Lines": partial(_prepare, small, "datatrove"),
        }
        results = in_turns(contestants, rounds)
        larger = in_turns({"prepare, ten times the text": partial(_prepare, large)}, 1).popitem()[1]
        growth = _growth({size: results["prepare, JSON Lines"], 10 * size: larger}, 1 if quick else 5)
        shards = _many_shards(folder, source, size, quick)
        return section("Preparing data", _speed(results, size), growth, shards, _streaming(small, rounds, quick))


def varied_documents(source: str, size: int) -> Iterator[str]:
    """Make `size` bytes from copies of the source. Each is split differently and has letters swapped, for new words."""
    rng = random.Random(0)
    while True:
        letters = "".join(rng.sample(string.ascii_lowercase, 4))
        copy, start = source.translate(str.maketrans(letters, letters[::-1])), 0
        while start < len(copy):
            document = copy[start : (start := start + rng.randrange(100, 2 * DOCUMENT_CHARS))]
            yield document
            if (size := size - len(document.encode())) <= 0:
                return


def write_corpus(path: Path, documents: Iterator[str]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(
            documents if path.suffix == ".txt" else (json.dumps({"text": text}) + "\n" for text in documents)
        )


def write_files(folder: Path, documents: Iterator[str], count: int) -> None:
    folder.mkdir()
    texts = list(documents)
    for index in range(count):
        write_corpus(folder / f"{index:05}.jsonl", iter(texts[index::count]))


def _job(task: str, data: Path, **more: object) -> dict[str, Any]:
    return run_job(
        "tools.bench.prepare_job", {"task": task, "data": data, "tokenizer": data.parent / "tokenizer", **more}
    )


def _prepare(data: Path, task: str = "prepare", **more: object) -> dict[str, Any]:
    cache = data.with_name(f"{data.name}.{task}")
    remove(cache)
    return _job(task, data, cache=cache, **more)


def _figure(results: Results, name: str, scale: float = 1.0) -> Figure:
    return Figure([scale * result[name] for result in results])


def _speed(results: dict[str, Results], size: int) -> str:
    speeds = {name: Figure([size / 1e6 / run["seconds"] for run in runs]) for name, runs in results.items()}
    bare = next(iter(speeds.values()))
    header = [f"{format_bytes(size)}, a given tokenizer", "MB/s", "against bare"]
    return table(header, [[name, f"{speed:.2f}", ratio(speed, bare)] for name, speed in speeds.items()])


def _growth(prepared: dict[int, Results], rounds: int) -> str:
    rows = {
        "prepare, s": [_figure(runs, "seconds") for runs in prepared.values()],
        "prepare's peak memory, MB": [_figure(runs, "peak_memory", 1e-6) for runs in prepared.values()],
    }
    for name, resume in {"store to first batch, ms": False, "the same on resume, ms": True}.items():
        contestants = {
            f"opening the store of {format_bytes(size)}": partial(
                _job, "first_batch", Path(runs[-1]["store"]), resume=resume
            )
            for size, runs in prepared.items()
        }
        rows[name] = [_figure(runs, "seconds", 1e3) for runs in in_turns(contestants, rounds).values()]
    cells = [[name, f"{small:,.1f}", f"{large:,.1f}", ratio(large, small)] for name, (small, large) in rows.items()]
    return table(["JSON Lines", *map(format_bytes, prepared), "growth"], cells)


def _many_shards(folder: Path, source: str, size: int, quick: bool) -> str:
    shards = 20 if quick else 10_000
    contestants = {}
    for length in (size, 10 * size):
        data = folder / f"shards-{length}"
        write_files(data, varied_documents(source, length), shards)
        store = Path(_prepare(data, shards=shards)["store"])
        contestants[f"{shards:,} shards, {format_bytes(length)}"] = partial(_job, "first_batch", store, resume=False)
    results = in_turns(contestants, 1 if quick else 5)
    rows = [
        [name, f"{_figure(runs, 'seconds', 1e3):,.0f}", f"{_figure(runs, 'peak_memory', 1e-6):,.0f}"]
        for name, runs in results.items()
    ]
    return table(["a store of", "to first batch, ms", "peak memory, MB"], rows)


def _streaming(data: Path, rounds: int, quick: bool) -> str:
    """Compare mean step times, since a median would hide the steps during which a window is tokenized."""
    layers, width, steps = 1, 32, 10 if quick else 600  # a tiny model, so that tokenizing costs the most
    options: dict[str, Any] = {"data": data, "tokenizer": data.parent / "tokenizer", "eval_tokens": 4096}
    options |= {"n_layer": layers, "n_head": 2, "n_embd": width, "block_size": 256, "batch_size": 16, "steps": steps}
    options |= {"log_every": 1, "eval_every": 0, "sample_every": 0, "checkpoint_every": 0, "compile": False}

    def tokens_per_s(streaming: bool) -> float:
        rows = ours.train(options | {"streaming": streaming or None}, data.parent).steps
        first, last = rows[WARMUP_STEPS], rows[-1]
        return (last["tokens"] - first["tokens"]) / (last["elapsed_s"] - first["elapsed_s"])

    results = in_turns({"from a store": partial(tokens_per_s, False), "streaming": partial(tokens_per_s, True)}, rounds)
    speeds = {name: Figure(values) for name, values in results.items()}
    header = [f"train, {layers} layer of width {width}, {steps} steps", "tokens/s", "against the store"]
    return table(
        header, [[name, f"{speed:,.0f}", ratio(speed, speeds["from a store"])] for name, speed in speeds.items()]
    )
