"""The wall time of each command and Python entry point, start-up included, on a small model and a ten times larger."""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

from argonne.console import format_bytes
from tools.bench.measure import count_rounds, in_turns, peer_python, run_command
from tools.bench.ours import as_flags
from tools.bench.prepare import varied_documents, write_corpus
from tools.bench.table import Figure, ratio, section, table

SIZES = {"10m": 2_000_000, "125m": 20_000_000}  # a preset, and its bytes of text
QUICK_SIZES = {"toy": 100_000, "10m": 200_000}
TRAINING = {"block_size": 128, "batch_size": 2, "eval_tokens": 256, "sample_every": 0, "device": "cpu", "workers": 1}
NEW_TOKENS = 32
CHATS = "chats.jsonl"

LOAD = "import argonne, sys, torch; model, _ = argonne.load(sys.argv[1])"
PEER_LOAD = "import sys, torch, transformers; model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
GENERATE = f"model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens={NEW_TOKENS}"
SAVE = "model.save_pretrained(sys.argv[2])"


def commands(preset: str, data: Path, folder: Path) -> dict[str, list[object]]:
    """They run in this order, since the later ones read what the earlier ones write."""
    out = folder / "run"
    argonne = [sys.executable, "-m", "argonne"]
    text = {"data": str(data), "preset": preset, "cache_dir": str(folder / "cache")}
    keywords = text | TRAINING | {"compile": False}
    train = [*argonne, "train", *as_flags(keywords), "--out", out]
    ours = [sys.executable, "-c"]
    peer = [peer_python(), "-c"]
    final = out / "final"
    chats = {"model": final, "data": folder / CHATS, "cache_dir": folder / "cache", "out": folder / "chat"}
    return {
        "import torch, for scale": [*ours, "import torch"],
        "train --help": [*argonne, "train", "--help"],
        "prepare, with a new tokenizer": [*argonne, "prepare", *as_flags(text)],
        "train --dry-run": [*train, "--steps", 2, "--dry-run"],
        "train: two steps and a save": [*train, "--steps", 2],
        "train: resume for one more": [*train, "--steps", 3],
        "evaluate, 2,048 tokens": [*argonne, "evaluate", out, "--data", data, "--eval-tokens", 2048],
        f"generate, {NEW_TOKENS} tokens": [*argonne, "generate", out, "--max-new-tokens", NEW_TOKENS],
        "export": [*argonne, "export", out, "--out", folder / "exported"],
        "export --format gguf": [*argonne, "export", out, "--format", "gguf", "--out", folder / "model.gguf"],
        "report": [*argonne, "report", out, "--out", folder / "report.html"],
        "inspect": [*argonne, "inspect", out, "--step", 3],
        "finetune: tokenize, and two steps": [*argonne, "finetune", *as_flags(chats | TRAINING), "--steps", 2],
        "fit: two steps": [*ours, f"import argonne; argonne.fit(**{keywords}, steps=2, out={str(folder / 'fit')!r})"],
        "load and generate": [*ours, f"{LOAD}; {GENERATE}, temperature=0)", final],
        "load and generate, in transformers": [*peer, f"{PEER_LOAD}; {GENERATE}, do_sample=False)", final],
        "load and save_pretrained": [*ours, f"{LOAD}; {SAVE}", final, folder / "saved"],
        "load and save_pretrained, in transformers": [*peer, f"{PEER_LOAD}; {SAVE}", final, folder / "peer"],
    }


def seconds(preset: str, size: int, source: str, work: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=work) as name:
        data = Path(name, "text.jsonl")
        write_corpus(data, varied_documents(source, size))
        rows = ({"question": text[:80], "answer": text[80:]} for text in varied_documents(source, size))
        Path(name, CHATS).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return {title: run_command(words).seconds for title, words in commands(preset, data, Path(name)).items()}


def run(text: Path, work: Path, quick: bool) -> str:
    sizes = QUICK_SIZES if quick else SIZES
    source = text.read_text(encoding="utf-8")
    contestants = {preset: partial(seconds, preset, size, source, work) for preset, size in sizes.items()}
    small, large = in_turns(contestants, count_rounds(quick)).values()
    rows = []
    for title in small[0]:
        before, after = (Figure([times[title] for times in rounds]) for rounds in (small, large))
        rows.append((title, f"{before:.1f}", f"{after:.1f}", ratio(after, before)))
    columns = [f"{preset}, {format_bytes(size)}" for preset, size in sizes.items()]
    return section(
        "Commands",
        "Seconds in a new process, by preset and size of text. A step is two sequences of 128 tokens, uncompiled.",
        table(("", *columns, "Growth"), rows),
    )
