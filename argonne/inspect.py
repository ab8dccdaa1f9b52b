"""The `inspect` command: a step's text, the files that it came from, and its loss by the nearest checkpoint."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from tyro.conf import FlagCreatePairsOff, Positional, arg

from argonne.batch import IGNORE
from argonne.checkpoint.format import list_checkpoints
from argonne.checkpoint.logs import as_json
from argonne.cli import parse, run
from argonne.console import plural, printable
from argonne.data.loader import Row, batched
from argonne.errors import UserError
from argonne.inference.scores import NOT_CAUSAL
from argonne.records import Given
from argonne.training.skipped_steps import is_skipped

if TYPE_CHECKING:
    from argonne.api import ArgonneModel
    from argonne.job.stored import StoredRun

_BATCH_TOKENS = 4096
_SHOWN_CHARS = 100


@dataclass(frozen=True, kw_only=True)
class Options:
    """Show a step's text and the files that it came from, worst first by the nearest checkpoint's loss."""

    run: Annotated[Positional[Path], arg(metavar="RUN")]
    """The folder that was train's or finetune's --out. The run may still be going."""
    step: int
    """The step, counted from 1 as in the logs."""
    worst: int = 3
    """How many sequences to show whole. Each of the others gets a line."""
    plugin: Annotated[Given[str], arg(metavar="FILE")] = None
    """The Python file with the edit_model that the model was trained with."""
    device: str = "auto"
    """auto (a GPU if there is one), cpu, cuda or cuda:N."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The weights' dtype. auto is bf16 on a GPU that has it, else fp32."""
    json: FlagCreatePairsOff[bool] = False
    """Print the files and every sequence, whole, as JSON."""


def main(argv: list[str] | None = None) -> int:
    options = parse(Options, argv, "inspect")
    folder = options.run.expanduser()
    step = options.step
    saved = list_checkpoints(folder)
    if not saved:
        raise UserError(f"{folder} holds no checkpoint. Give a run's folder, once the run has saved one.")

    from argonne.api import load
    from argonne.checkpoint.load import newest_checkpoint
    from argonne.job.replay import batches_of
    from argonne.job.stored import StoredRun

    newest: Any = newest_checkpoint(folder, resuming=False)
    stored = StoredRun(newest, newest.header.state["data"]["kind"] == "conversations", branching=False)
    if not 1 <= step <= stored.state.recipe.steps:
        raise UserError(f"--step is {step}, but {folder} has steps 1 to {stored.state.recipe.steps}.")
    batches = batches_of(stored, step)

    nearest = min(sorted(saved), key=lambda at: abs(at - (step - 1)))  # the step began from the weights of the last
    checkpoint = newest
    if nearest < newest.header.step:
        checkpoint = newest_checkpoint(folder, before=nearest + 1, resuming=False) or newest
    model, _ = load(checkpoint, device=options.device, dtype=options.precision, plugin=options.plugin)
    *rolled_back, last = (_scored(rows, stored, model) for rows in batches)
    skipped = is_skipped(step, stored.settings.get("skip_steps", ()))
    if options.json:
        facts = {"step": step, "checkpoint": checkpoint.path, "skipped": skipped}
        print(json.dumps(as_json(facts | last | {"rolled_back": rolled_back})))
        return 0

    lines = [f"The losses are by {checkpoint.path}."]
    if not model.causal:
        lines.append(NOT_CAUSAL)
    for batch in rolled_back:
        lines += _describe(f"Step {step}, before a rollback", batch, options.worst)
    lines += _describe(f"Step {step}{', which --skip-steps passes over' * skipped}", last, options.worst)
    for line in lines:
        print(printable(line).replace("\n", "\\n"))
    return 0


def _scored(rows: list[Row], stored: "StoredRun", model: "ArgonneModel") -> dict[str, Any]:
    """The loss of a batch, of each of its files and of each of its sequences, over their labelled tokens."""
    from argonne.inference.local import token_logprobs

    data = stored.state.data
    tokenizer = stored.checkpoint.header.tokenizer
    block_size = stored.state.recipe.block_size
    sequences = []
    by_file = defaultdict(list)
    for some in batched(rows, max(1, _BATCH_TOKENS // block_size)):
        batch = data.collate([row.read() for row in some], block_size, tokenizer.end_id)
        all_losses = -token_logprobs(model, batch)[..., 0]
        for row, losses, targets in zip(some, all_losses, batch.targets, strict=True):
            files = row.files()
            labelled = np.flatnonzero(targets != IGNORE)
            for token in labelled:
                by_file[files[token]].append(losses[token])
            text = data.decode(row.read(), tokenizer)
            sequences.append(_mean(losses[labelled]) | {"files": list(dict.fromkeys(files)), "text": text})
    return {
        **_mean(np.concatenate(list(by_file.values()))),
        "files": _worst_first([{"file": file, **_mean(losses)} for file, losses in by_file.items()]),
        "sequences": _worst_first([{"index": index, **sequence} for index, sequence in enumerate(sequences)]),
    }


def _mean(losses: Any) -> dict[str, Any]:
    return {"loss": float(np.mean(losses, dtype=float)), "tokens": len(losses)}


def _worst_first(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(items, key=lambda item: (math.isnan(item["loss"]), item["loss"]), reverse=True)


def _describe(title: str, batch: dict[str, Any], worst: int) -> Iterator[str]:
    """Each line of the data's text stands behind a bar, so that none can pass for ours."""
    yield ""
    yield f"{title}: loss {batch['loss']:.3f} in {plural(len(batch['sequences']), 'sequence')}"
    yield "   loss     tokens  file"
    for file in batch["files"]:
        yield "{loss:7.3f} {tokens:10,}  {file}".format(**file)
    for rank, sequence in enumerate(batch["sequences"]):
        text = sequence["text"]
        if rank <= worst:
            yield ""
        yield f"Sequence {sequence['index']}: loss {sequence['loss']:.3f}, from {', '.join(sequence['files'])}"
        if rank < worst:
            yield from (f"  | {line}" for line in text.split("\n"))
        else:
            yield f"  | {text[:_SHOWN_CHARS]}{'…' * (len(text) > _SHOWN_CHARS)}"


if __name__ == "__main__":
    run(main)
