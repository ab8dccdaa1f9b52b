"""Training runs for the `recipe` suite, and the tokens and the time that one recipe needs to reach another's loss.

A loss doesn't depend on what else the machine does. So those runs go side by side, and are kept for the next command.
"""

import hashlib
import json
import math
import statistics
import sys
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from argonne.training.recipe import batch_size_for
from tools.bench import ours
from tools.bench.measure import ROOT, cores, in_turns

CONTEXT = 128  # `toy`'s
_TIMED_STEPS = 60
_QUIET = {"threads": 1, "compile": False, "eval_every": 0, "sample_every": 0, "checkpoint_every": 0}


@dataclass(frozen=True)
class Entry:
    """One training run, from `--preset toy`."""

    corpus: Path
    flags: Mapping[str, Any]
    tokens: int
    lr: float
    seed: int = 0

    @property
    def batch_size(self) -> int:
        return batch_size_for(self.tokens, CONTEXT, CONTEXT)

    def options(self) -> dict[str, Any]:
        own = {"data": self.corpus, "tokens": self.tokens, "batch_size": self.batch_size, "lr": self.lr}
        return {"preset": "toy", "seed": self.seed, "eval_tokens": 50_000, **own, **_QUIET, **self.flags}


def losses(entries: Iterable[Entry], work: Path) -> list[float]:
    """Each run's final validation loss."""
    with ThreadPoolExecutor(cores()) as pool:
        return list(pool.map(partial(_loss, work), entries))


def _loss(work: Path, entry: Entry) -> float:
    description = " ".join(ours.as_flags(entry.options()))
    digest = hashlib.sha256(description.encode() + entry.corpus.read_bytes())
    for source in (*sorted(ROOT.glob("argonne/model/*.py")), *ROOT.glob("argonne/*/recipe.py")):
        digest.update(source.read_bytes())
    digest.update((ROOT / "argonne/settings/presets.py").read_bytes())
    kept = work / "losses" / f"{digest.hexdigest()[:24]}.json"
    if not kept.exists():
        print(f"running {description}", file=sys.stderr, flush=True)
        loss = ours.train(entry.options(), work).evaluations[-1]["val_loss"]
        kept.parent.mkdir(exist_ok=True)
        kept.write_text(json.dumps({"flags": description, "loss": loss}))
    return json.loads(kept.read_text())["loss"]


def tokens_to_reach(goal: float, tokens: float, loss: float, gain_by_doubling: float) -> float:
    """Over a short range, the final loss falls in a line with the logarithm of a run's length."""
    return tokens * 2 ** ((loss - goal) / gain_by_doubling) if gain_by_doubling > 0 else math.nan


def seconds_a_token(entries: Mapping[str, Entry], work: Path, rounds: int) -> dict[str, float]:
    """The median step of short runs, one at a time and in turns."""

    def measure(entry: Entry) -> float:
        step_tokens = entry.batch_size * CONTEXT
        short = {"tokens": min(entry.tokens, _TIMED_STEPS * step_tokens), "log_every": 1, "eval_tokens": 1000}
        timed = replace(entry, flags={**entry.flags, **short})
        return ours.train(timed.options(), work).step_seconds(warmup=2) / step_tokens

    results = in_turns({name: partial(measure, entry) for name, entry in entries.items()}, rounds)
    return {name: statistics.median(seconds) for name, seconds in results.items()}
