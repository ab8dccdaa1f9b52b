"""Run by each of four real workers, for test_engine.py: it looks inside the engine, and reports what it saw."""

import os
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from argonne.batch import IGNORE, Batch
from argonne.launch.worker import attach_to_supervisor
from argonne.model.build import build_model
from argonne.model.config import EMBEDDING, ArgonneConfig
from argonne.model.gpt import Block, KVCache
from argonne.model.tuning import Tuning
from argonne.parallel.control import destroy_groups, init_local
from argonne.parallel.engine import Engine
from argonne.parallel.mesh import Mesh, all_reduce
from argonne.planner.hardware import detect
from argonne.planner.partition import split_model
from argonne.planner.plan import Plan, stages_per_worker
from argonne.planner.search import why_no_schedule
from argonne.training.heartbeat import open_pipe
from argonne.training.optimizer import Optimizer, uses_muon
from argonne.training.recipe import Recipe
from tests.kernels import recorder
from tests.parallel import layers

CONFIG = ArgonneConfig(vocab_size=50, block_size=8, n_layer=4, n_head=2, n_embd=16, arch="modern", tie_embeddings=True)
RECIPE = Recipe(8, 8, 3, "adamw", 0.01, "constant", 0, 0, 0, 0.1, 0.9, 0.95, 1.0, 0)
BATCH = Batch(*np.random.default_rng(0).integers(50, size=(2, 8, 8)))
MUON = replace(RECIPE, optimizer="muon")
PACKED = replace(BATCH, positions=np.arange(8) % np.arange(1, 9)[:, None])
# The first targets are ignored, and the last are the inputs, which a new tied model finds likeliest.
SHORT = Batch(BATCH.inputs[:7, :5], np.hstack([np.full((7, 1), IGNORE), BATCH.targets[:7, 1:3], BATCH.inputs[:7, 3:5]]))
SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero-bubble"]
HAS_V = why_no_schedule("zero-bubble-v", detect("cpu")) is None
V = "zero-bubble-v" if HAS_V else "zero-bubble"
SHAPES = [(pp, schedule) for pp in (2, 4) for schedule in dict.fromkeys([*SCHEDULES, V])]


def engine_for(
    control, pp, schedule="1f1b", edit=None, config=CONFIG, recipe=RECIPE, z_loss=0.0, weights=None, **changes
):
    dp, stages = control.size // pp, split_model(config, pp * stages_per_worker(schedule))
    cuts = (0, *(parts.stop for parts in stages))
    count = 8 // dp if pp > 1 else 1
    plan = replace(Plan(pp, dp, False, schedule, cuts, 1, count, False, "cpu", 1, "fp32", False), **changes)
    model = build_model(config, Tuning(), seed=0, edit=edit)
    mesh = Mesh(plan, control, torch.device("cpu"))
    return Engine(model, plan, mesh, weights or {}, 0, partial(uses_muon, recipe), z_loss)


def optimizer_for(engine, recipe=RECIPE):
    return Optimizer(engine.gradients.shards, recipe, engine.mesh, engine.plan)


def three_steps(engine, recipe=RECIPE, optimizer=None, graphed=False):
    """The losses and norms of steps that each have another batch, lr and loss scale, and then a validation loss."""
    optimizer, results = optimizer or optimizer_for(engine, recipe), []
    for step in (1, 2, 3):
        batch = Batch(*np.random.default_rng(step).integers(50, size=(2, 8, 8)))
        batch.targets[:step, :5] = IGNORE
        results += engine.forward_backward(batch, loss_scale=2.0**step, seed=step)
        optimizer.step(0.02 / step, 2.0**step, graphed or engine.plan.cuda_graphs)
        engine.refresh_weights()
    return [*results, engine.summed_loss(BATCH)]


def graphed_schedules(control):
    """With 4 replicas there are two micro-batches a step, and with stages up to eight share the slots."""
    recorder.install(setattr)
    results = {}
    for pp, schedule in [(1, "1f1b"), *SHAPES]:
        engine = engine_for(control, pp, schedule, recipe=MUON, cuda_graphs=True)
        results[f"{pp} {schedule}"] = [three_steps(engine, MUON), engine.failed_speedups()]
    return results


