"""Run by each of four real workers, for test_axes.py: models under tensor, context and expert parallelism."""

import os
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from argonne.batch import IGNORE, Batch
from argonne.launch.worker import attach_to_supervisor
from argonne.model.build import build_model, initial_value
from argonne.model.config import EMBEDDING, ArgonneConfig, Yarn
from argonne.model.gpt import KVCache
from argonne.model.tuning import Lora, Tuning
from argonne.parallel.control import ControlGroup, destroy_groups, init_local
from argonne.parallel.engine import Engine
from argonne.parallel.mesh import Mesh
from argonne.planner.partition import split_model
from argonne.planner.plan import Plan, stages_per_worker
from argonne.training.heartbeat import open_pipe
from argonne.training.optimizer import Optimizer, uses_muon
from tests.parallel.scenarios import MUON, V

CPU, TIME, Z_LOSS = torch.device("cpu"), 32, 0.01
# No degree divides the vocabulary. 2 divides the key heads, and 4 doesn't.
MODERN = ArgonneConfig(51, TIME, 2, 4, 64, arch="modern", n_kv_head=2, mlp_width=64, qk_norm=True, tie_embeddings=True)


def family(arch, **fields):
    return replace(MODERN, arch=arch, qk_norm=None, **fields)


MODELS = {
    "modern": MODERN,
    "one key head": replace(MODERN, n_kv_head=1, qkv_bias=True, tie_embeddings=False),
    "classic": ArgonneConfig(51, TIME, 2, 4, 64, arch="classic", dropout=0.0),
    "experts": replace(MODERN, n_experts=4, experts_per_token=2),
    "idle experts": replace(MODERN, n_experts=8, experts_per_token=2),
    "fast": replace(MODERN, arch="fast", embedding_norm=True, tie_embeddings=False, window=9, full_attention_every=2),
    "mistral": family("mistral", window=9),
    "smollm3": family("smollm3", rope_layers=(1, 0)),
    "olmo2": family("olmo2", n_kv_head=4),
    "olmo3": family("olmo3", window=9, full_attention_every=2, rope_scaling=Yarn(4.0, 8)),
    "gemma3": family("gemma3", window=9, full_attention_every=2, window_rope_theta=9.0, query_scalar=7),
    "lora": MODERN,
    "token rows": MODERN,
}


@dataclass(frozen=True)
class Case:
    model: str
    plan: dict = field(default_factory=dict)  # the replicas are what the other degrees leave of the workers

    def __str__(self):
        return " ".join([self.model, *(f"{name}={value}" for name, value in self.plan.items())])


def case(model, **plan):
    return Case(model, plan)


