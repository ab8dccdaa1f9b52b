"""The devices that a run may use: found here, or described by the user. Importing this does not import torch."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import psutil

from argonne.console import format_bytes, warn
from argonne.errors import UserError

_DRIVERS = ("/dev/nvidiactl", "/dev/kfd")  # CUDA's and ROCm's. torch calls the GPUs of both `cuda`

GpuFacts = tuple[str, int, bool, bool]  # a GPU's name, its free bytes, and whether it has bf16 and fp8


class Gpu(NamedTuple):
    """A GPU's figures, from its maker's data sheet."""

    gigabytes: int
    flops: float  # dense, in 16 bits
    bandwidth: float  # bytes a second, to its own memory
    link: float  # bytes a second, to another GPU in the node
    network: float  # Gbit/s: its share of the network cards that its usual node has
    bf16: bool = True
    fp8: bool = False
    grouped_mm: bool = False  # whether torch has a kernel for it, as on sm90 and sm100. Else it loops over the experts


GPUS = {  # a GPU matches the first entry whose words are all in its name
    "GB200": Gpu(186, 2500e12, 8.0e12, 900e9, 400, fp8=True, grouped_mm=True),
    "B200": Gpu(180, 2250e12, 7.7e12, 900e9, 400, fp8=True, grouped_mm=True),
    "GH200": Gpu(96, 989e12, 4.0e12, 150e9, 400, fp8=True, grouped_mm=True),
    "H200 NVL": Gpu(141, 835e12, 4.8e12, 50e9, 200, fp8=True, grouped_mm=True),
    "H200": Gpu(141, 989e12, 4.8e12, 450e9, 400, fp8=True, grouped_mm=True),
    "H100 PCIe": Gpu(80, 756e12, 2.0e12, 50e9, 200, fp8=True, grouped_mm=True),
    "H100 NVL": Gpu(94, 835e12, 3.9e12, 50e9, 200, fp8=True, grouped_mm=True),
    "H100 HBM2e": Gpu(96, 989e12, 2.4e12, 450e9, 400, fp8=True, grouped_mm=True),
    "H100": Gpu(80, 989e12, 3.35e12, 450e9, 400, fp8=True, grouped_mm=True),
    "H800 PCIe": Gpu(80, 756e12, 2.0e12, 50e9, 200, fp8=True, grouped_mm=True),
    "H800": Gpu(80, 989e12, 3.35e12, 200e9, 400, fp8=True, grouped_mm=True),
    "A100 PCIe": Gpu(80, 312e12, 1.555e12, 25e9, 100),
    "A100": Gpu(80, 312e12, 1.6e12, 300e9, 200),
    "L40S": Gpu(48, 362e12, 0.86e12, 25e9, 100, fp8=True),
    "L40": Gpu(48, 181e12, 0.86e12, 25e9, 100, fp8=True),
    "L4": Gpu(24, 121e12, 0.3e12, 25e9, 100, fp8=True),
    "A40": Gpu(48, 150e12, 0.7e12, 25e9, 100),
    "A10G": Gpu(24, 70e12, 0.6e12, 25e9, 100),
    "A10": Gpu(24, 125e12, 0.6e12, 25e9, 100),
    "6000 Ada": Gpu(48, 364e12, 0.96e12, 25e9, 12.5, fp8=True),
    "A6000": Gpu(48, 155e12, 0.77e12, 25e9, 12.5),
    "5090": Gpu(32, 209e12, 1.79e12, 50e9, 12.5, fp8=True),
    "4090": Gpu(24, 165e12, 1.0e12, 25e9, 12.5, fp8=True),
    "3090": Gpu(24, 71e12, 0.94e12, 25e9, 12.5),
    "V100S": Gpu(32, 130e12, 1.13e12, 12e9, 100, bf16=False),
    "V100 PCIe": Gpu(32, 112e12, 0.9e12, 12e9, 100, bf16=False),
    "V100": Gpu(32, 125e12, 0.9e12, 150e9, 100, bf16=False),
    "T4": Gpu(16, 65e12, 0.32e12, 12e9, 100, bf16=False),
    "MI325X": Gpu(256, 1307e12, 6.0e12, 448e9, 400),
    "MI300X": Gpu(192, 1307e12, 5.3e12, 448e9, 400),
    "MI250X": Gpu(64, 191e12, 1.6e12, 100e9, 100),  # one of its two dies, each of which is a device
    "MI210": Gpu(64, 181e12, 1.6e12, 25e9, 100),
}
STAND_IN = "A6000"  # for the speed of a GPU that has no data sheet here


@dataclass(frozen=True)
class Hardware:
    kind: Literal["cpu", "cuda"]
    name: str
    memory: tuple[int, ...]  # free bytes on each GPU; for a CPU one figure, which its workers share
    cores: int
    bf16: bool
    per_node: int = 8  # GPUs; traffic between more than these crosses the network
    first_gpu: int = 0
    fp8: bool = False
    network: float | None = None  # Gbit/s for each GPU, if the user has said

    @property
    def gpu(self) -> Gpu | None:
        return data_sheet(self.name) if self.kind == "cuda" else None

    @cached_property
    def most_free(self) -> int:
        return max(self.memory)

    @property
    def planned_gpu(self) -> Gpu:
        return self.gpu or GPUS[STAND_IN]

    @property
    def network_gigabits(self) -> float:
        return self.network or self.planned_gpu.network

    def in_cluster(self, network: float | None, per_node: int | None) -> "Hardware":
        """These devices, with `--network` and `--gpus-per-node` where they are given."""
        if self.kind == "cpu" and (network or per_node):
            warn("--network and --gpus-per-node describe GPUs, and this plan is for a CPU.")
            return self
        return replace(self, network=network or self.network, per_node=per_node or self.per_node)

    def describe(self) -> str:
        if self.kind == "cpu":
            return f"{self.cores} CPU cores, {format_bytes(self.memory[0])} free"
        unknown = "" if self.gpu else f"; its speed is unknown, so it is planned for as an {STAND_IN}"
        text = f"{len(self.memory)} x {self.name}, at least {format_bytes(min(self.memory))} free on each"
        if len(self.memory) > self.per_node:
            text += f", {self.per_node} to a node, {self.network_gigabits:g} Gbit/s of network for each"
        return text + unknown


@cache
def data_sheet(name: str) -> Gpu | None:
    """The figures for a GPU, by the driver's name for it. None for a MIG slice or a laptop's GPU, which are slower."""
    words = set(re.split(r"\W+", name.lower()))
    if words & {"mig", "laptop"}:
        return None
    return next((gpu for known, gpu in GPUS.items() if words >= set(known.lower().split())), None)


def parse_hardware(text: str) -> Hardware:
    """Parse `--hardware`, such as `8xA100-40GB` or `H100`."""
    match = re.fullmatch(r"(?:([1-9]\d*)x)?(?:RTX-?)?(.+?)(?:-([1-9]\d*)GB)?", text.strip(), re.IGNORECASE)
    names = {name.replace(" ", "-").lower(): name for name in GPUS}
    if not match or not (name := names.get(match[2].lower())):
        known = ", ".join(name.replace(" ", "-") for name in GPUS)
        raise UserError(f"hardware is {text!r}, but must look like 8xA100-40GB, with one of: {known}.")
    count, gigabytes = int(match[1] or 1), int(match[3] or GPUS[name].gigabytes)
    return Hardware("cuda", name, (gigabytes * 10**9,) * count, 8 * count, GPUS[name].bf16, fp8=GPUS[name].fp8)


def check_device_name(device: str) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise UserError(f"device is {device!r}, but must be auto, cpu, cuda or cuda:N.")


def detect(device: str) -> Hardware:
    check_device_name(device)
    has_driver = device != "cpu" and (any(map(os.path.exists, _DRIVERS)) or shutil.which("nvidia-smi"))
    first = int(device.partition(":")[2] or 0)
    gpus = (_probe_gpus() if has_driver else [])[first : first + 1 if ":" in device else None]
    if gpus:
        names, memory, bf16, fp8 = zip(*gpus, strict=True)
        return Hardware("cuda", names[0], memory, cores(), all(bf16), len(gpus), first, all(fp8))
    if device.startswith("cuda"):
        raise UserError(f"torch sees no {device}. Check CUDA_VISIBLE_DEVICES and torch's build, or use --device cpu.")
    if device == "auto":
        warn_of_unused_gpu()
    return Hardware("cpu", "CPU", (host_memory(),), cores(), cpu_has_bf16())


def warn_of_unused_gpu() -> None:
    for device_file, build in (("/dev/nvidia0", "CUDA"), ("/dev/kfd", "ROCm")):
        if os.path.exists(device_file):
            warn(
                "this machine has a GPU that torch can't use, so the CPU trains. "
                f"Check CUDA_VISIBLE_DEVICES, and that torch is built for {build}."
            )
            return


def examine_gpu(index: int) -> GpuFacts:
    """Ask torch about one GPU. This initialises CUDA."""
    import torch

    properties = torch.cuda.get_device_properties(index)
    return properties.name, torch.cuda.mem_get_info(index)[0], *gpu_dtypes(properties)


def gpu_dtypes(properties: Any) -> tuple[bool, bool]:
    """Whether a GPU has bf16, and the fp8 that our kernels use. On ROCm the compute capability tells neither."""
    if (architecture := getattr(properties, "gcnArchName", "")).startswith("gfx"):
        return not re.match(r"gfx(8|90[0-69c]|10)", architecture), False
    capability = properties.major, properties.minor
    return capability >= (8, 0), capability >= (8, 9)


def _probe_gpus() -> list[GpuFacts]:
    """Examine the GPUs in a subprocess, so that this process holds no memory on any GPU."""
    code = (
        f"import json, torch; from {__name__} import examine_gpu;"
        "print(json.dumps([examine_gpu(index) for index in range(torch.cuda.device_count())]))"
    )
    probe = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=child_environment())
    if probe.returncode:
        raise UserError(
            f"the GPUs could not be examined. Pick others with CUDA_VISIBLE_DEVICES.\n{probe.stderr[-600:]}"
        )
    return json.loads(probe.stdout.splitlines()[-1])


def child_environment() -> dict[str, str]:
    """The environment for a subprocess, which imports this copy of Argonne and nothing from the current folder."""
    paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONSAFEPATH": "1"}


@cache
def cpu_has_bf16() -> bool:
    return bool(re.search(r"\b(avx512_bf16|amx_bf16)\b", _read("/proc/cpuinfo")))


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [text.split() for text in _cgroup_files("cpu.max")]
    return min([allowed, *(-(-int(quota) // int(period)) for quota, period in quotas if quota.isdigit())])


def default_threads(hardware: Hardware, workers: int) -> int:
    """OMP_NUM_THREADS if it is set, else a worker's share of the cores."""
    asked = re.match(r"\s*0*([1-9][0-9]*)", os.environ.get("OMP_NUM_THREADS", ""))  # it may be a list, such as 4,2
    return int(asked[1]) if asked else max(1, min(hardware.cores // workers, 8 if hardware.kind == "cuda" else 64))


def host_memory() -> int:
    """The free bytes, within the limits of the container or the scheduler's job."""
    limits = _cgroup_files("memory.max") + _cgroup_files("memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])


def oom_kill_count() -> int:
    """How many processes the kernel has killed for memory: in our cgroup if it says, else on the machine."""
    return _oom_kills(*_cgroup_files("memory.events"), *_cgroup_files("memory.oom_control"), _read("/proc/vmstat"))


def host_oom_kill_count() -> int:
    return _oom_kills(_read("/proc/vmstat"))


def _oom_kills(*texts: str) -> int:
    found = re.search(r"^oom_kill (\d+)", "\n".join(texts), re.MULTILINE)
    return int(found[1]) if found else 0


def _cgroup_files(name: str) -> list[str]:
    """The file `name` in our cgroup and in those above it, nearest first."""
    texts = []
    for line in _read("/proc/self/cgroup").splitlines():
        _, controller, group = line.split(":", 2)
        for folder in (Path(group), *Path(group).parents):
            texts.append(_read(f"/sys/fs/cgroup/{controller}{folder}/{name}").strip())
    return [text for text in texts if text]


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
