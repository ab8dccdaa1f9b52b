"""A worker of `argonne check`. It trains under each plan beside a plain model, and then times its device."""

import os
import timeit
import traceback
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TextIO

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from argonne.batch import IGNORE, Batch
from argonne.check.job import CheckJob, Variant, tiny_workload
from argonne.files import cache_folder
from argonne.job.plan import native_precision
from argonne.launch.worker import classify, serve
from argonne.model.build import Materializer, build_model
from argonne.parallel.control import ControlGroup
from argonne.parallel.devices import DTYPES, release_memory, set_device
from argonne.parallel.engine import Engine
from argonne.parallel.gradients import Shard
from argonne.parallel.mesh import Mesh
from argonne.planner.hardware import Hardware, default_threads
from argonne.planner.plan import Plan
from argonne.planner.workload import Workload
from argonne.training.heartbeat import Failure, SupervisorPipe
from argonne.training.optimizer import Optimizer, uses_muon
from argonne.training.recipe import Recipe

_CPU = torch.device("cpu")
_ALONE = Plan(1, 1, False, "1f1b", (), 1, 1, False, "cpu", 1, "fp32", False)
_STEPS = 3
_LR = 0.005
_CALLS = 5  # in a timed round
_LOSS_SCALE = 1024.0  # fp16 needs one, and it changes nothing in the other precisions


@dataclass(frozen=True)
class Reference:
    """The plain model's training, by plain autograd in fp32 on the CPU."""

    work: Workload
    recipe: Recipe
    batches: list[Batch]
    losses: list[float]
    gradients: list[dict[str, Tensor]]


def draw_positions(work: Workload, rng: np.random.Generator) -> np.ndarray:
    """Three documents a sequence. The last starts in FlexAttention's second or third block, so the blocks vary too."""
    positions = []
    for _ in range(work.batch_size):
        starts = np.array([0, rng.integers(1, 128), rng.integers(129, 384)])
        lengths = np.diff(starts, append=work.block_size)
        positions.append(np.concatenate([np.arange(length) for length in lengths]))
    return np.stack(positions)


def train_plainly(work: Workload, documents: bool = False) -> Reference:
    recipe = Recipe(work.block_size, work.batch_size, _STEPS, "muon", _LR, "constant", 0, 0, 0, 0.1, 0.9, 0.95, 0, 0)
    model = build_model(work.config, work.tuning, recipe.seed)
    Materializer(model, {}, recipe.seed, _CPU)(model)
    shards = {name: Shard(parameter) for name, parameter in model.named_parameters()}
    optimizer = Optimizer(shards, recipe, Mesh(_ALONE, ControlGroup(), _CPU), _ALONE, work.config.value_tables)
    reference = Reference(work, recipe, [], [], [])
    rng = np.random.default_rng(recipe.seed)
    for step in range(_STEPS):
        inputs = rng.integers(work.config.vocab_size, size=(work.batch_size, work.block_size))
        targets = inputs % 16  # quick to learn, so that an update that goes wrong shows in the next step
        targets[: step + 1, :5] = IGNORE  # each step has another count of labels
        positions = draw_positions(work, rng) if documents else None
        model.zero_grad()
        arrays = [array for array in (inputs, targets, positions) if array is not None]
        _, loss = model(*map(torch.from_numpy, arrays))
        loss.backward()
        reference.batches.append(Batch(inputs, targets, positions))
        reference.losses.append(loss.item())
        reference.gradients.append({name: shard.grad.clone() for name, shard in shards.items()})
        optimizer.step(recipe.lr, 1.0)
    return reference


def compare(plan: Plan, mesh: Mesh, reference: Reference) -> tuple[float, dict[str, str]]:
    """Returns this rank's largest relative error in a loss or in its gradients, and the speed-ups that fell back."""
    work = reference.work
    recipe = reference.recipe
    errors = []
    model = build_model(work.config, work.tuning, recipe.seed)
    engine = Engine(model, plan, mesh, {}, recipe.seed, partial(uses_muon, recipe, tables=work.config.value_tables))
    optimizer = Optimizer(engine.gradients.shards, recipe, mesh, plan, work.config.value_tables)
    for batch, loss, gradients in zip(reference.batches, reference.losses, reference.gradients, strict=True):
        evaluated = engine.summed_loss(batch) / batch.labelled
        trained, _ = engine.forward_backward(batch, _LOSS_SCALE)
        errors += [abs(evaluated / loss - 1), abs(trained / loss - 1)]
        errors.append(_gradient_error(engine.gradients.shards, gradients))
        optimizer.step(recipe.lr, _LOSS_SCALE, graphed=plan.cuda_graphs)
        engine.refresh_weights()
    fallbacks = dict(engine.failed_speedups())
    if optimizer.graph_error:
        fallbacks["cuda_graphs"] = optimizer.graph_error
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max()), fallbacks


