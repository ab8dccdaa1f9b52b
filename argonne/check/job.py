"""What `argonne check` and its workers exchange, and the model that they train. This does not import torch."""

from dataclasses import dataclass, replace

from argonne.model.config import ArgonneConfig
from argonne.planner.hardware import Hardware
from argonne.planner.plan import Plan
from argonne.planner.workload import Workload

# FlexAttention works in blocks of 128. Five are the fewest in which a window that ends inside one leaves the last
# queries a block to skip, a partial one and a full one.
_MASKED_CONTEXT = 640
_WINDOW = 300


@dataclass(frozen=True)
class Variant:
    """How a case's model and batch differ from the plain ones."""

    documents: bool = False
    windows: bool = False
    fast: bool = False


PLAIN = Variant()


@dataclass(frozen=True)
class CheckJob:
    hardware: Hardware
    cases: list[tuple[Plan, Variant]]


def tiny_workload(workers: int, experts: bool = False, variant: Variant = PLAIN) -> Workload:
    """A layer for each worker, and two micro-batches for each replica. The vocabulary is one that a GPU pads."""
    config = ArgonneConfig(
        500, 32, workers, 2, 128, arch="modern", n_kv_head=1, mlp_width=256, qk_norm=True, tie_embeddings=True
    )
    if experts:  # each token takes them all, or else rounding would choose others than the reference does
        config = replace(config, n_experts=4, experts_per_token=4)
    if variant.fast:
        config = replace(config, arch="fast", tie_embeddings=False, embedding_norm=True)
    batch_size = 4 * workers
    if variant.documents or variant.windows:
        config = replace(config, block_size=_MASKED_CONTEXT)
        batch_size //= 2  # long sequences are slow
    if variant.windows:
        config = replace(config, window=_WINDOW, full_attention_every=2)
    return Workload(config, config.block_size, batch_size, "muon")