def zero_1(control):
    """Four replicas: each one's state, and the weights that its forward pass reads, after three steps in bf16."""
    results = {}
    for recipe in (RECIPE, MUON):
        engine = engine_for(control, 1, recipe=recipe, precision="bf16")
        optimizer = optimizer_for(engine, recipe)
        with torch.profiler.profile(record_shapes=True) as profile:
            steps = three_steps(engine, recipe, optimizer)
        results[recipe.optimizer] = {
            "steps": steps,
            "state": {name: sum(t.numel() for t in state.values()) for name, state in optimizer.state.items()},
            "logits": engine.stages[0].eval()(*[torch.from_numpy(BATCH.inputs)] * 2).tolist(),
            "broadcast_bytes": sum(e.input_shapes[0][0] for e in profile.events() if e.name == "gloo:broadcast") // 3,
        }
    return results


def overlap(control):
    """The order in which a step reduces buckets and computes weight gradients."""
    orders = {}
    for pp, schedule, graphs in [(1, "1f1b", False), (1, "1f1b", True), (2, "1f1b", False), (2, "zero-bubble", False)]:
        engine = engine_for(control, pp, schedule, cuda_graphs=graphs)
        engine.forward_backward(BATCH)
        with torch.profiler.profile() as profile:
            engine.forward_backward(BATCH)
        letters = {"c10d::reduce_": "R", "aten::addmm": "W"}
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        orders[f"{pp} {schedule} {graphs}"] = "".join(letters.get(event.name, "") for event in events)
    return orders


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def edit_and_hook(model):
    """Changes that each alter the result, so that one that is skipped or applied twice shows."""
    for block in model.blocks:
        block.register_forward_hook(lambda block, inputs, output: output + inputs[0].sin())
    model.blocks[0].attention.key.register_forward_hook(lambda layer, inputs, output: -3 * output)
    model.blocks[3].mlp.down.register_forward_pre_hook(lambda layer, inputs: inputs[0] + 1)
    model.blocks[1].mlp.up.__class__ = Doubled
    model.blocks[2].mlp.gate = torch.nn.Sequential(torch.nn.Tanh(), model.blocks[2].mlp.gate)
    model.head.output.register_forward_hook(lambda layer, inputs, output: 5 * output)


def edited_model(control):
    """The planner's cut, after block 1's attention, falls inside a hooked block."""
    return {
        f"{schedule} {fsdp}": engine_for(control, 2, schedule, edit_and_hook, fsdp=fsdp, cuts=cuts).forward_backward(
            BATCH
        )
        for schedule, fsdp, cuts in [
            ("1f1b", False, (0, 4, 10)),
            ("1f1b", True, (0, 4, 10)),
            ("zero-bubble", False, (0, 2, 6, 8, 10)),
        ]
    }


READERS = {
    "reader": layers.read_everything,
    "early reader": partial(layers.read_everything, layers=[1]),
    "streams": layers.reshape,
    "multi_token": layers.example("multi_token"),
    "soft_cap": partial(layers.example("soft_cap"), cap=0.1),
}
READER_LAYOUTS = {
    "1f1b": {"pp": 4, "cuts": (0, 3, 5, 7, 10), "activation_checkpointing": True},
    "v": {"pp": 2, "schedule": V, "cuts": (0, 3, 5, 7, 10), "cuda_graphs": True},
    "fsdp": {"pp": 2, "schedule": "gpipe", "cuts": (0, 5, 10), "fsdp": True},
}


def what_reaches_the_stages(control):
    """Each edit's training, its logits for a prompt of another shape, and the tensors in each stage's message."""
    recorder.install(setattr)
    results = {}
    for name, edit in READERS.items():
        for layout, changes in READER_LAYOUTS.items():
            engine = engine_for(control, edit=edit, **changes)
            results[f"{name} {layout}"] = {
                "steps": three_steps(engine),
                "logits": engine.next_logits(torch.from_numpy(SHORT.inputs), None, KVCache(8)).tolist(),
                "failed": engine.failed_speedups(),
                "sent": [len(stage.sent) for stage in engine.stages.values()],
            }
    return results


def current_on_every_replica(control):
    """In bf16, a layer reads fp32 weights that another replica updates. Then a gradient, as `on_step` sees it."""
    engine = engine_for(control, 1, edit=layers.read_weights, recipe=MUON, precision="bf16")
    for block in engine.stages[0].blocks:
        assert block.mlp.down.compute_weight.dtype == torch.bfloat16
    steps = three_steps(engine, MUON)
    engine.gradients.broadcast()
    return {"steps": steps, "grad_norm": engine.parameters["blocks.3.mlp.down.weight"].grad.norm().item()}


