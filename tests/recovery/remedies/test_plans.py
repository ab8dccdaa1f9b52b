"""The remedies for a layout, a precision and a launcher. Those that need GPUs are followed as far as the plan."""

import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import argonne
from argonne.checkpoint.format import list_checkpoints
from argonne.errors import RunFailed
from tests.recovery.commands import BRIEF, SHAPE
from tests.recovery.remedies.cases import CASE, OTHERS, case, environment, finetune, follow, plan, train
from tests.runs import as_arguments, free_port

pytestmark = pytest.mark.slow
QLORA = partial(finetune, quantize="nf4", dry_run=True, hardware="4xH100", device=None, precision=None, threads=None)
FP8, NO_FP8 = {"precision": "fp8"}, {"precision": "bf16"}


# fmt: off
DEGREES = [
    *case(plan, {"tp": 4}, "--tp 4 must divide the model's 2 heads", {"tp": 2}, {"n_head": 4}),
    *case(plan, {"tp": 2, "cp": 2}, "--tp 2 times --cp 2 must divide", {"cp": None}, {"n_head": 4}),
    *case(plan, {"tp": 2, "mlp_width": 33}, "must divide the MLP's width", {"mlp_width": 34}),
    *case(plan, {"cp": 2, "block_size": 31}, "must divide the context of 31", {"block_size": 32}),
    *case(plan, FP8 | {"cp": 2, "block_size": 48}, "to be a multiple of 32", {"block_size": 64}),
    *case(plan, {"ep": 2}, "Drop it, or give --n-experts", {"ep": None}, {"n_experts": 4}),
    *case(plan, {"ep": 4, "n_experts": 6}, "must divide the model's 6 experts", {"ep": 2}, {"n_experts": 8}),
    *case(plan, {"ep": 4, "n_experts": 4, "pp": 2, "dp": 2}, "--ep must divide a stage's workers", {"ep": 2}),
    *case(plan, {"workers": 4, "pp": 3}, "must multiply to 4 workers", {"pp": 2}),
    *case(plan, {"pp": 2, "dp": 2, "tp": 2, "cp": 2, "n_head": 4, "hardware": "8xH100"},
          "Lower --pp, --dp, --cp or --tp", *({name: 1} for name in ("pp", "dp", "cp", "tp"))),
    *case(plan, {"pp": 4}, "Lower --pp, or add layers", {"pp": 3}, {"n_layer": 2}),
    *case(plan, {"pp": 2, "pp_schedule": "interleaved"}, "use --pp-schedule 1f1b, or lower --pp",
          {"pp_schedule": "1f1b"}, {"pp": 1}),
    *case(QLORA, {"tp": 2}, "Drop it, and use --pp", {"tp": None, "pp": 2}),
    *case(QLORA, {"fsdp": True}, "can't shard quantized weights", {"fsdp": None, "pp": 2}),
]
HARDWARE = [
    *case(plan, FP8 | {"hardware": "A100"}, "Use --precision bf16", NO_FP8),
    *case(plan, FP8 | {"hardware": "V100"}, "Use --precision fp16", {"precision": "fp16"}),
    *case(plan, FP8 | {"block_size": 24}, "Change them, or use --precision bf16", {"block_size": 32}, NO_FP8),
    *case(QLORA, FP8 | {"quantize": None}, "which are frozen here", NO_FP8),
    *case(plan, {"hardware": "eight"}, "must look like 8xA100-40GB", {"hardware": "8xA100-40GB"}),
    *case(plan, {"hardware": "T4", "block_size": 10**7, "n_embd": 1024, "data": None},
          "Use a smaller model or --block-size", {"block_size": 32}),
]
LAUNCHERS = [
    *case(train, {}, "To use this node alone, give --workers", {"workers": 1},
          given=environment(SLURM_JOB_ID="7", SLURM_JOB_NUM_NODES="2")),
]
# fmt: on


@pytest.mark.parametrize(CASE, DEGREES + HARDWARE + LAUNCHERS)
def test_a_remedy_works(work, run, flags, given, said, remedy):
    follow(run, flags, given, said, remedy)


def launched(**variables):
    """Start two ranks, and return the output and the exit code of each."""
    words = [sys.executable, "-m", "argonne.train", *as_arguments(BRIEF | SHAPE | {"data": "text.txt", "out": "new"})]
    each = ({"RANK": rank, "LOCAL_RANK": rank, "PYTHONPATH": str(Path(argonne.__file__).parents[1])} for rank in "01")
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [OTHERS.enter_context(subprocess.Popen(words, env=os.environ | it | variables, **output)) for it in each]
    for rank in ranks:
        OTHERS.callback(rank.kill)
    return [(rank.communicate(timeout=600)[0], rank.returncode) for rank in ranks]


def test_ranks_meet_once_the_port_the_launch_and_the_interface_are_mended(work):
    environment(RANK="0", LOCAL_RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")()
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(RunFailed, match="check MASTER_ADDR and MASTER_PORT"),
    ):
        os.environ["MASTER_PORT"] = str(taken.getsockname()[1])
        train()
    with pytest.raises(RunFailed, match="Check that the launcher started them"):
        train(hang_timeout=1)
    for output, code in launched(MASTER_PORT=str(free_port()), GLOO_SOCKET_IFNAME="none0"):
        assert code == 1 and "Set GLOO_SOCKET_IFNAME" in output
    assert [code for _, code in launched(MASTER_PORT=str(free_port()), GLOO_SOCKET_IFNAME="lo")] == [0, 0]
    assert max(list_checkpoints(Path("new"))) == 4
