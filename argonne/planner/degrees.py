"""Which degrees of tensor, context and expert parallelism a model can take."""

from argonne.planner.plan import Precision
from argonne.planner.workload import Workload


def why_not_degrees(work: Workload, precision: Precision, tp: int, cp: int, ep: int) -> str | None:
    """The reason that these degrees can't run, if there is one."""
    config, shards = work.config, tp * cp
    flags = " times ".join(f"--{axis} {degree}" for axis, degree in (("tp", tp), ("cp", cp)) if degree > 1)
    if work.edit and shards > 1:
        return "edit_model's layers expect whole matrices and sequences. Drop --tp and --cp, and use --pp or --fsdp."
    if work.own_optimizer and tp * ep > 1:
        return "make_optimizer's optimizer expects whole parameters. Drop --tp and --ep, and use --pp or --fsdp."
    if work.tuning.quantize and tp > 1:
        return "quantized weights can't be split by --tp. Drop it, and use --pp."
    if config.n_head % shards:
        return f"{flags} must divide the model's {config.n_head} heads."
    if config.mlp_width % tp and not config.n_experts:
        return f"--tp {tp} must divide the MLP's width, {config.mlp_width}."
    if length := next((length for length in (work.block_size, config.block_size) if length % shards), None):
        return f"{flags} must divide the context of {length} tokens."
    if precision == "fp8" and work.block_size % (16 * cp):
        return f"fp8 with --cp {cp} needs --block-size to be a multiple of {16 * cp}."
    if ep > 1 and not config.n_experts:
        return "--ep splits a model's experts, and this one has none. Drop it, or give --n-experts."
    if ep > 1 and config.n_experts % ep:
        return f"--ep {ep} must divide the model's {config.n_experts} experts."
    return None
