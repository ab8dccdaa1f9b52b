"""A worker of `check` on a faulty node: its replicas never sum their gradients, and its second rank dies under FSDP."""

import os
import runpy

import torch.distributed as dist
from torch.distributed import fsdp

from argonne.parallel import gradients


def die_or_shard(*arguments, fully_shard=fsdp.fully_shard, **options):
    if dist.get_rank() == 1:
        os._exit(7)
    return fully_shard(*arguments, **options)


if __name__ == "__main__":
    gradients.Gradients._reduce_down_to = lambda self, layer: None
    fsdp.fully_shard = die_or_shard
    runpy.run_module("argonne.check.worker", run_name="__main__")