def token_logprobs(control):
    """Seven sequences, three to a micro-batch, so that a replica gets one that is all padding."""
    layouts = [(1, "1f1b", False), (2, "interleaved", True), (4, "zero-bubble", False)]
    return [
        engine_for(control, pp, schedule, fsdp=fsdp).token_logprobs(SHORT, 3).tolist() for pp, schedule, fsdp in layouts
    ]


def hooks_fired(control):
    fired = set()

    def hook_all(model):
        for name, module in model.named_modules():
            if isinstance(module, Block | torch.nn.Linear):
                module.register_forward_hook(lambda *_, name=name: fired.add(name))

    engine_for(control, 2, edit=hook_all).forward_backward(BATCH)
    return sorted(fired)


def transfers(control):
    """Each point-to-point call of a step, an evaluation and a token's sampling. The real calls still run."""
    calls, batched, seen = [], [], {}
    real_batch = dist.batch_isend_irecv

    def batch(operations):
        batched.append(True)
        try:
            return real_batch(operations)
        finally:
            batched.pop()

    def recording(kind, real):
        def call(group, tensors, peer, tag):
            calls.append([kind, dist.get_global_rank(group, peer), bool(batched), tensors[0].numel(), tag])
            return real(group, tensors, peer, tag)

        return call

    dist.batch_isend_irecv = batch
    for kind in ("send", "recv"):
        setattr(dist.ProcessGroup, kind, recording(kind, getattr(dist.ProcessGroup, kind)))
    for pp, schedule in SHAPES:
        engine = engine_for(control, pp, schedule)
        engine.forward_backward(BATCH)
        order = [[span.kind, span.stage] for span in engine.timeline.spans()]
        engine.summed_loss(BATCH)
        engine.next_logits(torch.zeros(1, 3, dtype=torch.long), None, KVCache(8))
        seen[f"{pp} {schedule}"] = {"calls": list(calls), "order": order}
        calls.clear()
    return seen


def norms_three_and_four(control):
    """Each stage's gradients are replaced, just before they are reduced. The replicas' two halves add up."""
    engine = engine_for(control, 2)
    name, gradients = next(name for name in engine.parameters if name != EMBEDDING), engine.gradients
    gradients.zero(micro_batches=0)
    engine.parameters[name].grad.view(-1)[0] = (3 + engine.mesh.pp_rank) / 2
    norm = all_reduce(gradients.finish(), engine.mesh.world_group).sqrt().item()
    optimizer = optimizer_for(engine)
    optimizer.step(RECIPE.lr, grad_scale=norm / RECIPE.grad_clip)
    return {"norm": norm, "used": sum(state["exp_avg"].sum().item() for state in optimizer.state.values()) / (1 - 0.9)}


def overflow_on_one_stage(control):
    engine = engine_for(control, 2, precision="fp16")
    if control.rank == 0:
        engine.parameters["blocks.0.attention.norm.weight"].register_hook(lambda gradient: gradient + torch.inf)
    return str(engine.forward_backward(BATCH, 1024)[1])


def tied_copies(control):
    engine = engine_for(control, 2)
    optimizer, start = optimizer_for(engine), engine.parameters[EMBEDDING].clone()
    for _ in range(3):
        engine.forward_backward(BATCH)
        optimizer.step(RECIPE.lr, 1.0)
        engine.refresh_weights()
    return {
        "values": engine.parameters[EMBEDDING].tolist(),
        "moved": not torch.equal(start, engine.parameters[EMBEDDING]),
    }


if __name__ == "__main__":
    from tests.parallel import shares

    env, folder = attach_to_supervisor()
    control = init_local(env.rank, env.world_size, env.port, env.listener)
    scenarios = (
        norms_three_and_four,
        overflow_on_one_stage,
        tied_copies,
        edited_model,
        hooks_fired,
        token_logprobs,
        zero_1,
        graphed_schedules,
        what_reaches_the_stages,
        current_on_every_replica,
        overlap,
        transfers,
    )
    seen = {run.__name__: run(control, folder) for run in shares.SCENARIOS}
    seen |= {run.__name__: run(control) for run in scenarios}
    open_pipe(env.pipe).send("seen", rank=env.rank, **seen)
    destroy_groups(control)
    os._exit(0)