QUICK = [
    case("modern", tp=4),
    case("modern", tp=2, pp=2),
    case("modern", cp=2, pp=2, schedule="zero-bubble"),
    case("classic", tp=2, cp=2, activation_checkpointing=True),
    case("experts", ep=2, pp=2),
    case("experts", ep=2, tp=2, fsdp=True),
    case("idle experts", ep=4),
    case("fast", tp=2, cp=2),
    case("olmo3", tp=2, cp=2),
    case("modern", fsdp=True, fsdp_group=2, micro_batch_size=1),
    case("modern", pp=2, schedule=V, cuts=(0, 1, 2, 4, 6)),  # the tip of the V is inside a block
    case("modern", pp=2, schedule=V, fsdp=True),
]
SLOW = [
    *(case(name, pp=2) for name in ("mistral", "smollm3", "olmo2", "olmo3", "gemma3")),
    case("mistral", cp=2, fsdp=True),
    case("mistral", tp=2),
    case("smollm3", tp=2, cp=2, fsdp=True),
    case("olmo2", cp=2),
    case("olmo2", tp=2, fsdp=True, activation_checkpointing=True),
    case("olmo3", tp=4),
    case("olmo3", tp=2, pp=2, schedule="zero-bubble", compile=True),
    case("olmo3", tp=2, fsdp=True, precision="bf16"),
    case("gemma3", tp=2, cp=2),
    case("gemma3", cp=2, precision="bf16", compile=True),
    case("gemma3", pp=2, schedule=V, fsdp=True),
    case("modern", cp=4),
    case("modern", pp=2, schedule=V, tp=2),
    case("one key head", pp=2, schedule=V, cp=2, fsdp=True),
    case("token rows", pp=2, schedule=V, fsdp=True),
    case("experts", pp=2, schedule=V, ep=2),
    case("lora", fsdp=True, fsdp_group=2),
    case("classic", cp=2, fsdp=True, fsdp_group=2),
    case("experts", fsdp=True, fsdp_group=2, activation_checkpointing=True),
    case("experts", ep=2, fsdp=True, fsdp_group=2),
    case("experts", tp=2, fsdp=True, fsdp_group=1),
    case("classic", fsdp=True, precision="fp8"),
    case("modern", tp=2, fsdp=True, precision="fp8", activation_checkpointing=True),
    case("modern", pp=2, schedule=V, fsdp=True, precision="bf16"),
    case("modern", pp=2, schedule=V, compile=True),
    case("modern", fsdp=True, fsdp_group=2, precision="fp8", compile=True),
    case("fast", tp=4),
    case("fast", pp=4, activation_checkpointing=True),
    case("fast", pp=2, schedule="zero-bubble"),
    case("fast", cp=2, pp=2, fsdp=True),
    case("fast", pp=2, precision="fp8"),
    case("fast", cp=2, pp=2, schedule="zero-bubble", compile=True),
    case("fast", pp=2, schedule=V, fsdp=True),
    case("modern", tp=2, fsdp=True),
    case("lora", tp=2),
    case("modern", tp=2),
    case("modern", tp=2, pp=2, schedule="zero-bubble"),
    case("modern", cp=2, pp=2, fsdp=True),
    case("one key head", tp=2, cp=2, fsdp=True),
    case("classic", tp=2, pp=2, schedule="interleaved"),
    case("classic", tp=2, fsdp=True),
    case("classic", cp=2),
    case("experts", fsdp=True),
    case("experts", tp=2, fsdp=True),
    case("experts", tp=2, cp=2),
    case("experts", ep=2, fsdp=True),
    case("experts", ep=4, fsdp=True, activation_checkpointing=True),
    case("experts", ep=2, cp=2, pp=2, schedule="zero-bubble", activation_checkpointing=True),
    case("idle experts", ep=2, fsdp=True),
    case("lora", tp=2, fsdp=True),
    case("token rows", tp=2, pp=2),
    case("modern", tp=2, cp=2, precision="bf16"),
    case("modern", tp=2, cp=2, precision="fp8"),
    case("experts", ep=2, tp=2, fsdp=True, precision="bf16"),
    case("classic", tp=2, cp=2, compile=True),
    case("modern", tp=2, pp=2, schedule="zero-bubble", compile=True),
    case("experts", ep=2, cp=2, fsdp=True, compile=True, activation_checkpointing=True),
    case("experts", tp=2, compile=True, precision="bf16"),
]


def tuning_of(name):
    targets = ("attention.query", "attention.key", "attention.output", "mlp.up", "mlp.down")
    lora = Tuning(lora=Lora(4, 8.0, 0.0, targets), unfrozen=())
    return {"lora": lora, "token rows": replace(lora, token_ids=(3, 50))}.get(name, Tuning())


def starting_weights(name):
    """No bias is zero, so that one that is added twice shows."""
    config, generator = MODELS[name], torch.Generator().manual_seed(0)
    weights = {}
    for key, shape in config.parameter_shapes().items():
        noise = 0.05 * torch.randn(shape, generator=generator)
        weights[key] = initial_value(config, key, torch.Size(shape), 0) + noise
    if name == "idle experts":  # one large channel turns every token away from all but three experts
        weights[EMBEDDING][:, 0] = 2
        for layer in range(config.n_layer):
            weights[f"blocks.{layer}.mlp.router.weight"][3:, 0] = -1
    return weights


def batch_for(step):
    """Five sequences, so that some replica gets padding. Even steps have packed documents."""
    inputs, targets = np.random.default_rng(step).integers(51, size=(2, 5, TIME))
    targets[:step, :11] = IGNORE
    return Batch(inputs, targets, None if step % 2 else np.arange(TIME) % np.array([3, 7, 20, 32, 13])[:, None])


