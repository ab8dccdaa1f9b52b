"""Giving a rank's stages their storage and their values. Of a parameter that is split, it handles only its share."""

from functools import partial

import torch
from torch import Tensor, nn

from argonne.checkpoint.parts import read_share
from argonne.model.build import Materializer, require_shape, stored_tensors
from argonne.parallel.fsdp import Sharder
from argonne.parallel.mesh import Mesh
from argonne.parallel.owners import rounds_of
from argonne.parallel.sharding import Placements, Shard, Shards
from argonne.parallel.stage import Stages
from argonne.planner.plan import Plan


def load_stages(stages: Stages, plan: Plan, mesh: Mesh, placements: Placements, materializer: Materializer) -> Shards:
    """Returns this rank's shard of each parameter and buffer."""
    sharder = Sharder(plan, mesh, placements)
    unsharded = _tensors_of(stages)
    names = {tensor: name for name, tensor in unsharded.items()}
    stored = {}  # the whole shapes of the split parameters, by where their values come from
    drawn = {}

    def give_storage(module: nn.Module) -> None:
        under_fsdp = sharder.parameters_of(module)
        unfilled = set()
        for parameter in module.parameters():
            name = names[parameter]
            if materializer.is_stored(name) and (parameter in under_fsdp or placements[parameter].shards):
                stored[name] = parameter.shape
                unfilled.add(parameter)
            elif materializer.is_drawn(name, parameter) and parameter in under_fsdp:
                drawn[name] = parameter.shape
                unfilled.add(parameter)
        materializer(module, unfilled)
        for parameter in module.parameters():
            if placements[parameter].shards:
                parameter.data = placements[parameter].of(parameter.data).clone(memory_format=torch.contiguous_format)

    for stage in stages.values():
        for sublayer in stage.sublayers():  # each is sharded at once, so that no rank holds a whole stage
            give_storage(sublayer)
            sharder.shard_sublayer(sublayer)
    ends = (part for stage in stages.values() for part in (stage.embedding, stage.head) if part is not None)
    give_storage(nn.ModuleList(ends))
    sharder.shard_stages(stages)

    shards = {name: Shard(tensor, placements[unsharded[name]]) for name, tensor in _tensors_of(stages).items()}
    for name, shape in stored.items():
        own = partial(_checked_share, name, shape, shards[name])
        shards[name].weight.copy_(read_share(materializer.weights, materializer.stored_name(name), own))
    # A generator can't skip to a row, so each initial value is drawn whole by one rank, which scatters it.
    for each in rounds_of({name: shards[name] for name in drawn}, drawn, mesh.copy_group(plan)):
        wholes = [materializer.draw(name, drawn[name]).to(mesh.device) for name in each.owned]
        for name, piece in zip(each.names, each.scatter(wholes, torch.float32), strict=True):
            shards[name].weight.copy_(piece)
    return shards


def _tensors_of(stages: Stages) -> dict[str, Tensor]:
    return {name: tensor for stage in stages.values() for name, tensor in stored_tensors(stage).items()}


def _checked_share(name: str, shape: torch.Size, shard: Shard, whole: Tensor) -> Tensor:
    require_shape(name, whole, shape)
    return shard.of(whole)
