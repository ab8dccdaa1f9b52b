"""One rank of a 512-GPU plan, on torch's fake process group, against the planner's count of its bytes.

The tensors are torch's fake ones: meta tensors that pass for a CPU's, since FSDP refuses parameters on the meta device.
"""

from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from argonne.batch import Batch, ReplicaBatch
from argonne.model.build import build_model, table_names
from argonne.model.config import ArgonneConfig
from argonne.model.tuning import Tuning
from argonne.parallel.control import ControlGroup
from argonne.parallel.engine import Engine
from argonne.parallel.mesh import Mesh
from argonne.planner.estimate import Estimate
from argonne.planner.hardware import parse_hardware
from argonne.planner.partition import split_model
from argonne.planner.plan import Plan, stages_per_worker
from argonne.planner.workload import Workload
from argonne.training.optimizer import Optimizer, uses_muon
from tests.parallel.scenarios import MUON, RECIPE

GPUS = 512
SEVEN_B = ArgonneConfig(32768, 4096, 36, 32, 4096, arch="modern", n_kv_head=8, mlp_width=11264, qk_norm=True)
SEVEN_B = replace(SEVEN_B, tie_embeddings=False)
SHALLOW = replace(SEVEN_B, n_layer=8)  # a fake operator takes longer than a small real one
TIED = replace(SHALLOW, tie_embeddings=True)
OLMO = replace(SHALLOW, arch="olmo2", n_layer=2)
EXPERTS = replace(SHALLOW, n_layer=4, n_experts=64, experts_per_token=8, mlp_width=1024)

PLANS = {  # the model, the pipeline rank that is run, the runs of the schedule in a step, and the plan
    "7b under FSDP": (SEVEN_B, 0, 1, {"fsdp": True}),
    "HSDP in fp8": (SHALLOW, 0, 2, {"fsdp": True, "fsdp_group": 8, "precision": "fp8"}),
    "replicas": (TIED, 0, 2, {}),
    "tp and FSDP, checkpointed": (SHALLOW, 0, 1, {"tp": 8, "fsdp": True, "activation_checkpointing": True}),
    "OLMo under tp, checkpointed": (OLMO, 0, 1, {"tp": 8, "fsdp": True, "activation_checkpointing": True}),
    "tp, cp and replicas": (SHALLOW, 0, 1, {"tp": 4, "cp": 2}),
    "a middle stage": (SHALLOW, 2, 1, {"pp": 4, "schedule": "interleaved"}),
    "a tied last stage under HSDP": (TIED, 3, 2, {"pp": 4, "fsdp": True, "fsdp_group": 8}),
    "the ends of a tied V under FSDP": (TIED, 0, 1, {"pp": 2, "schedule": "zero-bubble-v", "fsdp": True}),
    "the tip of a V": (SHALLOW, 3, 1, {"pp": 4, "schedule": "zero-bubble-v"}),
    "experts under HSDP": (EXPERTS, 0, 1, {"ep": 8, "fsdp": True, "fsdp_group": 64}),
}
OPERATIONS = {  # by torch's name: the planner's, and which argument it counts. None is the result
    "_allgather_base_": ("all_gather", 0),
    "all_gather_into_tensor": ("all_gather", None),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor": ("reduce_scatter", 0),
    "allreduce_": ("all_reduce", 0),
    "all_reduce": ("all_reduce", 0),
    "reduce_": ("reduce", 0),
    "broadcast_": ("broadcast", 0),
    "alltoall_base_": ("all_to_all", 1),
    "all_to_all_single": ("all_to_all", 0),
    "send": ("send", 0),
}
MOVE_NOTHING = "recv_", "wait_tensor", "_wrap_tensor_autograd"  # or nothing that isn't counted where it is sent


class Counted(TorchDispatchMode):
    """Counts collectives. A fake tensor has no values, so it also answers the host's reads."""

    def __init__(self, rows_to_each_rank):
        super().__init__()
        self.calls, self.bytes = Counter(), Counter()
        self.rows_to_each_rank = rows_to_each_rank

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented
        if func is torch.ops.aten.equal.default:
            return True
        if func is torch.ops.aten._local_scalar_dense.default:  # a balanced router's counts, or else yes
            return {torch.int64: self.rows_to_each_rank, torch.bool: True}.get(args[0].dtype, 1)
        result = func(*args, **kwargs or {})
        if func.namespace in ("c10d", "_c10d_functional") and func._opname not in MOVE_NOTHING:
            operation, index = OPERATIONS[func._opname]
            if func._opname == "alltoall_base_" and args[0].dtype == torch.bfloat16:
                index = 0  # Muon's updates. What each rank gets back is the mean of what the owners send
            counted = tree_leaves(result if index is None else args[index])
            self.calls[func._opname] += 1
            self.bytes[operation] += sum(tensor.nbytes for tensor in counted)
        return result