def engine_for(case, control, meshes):
    config, plan = MODELS[case.model], Plan(1, 1, False, "1f1b", (), 2, 1, False, "cpu", 1, "fp32", False)
    plan = replace(plan, **case.plan)
    stages = split_model(config, plan.pp * stages_per_worker(plan.schedule))
    cuts = plan.cuts or (0, *(parts.stop for parts in stages))
    plan = replace(plan, dp=control.size // plan.workers, cuts=cuts, micro_batches=plan.pp)
    if (degrees := (plan.pp, plan.cp, plan.tp, plan.ep)) not in meshes:
        meshes[degrees] = Mesh(plan, control, CPU)
    model, weights = build_model(config, tuning_of(case.model), 0), starting_weights(case.model)
    return Engine(
        model, plan, meshes[degrees], weights, 0, partial(uses_muon, MUON, tables=config.value_tables), Z_LOSS
    )


def run(case, control, meshes, folder):
    """Two steps, then each kind of inference. The rank's part of a checkpoint is left in `folder`."""
    engine, steps = engine_for(case, control, meshes), []
    shards, owned = engine.gradients.shards, engine.gradients.owned
    optimizer = Optimizer(shards, MUON, engine.mesh, engine.plan, engine.config.value_tables)
    recorded = Collectives()
    for step in (1, 2):
        with recorded if step == 2 else nullcontext():
            steps += [*engine.forward_backward(batch_for(step), 4.0), *engine.added_losses().values()]
            optimizer.step(0.003, 4.0)
            engine.refresh_weights()
    odd = Batch(batch_for(3).inputs[:, :7], batch_for(1).targets[:, 8:15])
    ids, cache = torch.tensor(odd.inputs[:2]), KVCache(8)
    with recorded:
        steps += [engine.summed_loss(batch) / batch.labelled for batch in (odd, batch_for(4))]
        logprobs = engine.token_logprobs(odd, 2)
        prompt_logits = engine.next_logits(ids, None, cache)
        cache.length += 7
        logits = torch.stack([prompt_logits, engine.next_logits(ids[:, :1], None, cache)])

    folder.mkdir(exist_ok=True)
    weights = {name + shards[name].placement.suffix: shards[name].weight for name in owned}
    for kind, tensors in ("weights", weights | engine.untrained_tensors()), ("optimizer", optimizer.state_dict(owned)):
        save_file({key: t.clone() for key, t in tensors.items()}, folder / f"{kind}-{control.rank}.safetensors")
    results = {"steps": steps, "logprobs": logprobs.tolist(), "logits": logits.tolist(), "calls": recorded.calls}
    return results | {
        "held": sum(shard.weight.numel() for shard in engine.held.values()),
        "fallbacks": engine.failed_speedups(),
    }


class Collectives(TorchDispatchMode):
    """Records each collective with the ranks of its group. The real calls still run."""

    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def ignore_compile_internals(cls):
        """Compiled code then stays compiled, and this sees the collectives that it calls."""
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        names = [argument.name for argument in func._schema.arguments]
        if "process_group" in names and func._opname not in ("send", "recv_"):
            group = dist.ProcessGroup.unbox(args[names.index("process_group")])
        elif "group_name" in names:
            group = args[names.index("group_name")]
            group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group
        else:
            return func(*args, **kwargs or {})
        tensor = tree_leaves(args)[0]
        moves_experts_rows = func._opname == "all_to_all_single" and tensor.ndim == 2
        size = None if moves_experts_rows or func._opname == "alltoall_base_" else tensor.numel()  # these are uneven
        self.calls.append([dist.get_process_group_ranks(group), func._opname, str(tensor.dtype), size])
        return func(*args, **kwargs or {})


def alone(model, precision, folder):
    return run(case(model, precision=precision), ControlGroup(), {}, folder)


if __name__ == "__main__":
    env, job = attach_to_supervisor()
    torch.set_num_threads(1)
    control, meshes = init_local(env.rank, env.world_size, env.port, env.listener), {}
    cases = [case for case in QUICK + SLOW if str(case) in job["cases"]]
    results = {}
    for each in cases:
        print(each, flush=True)
        if each.plan.get("compile"):  # past its limit of graphs, torch would run eagerly
            torch.compiler.reset()
        results[str(each)] = run(each, control, meshes, Path(job["folder"], str(each)))
    open_pipe(env.pipe).send("seen", rank=env.rank, results=results)
    destroy_groups(control)
    os._exit(0)
