"""A training step of each open model family, against transformers' own class for it."""

from functools import partial
from pathlib import Path

from tools.bench.machine import measure_matmul
from tools.bench.measure import cores, count_rounds
from tools.bench.table import Figure, ratio, section, table
from tools.bench.train import US, Mode, Setup, contest, run_mode
from tools.bench.workloads import MODERN, Workload, shape

sized = partial(shape, layers=6, heads=6, width=384, context=512, vocab=12000)
CONFIGS = {  # Mistral 7B and OLMo 3 were pretrained on sequences of two windows, and Gemma 3 on many more
    "Mistral": sized("mistral", n_kv_head=2, window=256),
    "SmolLM3": sized("smollm3", n_kv_head=2, tie_embeddings=True),
    "OLMo 2": sized("olmo2"),
    "OLMo 3": sized("olmo3", window=256, full_attention_every=4),
    "Gemma 3": sized("gemma3", n_kv_head=3, window=128, full_attention_every=6, tie_embeddings=True),
}
WORKLOADS = [Workload(name, config, MODERN.batch_size) for name, config in CONFIGS.items()]


def speeds(workload: Workload, modes: tuple[Mode, ...], setup: Setup, rounds: int) -> tuple[str, ...]:
    """A row of the table. The first of the modes is ours."""
    results = contest(modes, partial(run_mode, workload=workload, setup=setup), rounds)
    figures = [Figure([workload.tokens / run.step_seconds for run in results[mode]]) for mode in modes]
    fastest_peer = max(figures[1:], key=lambda figure: figure.median)
    window = str(workload.config.window or "none")
    return workload.name, window, *(f"{figure:,.0f}" for figure in figures), ratio(figures[0], fastest_peer)


def run(work: Path, quick: bool) -> str:
    matmul = measure_matmul("cpu", cores(), quick)
    setup = Setup("cpu", 1, cores(), MODERN.batch_size, warmup=2, steps=3, matmul=matmul, work=work)
    modes: tuple[Mode, ...] = Mode(US, compile=not quick), Mode("transformers", compile=False)
    if not quick:
        modes += (Mode("transformers", compile=True),)
    workloads = [workload.shrunk() if quick else workload for workload in WORKLOADS]
    rows = [speeds(workload, modes, setup, count_rounds(quick)) for workload in workloads]
    return section(
        "Families",
        f"Tokens/s at the size and batch of the training suite, with AdamW, {matmul.precision} and {cores()} threads. "
        "transformers has SDPA, fused AdamW and no cache, and is compiled whole.",
        table(("", "Window", *map(str, modes), "To transformers' best"), rows),
    )