def _gradient_error(shards: Mapping[str, Shard], gradients: Mapping[str, Tensor]) -> float:
    found = torch.cat([shard.grad.flatten().cpu() for shard in shards.values()]) / _LOSS_SCALE
    expected = torch.cat([shard.of(gradients[name]).flatten() for name, shard in shards.items()])
    return float((found - expected).norm() / expected.norm())


def measure_speeds(hardware: Hardware, control: ControlGroup, device: torch.device) -> str:
    """A line for each device: its matmul peaks and its link to the next. Workers that share a GPU leave it to one."""
    on_gpu = hardware.kind == "cuda"
    devices = min(len(hardware.memory), control.size) if on_gpu else control.size
    available = {"fp32": True, native_precision(hardware): True, "fp8": hardware.fp8}
    matmuls = [
        f"{_matmul_flops(precision, 8192 if on_gpu else 1024, device) / 1e12:.4g} in {precision}"
        for precision in available
        if available[precision] and control.rank < devices
    ]
    name = device if on_gpu else f"CPU worker {control.rank}"
    line = f"{name}: matmul TFLOP/s {', '.join(matmuls)}"
    if devices > 1:
        line += f"; {_link_speed(control, 2**28 if on_gpu else 2**22, device) / 1e9:.3g} GB/s to the next"
    return "\n".join(control.all_gather_object(line)[:devices])


def _matmul_flops(precision: str, size: int, device: torch.device) -> float:
    x = torch.randn(size, size, device=device).to(DTYPES.get(precision, torch.float8_e4m3fn))
    one = torch.ones((), device=device)
    fp8 = partial(torch._scaled_mm, x, x.T, one, one, out_dtype=torch.bfloat16)
    return 2 * size**3 / _seconds(fp8 if precision == "fp8" else partial(torch.mm, x, x.T), device)


def _link_speed(control: ControlGroup, size: int, device: torch.device) -> float:
    """One link at a time, around the ring of ranks."""
    group = Mesh(replace(_ALONE, pp=control.size), control, device).pp_group
    message = torch.zeros(size, dtype=torch.uint8, device=device)
    speed = 0.0
    for sender in range(control.size):
        receiver = (sender + 1) % control.size
        if control.rank == sender:
            speed = size / _seconds(partial(dist.send, message, receiver, group), device)
        elif control.rank == receiver:
            _seconds(partial(dist.recv, message, sender, group), device)
        control.all_reduce_max([0])
    return speed


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    """The time of one call, in the fastest of three rounds. The first round also warms up."""

    def one_round() -> None:
        for _ in range(_CALLS):
            call()
        torch.get_device_module(device).synchronize()

    return min(timeit.repeat(one_round, repeat=3, number=1)) / _CALLS


def run_checks(job: CheckJob, control: ControlGroup, pipe: SupervisorPipe, device_index: int) -> None:
    @cache
    def reference_for(experts: bool, variant: Variant) -> Reference:
        torch.set_num_threads(1)
        return train_plainly(tiny_workload(control.size, experts, variant), variant.documents)

    meshes = {}
    for plan, variant in job.cases:
        pipe.beat()
        reference = reference_for(plan.ep > 1, variant)
        device = set_device(plan.device, device_index, plan.threads, plan.precision)
        if plan.compile:  # the layouts share one cache of graphs, past whose limit torch would run eagerly
            torch._dynamo.config.recompile_limit = 128
        degrees = plan.pp, plan.dp, plan.cp, plan.tp, plan.ep
        if degrees not in meshes:  # NCCL's groups take memory, so each is made once
            meshes[degrees] = Mesh(plan, control if plan.workers > 1 else ControlGroup(), device)
        results = control.all_gather_object(compare(plan, meshes[degrees], reference))
        errors, fallbacks = zip(*results, strict=True)
        if control.rank == 0:
            pipe.send("case", error=max(errors), fallbacks=dict(ChainMap(*fallbacks)))
        release_memory()
    pipe.beat()
    device = set_device(job.hardware.kind, device_index, default_threads(job.hardware, control.size), "fp32")
    speeds = measure_speeds(job.hardware, control, device)
    if control.rank == 0:
        pipe.send("speeds", text=speeds)


def _work(job: CheckJob, control: ControlGroup, pipe: SupervisorPipe, device_index: int, _: TextIO) -> Failure | None:
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "compiled"))
    try:
        run_checks(job, control, pipe, device_index)
    except Exception as error:
        traceback.print_exc()
        return classify(error, control.rank, 0)
    return None


if __name__ == "__main__":
    serve(CheckJob, _work)
