"""A worker of `check` on a faulty node: its replicas never sum their gradients, and its second rank dies under FSDP."""

import os
import runpy

import torch.distributed as dist

from argonne.parallel import gradients, parallelize


def apply_fsdp(module, plan, mesh, placements):
    if dist.get_rank() == 1:
        os._exit(7)


if __name__ == "__main__":
    gradients.Gradients._reduce_down_to = lambda self, layer: None
    parallelize.apply_fsdp = apply_fsdp
    runpy.run_module("argonne.check.worker", run_name="__main__")
