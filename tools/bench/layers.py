"""What `--log-layers` costs, at the usual interval and in every step."""

from functools import partial
from pathlib import Path

from tools.bench import ours
from tools.bench.measure import cores, count_rounds, in_turns
from tools.bench.table import Figure, section, table
from tools.bench.workloads import MODERN

ENTRIES = {10: 3, 1: 12}  # by --log-every: how many are logged. The first is the warm-up


def run(work: Path, quick: bool) -> str:
    workload = MODERN.shrunk() if quick else MODERN
    rows = []
    for every, entries in ENTRIES.items():
        shared = workload.options(work, every * entries) | {"log_every": every, "compile": not quick}
        shared |= {"workers": 1, "threads": cores()}
        contestants = {on: partial(ours.train, shared | {"log_layers": on}, work) for on in (False, True)}
        without, logged = (
            Figure([every * workload.tokens / run.step_seconds(1) for run in runs])
            for runs in in_turns(contestants, count_rounds(quick)).values()
        )
        rows.append((every, f"{without:,.0f}", f"{logged:,.0f}", f"{1 - logged.median / without.median:.1%}"))
    return section(
        "Logging each block",
        f"{workload.name}: {workload}. {workload.batch_size} sequences a step on one worker, in tokens a second.",
        table(("--log-every", "Without", "With --log-layers", "Cost"), rows),
    )
