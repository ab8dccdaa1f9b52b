"""Giving a rank's stages their storage and their values. Of a parameter that is split, it handles only its share."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from argonne.checkpoint.parts import read_share
from argonne.model.build import Materializer, require_shape, stored_tensors
from argonne.parallel.fsdp import Sharder
from argonne.parallel.mesh import Group, Mesh
from argonne.parallel.owners import rounds_of
from argonne.parallel.sharding import Placements, Shard, keep_own_shards
from argonne.parallel.stage import Stage
from argonne.planner.plan import Plan


def load_stages(
    stages: Mapping[int, Stage], plan: Plan, mesh: Mesh, placements: Placements, materializer: Materializer
) -> None:
    """Each sublayer is sharded as soon as it has storage, so that no rank holds a whole stage."""
    sharder = Sharder(plan, mesh, placements)
    names = {tensor: name for stage in stages.values() for name, tensor in stored_tensors(stage).items()}
    stored: dict[str, torch.Size] = {}  # the whole shapes of the split parameters, by where their values come from
    drawn: dict[str, torch.Size] = {}

    def give_storage(module: nn.Module) -> None:
        under_fsdp = sharder.parameters_of(module)
        unfilled = set()
        for parameter in module.parameters():
            name = names[parameter]
            is_split = parameter in under_fsdp or placements[parameter].shards is not None
            if is_split and materializer.is_stored(name):
                stored[name] = parameter.shape
                unfilled.add(parameter)
            elif parameter in under_fsdp and materializer.is_drawn(name, parameter):
                drawn[name] = parameter.shape
                unfilled.add(parameter)
        materializer(module, unfilled)
        keep_own_shards(module, placements)

    def shard(sublayer: nn.Module) -> None:
        wholes = sharder.parameters_of(sublayer)
        sharder.shard_sublayer(sublayer)
        for whole in wholes:  # FSDP has copied its rows, and `placements` would keep the rest alive
            whole.data = whole.new_empty(0)

    for stage in stages.values():
        for sublayer in stage.sublayers():
            give_storage(sublayer)
            shard(sublayer)
    ends = (part for stage in stages.values() for part in (stage.embedding, stage.head) if part is not None)
    give_storage(nn.ModuleList(ends))
    sharder.shard_stages(stages)

    shards = {
        name: Shard(tensor, stage.placements[name])
        for stage in stages.values()
        for name, tensor in stored_tensors(stage).items()
        if isinstance(tensor, nn.Parameter)
    }
    for name, shape in stored.items():
        own = partial(_checked_share, name, shape, shards[name])
        shards[name].weight.copy_(read_share(materializer.weights, materializer.stored_name(name), own))
    _draw({name: shards[name] for name in drawn}, drawn, mesh.copy_group(plan), materializer)


def _checked_share(name: str, shape: torch.Size, shard: Shard, whole: Tensor) -> Tensor:
    require_shape(name, whole, shape)
    return shard.of(whole)


def _draw(
    shards: Mapping[str, Shard], shapes: Mapping[str, torch.Size], group: Group, materializer: Materializer
) -> None:
    """A generator can't skip to a row, so each initial value is drawn whole by one rank, which scatters it."""
    for each in rounds_of(shards, shapes, group):
        wholes = [materializer.draw(name, shapes[name]).to(materializer.device) for name in each.owned]
        for name, piece in zip(each.names, each.scatter(wholes, torch.float32), strict=True):
            shards[name].weight.copy_(piece)
