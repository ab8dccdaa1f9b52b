"""Made-up runs' folders, whose figures have closed forms."""

import json
from pathlib import Path

import yaml


def write_run(name, loss, text="0123456789abcdef", steps=40, more=None, **settings):
    """It takes 100 tokens and 9 s a step, at 6,000 FLOPs a token. A `loss` of None is not finite."""
    folder = Path(name)
    folder.mkdir(parents=True)
    entries = []
    for step in range(10, steps + 1, 10):
        now = loss and loss + (40 - step) / 10
        costs = {"tokens": 100 * step, "tokens_per_s": 500, "tflops": 3e-6, "elapsed_s": 9 * step}
        entries.append({"step": step, "loss": now, **costs, **(more or {})})
        entries.append({"step": step, "val_loss": now, "val_bpb": now and now / 2, "val_text": text})
    (folder / "metrics.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    (folder / "config.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    (folder / "run.json").write_text('{"finished_step": 40, "parameters": 1000, "non_embedding_parameters": 600}')
    return str(name)


def write_grid(losses):
    """Three seeds, 0.1 apart, around the loss of each lr."""
    return [
        write_run(f"lr{lr}-s{seed}", loss + (seed - 1) / 10, lr=lr, seed=seed)
        for lr, loss in losses.items()
        for seed in range(3)
    ]
