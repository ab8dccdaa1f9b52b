"""Capturing work as a CUDA graph, which replays all of its kernels for the cost of one launch.

A graph freezes shapes, Python numbers and the addresses of tensors, and the work must never wait for the device.
A process's graphs share cuBLAS's workspace, which torch frees with any one of them, so they must be dropped together.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch


@contextmanager
def capture(after: Any = None) -> Iterator[Any]:
    """Yield a graph that records the block's kernels without running them.

    It shares the memory pool of `after`. A block that is free during this capture may be handed out in it, and one
    that it frees to any later capture. So a tensor in a pool survives only the replays of those graphs that were
    captured while it was alive.
    """
    graph = torch.cuda.CUDAGraph()
    pool = None if after is None else after.pool()
    # On the warm-up's stream cuBLAS has a workspace already. A new one might take the block of a freed activation.
    side = _side_stream(torch.cuda.current_device())
    # A failed capture leaves its own stream current, so the outer context restores ours.
    # thread_local: NCCL's watchdog polls CUDA from its own thread while we capture.
    with (
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"),
    ):
        yield graph


@contextmanager
def warm_up(forbid_sync: bool = False) -> Iterator[None]:
    """Run the block on a side stream, as work must run before its capture: compiling and tuning can't be captured.

    With `forbid_sync`, a wait for the device raises, where inside a capture it would spoil the CUDA context.
    """
    side = _side_stream(torch.cuda.current_device())
    side.wait_stream(torch.cuda.current_stream())
    if forbid_sync:
        torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        if forbid_sync:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()


@cache
def _side_stream(device: int) -> Any:
    """One serves every warm-up and capture, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)