def plan_of(config, changes):
    plan = replace(Plan(1, 1, False, "1f1b", (), 1, 1, False, "cpu", 1, "bf16", False), **changes)
    stages = split_model(config, plan.pp * stages_per_worker(plan.schedule))
    cuts = (0, *(parts.stop for parts in stages))
    return replace(plan, dp=GPUS // plan.workers, cuts=cuts, micro_batches=plan.pp)


def count_a_step(config, plan, rank, batch_size, recipe):
    mesh = Mesh(plan, ControlGroup(rank, GPUS), torch.device("cpu"))
    model = build_model(config, Tuning(), seed=0)
    tables = table_names(model)
    tokens = np.zeros((batch_size // plan.dp, config.block_size), dtype=np.int64)
    batch = ReplicaBatch(Batch(tokens, tokens), batch_size, batch_size * config.block_size)
    rows_to_each_rank = config.block_size * config.experts_per_token // plan.ep if plan.ep > 1 else 1
    ids = torch.Size([1, config.block_size // (plan.cp * plan.tp)])
    with FakeTensorMode(allow_non_fake_inputs=True):
        engine = Engine(model, plan, mesh, {}, 0, partial(uses_muon, recipe, tables=tables))
        message = [torch.Size([*ids, config.n_embd])]  # as the other ranks' trial passes would say
        engine._boundaries._known[ids] = [message] * (len(plan.stages) - 1)
        optimizer = Optimizer(engine.gradients.shards, recipe, mesh, plan, tables)
        with Counted(rows_to_each_rank) as counted:
            engine.forward_backward(batch)
            optimizer.step(0.01, 1.0)
            engine.refresh_weights()
    return counted


@pytest.fixture
def join_fake_group(monkeypatch):
    new_groups = dist.new_subgroups_by_enumeration
    monkeypatch.setattr(dist, "new_subgroups_by_enumeration", lambda groups, *_: new_groups(groups))
    monkeypatch.setattr("weakref.getweakrefs", lambda _: [])  # else swap_tensors refuses a fake tensor
    # A GPU's attention and loss, which don't loop over small blocks.
    monkeypatch.setattr("argonne.parallel.parallelize.cpu_attention", partial(F.scaled_dot_product_attention))
    for module in ("kernels.cross_entropy", "parallel.tensor_parallel"):
        monkeypatch.setattr(f"argonne.{module}.chunk_rows", lambda *_: 4096)
    monkeypatch.setattr("argonne.planner.cost_model._EP_IMBALANCE", 1)  # the fake router is balanced
    yield lambda rank: dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=GPUS)
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("name", PLANS)
def test_the_planner_s_traffic_is_within_10_percent_of_a_rank_s(join_fake_group, name):
    config, pp_rank, runs, changes = PLANS[name]
    plan = plan_of(config, changes)
    batch_size = runs * plan.dp * plan.micro_batches
    rank = pp_rank * plan.ranks_per_stage
    join_fake_group(rank)
    # Under tp without FSDP, Muon's traffic is that of the one or two matrices that a replica happens to own.
    recipe = RECIPE if plan.tp > 1 and not plan.fsdp else MUON
    counted = count_a_step(config, plan, rank, batch_size, recipe)

    work = Workload(config, config.block_size, batch_size, recipe.optimizer)
    predicted = Estimate(work, parse_hardware(f"{GPUS}xH100"), replace(plan, device="cuda")).traffic[pp_rank]
    least = 1e-3 * counted.bytes.total()  # more than the loss, the norms' weights and the routers
    found = {operation: size for operation, size in counted.bytes.items() if size > least}
    predicted = {operation: size for operation, size in predicted.items() if size > least}
    print(name, {operation: f"{predicted.get(operation, 0) / size:.3f}" for operation, size in found.items()})
    assert predicted == pytest.approx(found, rel=0.1)
    assert counted.calls["alltoall_base_"] == (2 if plan.fsdp else 0)  # all of Muon's
