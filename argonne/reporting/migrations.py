"""What releases 0.1.0 and 0.2.0 didn't record about a run, from what they did."""

import math
from pathlib import Path
from typing import Any

import xxhash

# fmt: off
_CHOOSE_THE_TEXT = (
    "val_data", "eval_tokens", "data", "mix", "text_column", "dedup", "skip_documents", "max_documents", "streaming",
    "vocab_size", "tokenizer", "init_from", "model",
)
# fmt: on


def val_text_of(settings: dict[str, Any]) -> str:
    """A hash of the settings that chose the validation text. A cut in tokens made the tokenizer one of them."""
    is_whole = settings.get("val_data") and not settings.get("eval_tokens")
    names = ("val_data",) if is_whole else _CHOOSE_THE_TEXT
    values = [settings.get(name) or None for name in names]
    return xxhash.xxh3_64_hexdigest(ascii(values).encode())


def with_gpus(state: dict[str, Any]) -> dict[str, Any]:
    """run.json, with the `gpus` of its plan. Now each entry of the log has them."""
    plan = state.get("plan", {})
    if plan.get("device") == "cuda":
        state["gpus"] = math.prod(float(plan.get(degree, 1)) for degree in ("pp", "dp", "tp", "cp"))
    return state


def parameters_of(folder: Path) -> dict[str, int]:
    """The counts that run.json has now, from the newest checkpoint. Only this imports torch."""
    if not any(folder.glob("checkpoint_step_*")):
        return {}
    from argonne.checkpoint.format import list_checkpoints
    from argonne.checkpoint.load import read_checkpoint

    for path in list_checkpoints(folder).values():
        checkpoint = read_checkpoint(path)
        config = checkpoint.header.config
        total = config.parameter_count
        if checkpoint.header.edited and checkpoint.header.tuning.unfrozen is None:
            total = sum(weight.numel() for weight in checkpoint.weights.values())
        return {"parameters": total, "non_embedding_parameters": total - config.embedding_parameters}
    return {}
