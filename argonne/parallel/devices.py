"""Setting up a CPU or a GPU, and measuring its memory and its speed."""

import ctypes
import gc
import os
import re
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from argonne.errors import UserError
from argonne.oom import ONEDNN_OOM
from argonne.planner.hardware import check_device_name, cpu_has_bf16, gpu_dtypes

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
_M_MMAP_THRESHOLD = -3


def compute_dtype(precision: str) -> torch.dtype:
    """The dtype of activations. Under fp8, all but the blocks' matmuls is in bf16."""
    return torch.bfloat16 if precision == "fp8" else DTYPES[precision]


def find_device(name: str) -> torch.device:
    check_device_name(name)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"there is no {name}: torch sees {torch.cuda.device_count()} GPUs. Use --device cpu.")
    return device


def visible_gpus(device: str) -> tuple[str, ...]:
    """The UUIDs of the GPUs that this process can use. Their indices would differ from process to process."""
    if find_device(device).type != "cuda":
        return ()
    return tuple(str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count()))


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware has bf16. Emulated, it is a hundred times slower than fp32."""
    if device.type == "cuda":
        return gpu_dtypes(torch.cuda.get_device_properties(device))[0]
    return cpu_has_bf16()


def set_device(kind: str, index: int, threads: int, precision: str) -> torch.device:
    """Set this process up to compute on one device. NCCL needs this done before any group is made."""
    torch.set_num_threads(threads)
    if kind == "cpu":
        tune_allocator()
        # Some matmuls only warn of an OOM, and torch goes on without oneDNN, far more slowly.
        warnings.filterwarnings("error", f"mkldnn.*{ONEDNN_OOM}")
        return torch.device("cpu")
    torch.cuda.set_device(index)
    torch.set_float32_matmul_precision("highest" if precision == "fp32" else "high")  # "high" is TF32
    return torch.device("cuda", index)


def use_deterministic_kernels() -> None:
    """Call this before the first matmul. It also keeps torch.compile from choosing kernels by timing them."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def tune_allocator(lean: bool = False) -> None:
    """Have glibc reuse freed tensors' memory. By default it hands each back, and every page faults in again.

    `lean` hands the large ones back after all, which is slower, but leaves no holes in the heap.
    """
    _call_glibc("mallopt", _M_MMAP_THRESHOLD, 2**20 if lean else 2**30)
    _call_glibc("mallopt", _M_TRIM_THRESHOLD, 2**31 - 1)


def release_memory() -> None:
    """Return the allocators' cached memory to the system."""
    gc.collect()
    torch.cuda.empty_cache()
    _call_glibc("malloc_trim", 0)


def _call_glibc(function: str, *arguments: int) -> None:
    """Other C libraries lack these functions, and nothing is done."""
    with suppress(AttributeError):
        getattr(ctypes.CDLL(None), function)(*arguments)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """A contiguous int64 tensor. The copy to a GPU does not wait."""
    tensor = torch.from_numpy(np.ascontiguousarray(array, np.int64))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor


def manual_seed(device: torch.device, seed: int) -> None:
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux" and (found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())):
        return int(found[1]) * 1024
    return psutil.Process().memory_info().rss


def measure_matmul_flops(precision: str, threads: int) -> float:
    """This CPU's FLOP/s on a matmul of a typical size."""
    previous = torch.get_num_threads()
    torch.set_num_threads(threads)
    x, weight = (torch.randn(rows, 512).to(compute_dtype(precision)) for rows in (1024, 1536))
    result = x @ weight.T  # written over each time, or we would time its page faults too
    times = []
    end = time.perf_counter() + 1
    while (start := time.perf_counter()) < end:
        torch.mm(x, weight.T, out=result)
        times.append(time.perf_counter() - start)
    torch.set_num_threads(previous)
    return 2 * x.numel() * len(weight) / float(np.quantile(times, 0.25))  # other processes disturbed the slower ones
