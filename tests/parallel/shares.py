"""More of scenarios.py: what each of four workers draws, reads and exchanges of a model and of a batch."""

import threading
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import save_file

from argonne.checkpoint.parts import JoinedParts, join_parts
from argonne.data.store.dataset import _TrainTokens
from argonne.errors import UserError
from argonne.model import build
from argonne.parallel import owners, peer_watch
from argonne.parallel.mesh import Mesh
from argonne.planner.plan import Plan
from argonne.training.feed import Feed
from tests.data.samples import own_tokenizer, prepare
from tests.parallel.scenarios import BATCH, CONFIG, MUON, RECIPE, V, engine_for, optimizer_for

HSDP = {"pp": 1, "fsdp": True, "fsdp_group": 2}
RELAY = [  # each takes one step from the checkpoint of the one before
    {"pp": 2, "schedule": V, "fsdp": True},
    HSDP,
    {"pp": 1, "dp": 2, "tp": 2, "fsdp": True},
    {"pp": 2, "schedule": V},
    {"pp": 1, "fsdp": True},
]
FED = replace(RECIPE, batch_size=7, block_size=16)


def relay(control, folder):
    """Muon's rounds are made small, so that there are several."""
    losses, read, weights, state = [], [], {}, None
    real_share = JoinedParts.share

    def share(*arguments):
        tensor = real_share(*arguments)
        read[-1] += tensor.numel()
        return tensor

    for step, layout in enumerate(RELAY):
        read.append(0)
        with patch.object(owners, "MUON_ROUND_BYTES", 4096), patch.object(JoinedParts, "share", share):
            engine = engine_for(control, recipe=MUON, weights=weights, **layout)
            optimizer = optimizer_for(engine, MUON)
            if state:
                optimizer.load_state_dict(state, step)
        losses += one_step(engine, optimizer)
        parts = Path(folder, f"step {step}")
        parts.mkdir(exist_ok=True)
        shards, owned = engine.gradients.shards, engine.gradients.owned
        own_weights = {name + shards[name].placement.suffix: shards[name].weight.clone() for name in owned}
        save_file(own_weights, parts / f"weights-{control.rank}.safetensors")
        save_file(optimizer.state_dict(owned), parts / f"optimizer-{control.rank}.safetensors")
        control.barrier()
        weights, state = join_parts(sorted(parts.iterdir()))
    return {"losses": losses, "read": read}


def one_step(engine, optimizer):
    result = engine.forward_backward(BATCH)
    optimizer.step(0.02, 1.0)
    engine.refresh_weights()
    return result


def draws(control, folder):
    with patch.object(build, "initial_value", wraps=build.initial_value) as drawing:
        engine = engine_for(control, 1, fsdp=True)
    return {
        "elements": sum(call.args[2].numel() for call in drawing.call_args_list),
        "values": {name: parameter.full_tensor().tolist() for name, parameter in engine.parameters.items()},
    }


def fsdp_calls(control, folder):
    """The order of a step of two micro-batches. F is a sublayer's forward pass."""
    letters = {"c10d::_allgather_base_": "G", "c10d::_reduce_scatter_base_": "S", "c10d::allreduce_": "A"}
    letters |= {"c10d::alltoall_base_": "M", "sublayer": "F"}

    def mark(*_):
        with torch.profiler.record_function("sublayer"):
            pass

    engine = engine_for(control, recipe=MUON, **HSDP)
    optimizer = optimizer_for(engine, MUON)
    for sublayer in engine.stages[0].sublayers():
        sublayer.norm.register_forward_hook(mark)
    with torch.profiler.profile() as profile:
        one_step(engine, optimizer)
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return "".join(letters.get(event.name, "") for event in events)


def feeding(control, folder):
    """Three steps' rows on two stages by two replicas, with the tokens that this rank read of the store for them."""
    plan = Plan(2, 2, False, "1f1b", (0, 4, 2 * CONFIG.n_layer + 2), 1, 2, False, "cpu", 1, "fp32", False)
    mesh, results = Mesh(plan, control, torch.device("cpu")), {}
    for streaming in (False, True):
        corpus = control.broadcast_object(corpus_in(folder, streaming) if control.rank == 0 else None)
        tokenizer = control.broadcast_object(own_tokenizer() if control.rank == 0 else None)
        feed = Feed(corpus, tokenizer, FED, mesh)
        with patch.object(_TrainTokens, "read", autospec=True, side_effect=_TrainTokens.read) as reading:
            batches = feed.start(None)
            batches._waits_on_close = True
            steps = [next(batches) for _ in range(3)]
            batches.close()
        results[f"streaming {streaming}"] = {
            "steps": [[own.rows.targets.tolist(), own.batch_size, own.labelled, after] for own, after in steps],
            "read": sum(call.args[2] for call in reading.call_args_list),
        }
    with patch.object(type(corpus), "steps", _broken_stream):
        try:
            next(feed.start(None))
        except UserError as error:
            results["error"] = str(error)
    return results


def _broken_stream(*_):
    raise UserError("row 7 is broken")
    yield


def corpus_in(folder, streaming):
    corpus, _ = prepare(str(Path(folder, "text.txt")), using=own_tokenizer(), streaming=streaming, eval_tokens=50)
    return corpus


def bad_news(control, folder):
    """Rank 3 is a leaf of the tree, three steps from rank 2. Returns whether this rank heard of its failure."""
    heard = threading.Event()
    with patch.object(peer_watch, "_GRACE_SECONDS", 0):
        peer_watch.PeerWatch(control, heard.set).close(failed=False)
        false_alarm = heard.is_set()
        watch = peer_watch.PeerWatch(control, heard.set)
        if control.rank != 3:
            heard.wait(60)
        watch.close(failed=True)
    control.barrier()
    return [false_alarm, heard.is_set()]


SCENARIOS = relay, draws, fsdp_calls, feeding, bad_news
