import os
import re
import tempfile
from dataclasses import replace

import numpy as np
import pytest
import torch

from argonne.batch import Batch
from argonne.check import command as check
from argonne.check import worker as check_worker
from argonne.check.job import Variant, tiny_workload
from argonne.kernels.attention import block_mask
from argonne.launch.worker import WorkerEnv, assign_gpu
from argonne.model.gpt import is_visible
from argonne.model.masks import MASK_BLOCK
from argonne.parallel.control import ControlGroup
from argonne.parallel.mesh import Mesh
from argonne.planner.hardware import Hardware, parse_hardware
from argonne.training.optimizer import Optimizer
from tests.kernels import recorder

CPU = Hardware("cpu", "CPU", (16 * 10**9,), 2, False)


def table_for(name):
    hardware, table = parse_hardware(name), {}
    for case in check.list_cases(hardware, check.count_workers(hardware)):
        table.setdefault(case.layout, {})[case.speedup] = case.plan
    return table


@pytest.mark.parametrize(("name", "workers"), [("H100", 4), ("8xH100", 8)])
def test_every_layout_takes_every_worker_and_every_speedup_that_it_can(name, workers):
    table = table_for(name)
    assert list(table) == list(check.LAYOUTS)
    spread = [row for layout, row in table.items() if check.LAYOUTS[layout]]
    assert {plan.workers for row in spread for plan in row.values()} == {workers}
    assert list(table["zero-bubble"]) == ["fp32", "fp32, graphs", "bf16", "+ compile", "+ graphs", "+ fp8"]
    assert list(table["FSDP"]) == ["fp32", "bf16", "+ compile", "+ fp8"]
    assert list(table["1f1b with both"]) == ["fp32", "fp32, graphs", "+ compile", "+ graphs"]


def test_what_the_gpus_do_not_allow_is_left_out():
    assert list(table_for("2xV100")["1f1b"]) == ["fp32", "fp32, graphs", "fp16", "+ compile", "+ graphs"]
    assert all("1f1b x replicas" not in table_for(f"{count}xA100") for count in (2, 3, 5))


def test_workers_hide_from_nccl_that_they_share_a_gpu(monkeypatch):
    def assigned(hardware, rank, size):
        monkeypatch.setattr(os, "environ", {})
        return assign_gpu(hardware, WorkerEnv(rank, size, 0, 0, 0, None)), os.environ.get("NCCL_HOSTID")

    third = replace(parse_hardware("H100"), per_node=1, first_gpu=2)
    indices, hosts = zip(*(assigned(third, rank, 4) for rank in range(4)), strict=True)
    assert indices == (2, 2, 2, 2) and len(set(hosts)) == 4
    assert [assigned(parse_hardware("8xH100"), rank, 8) for rank in range(8)] == [(rank, None) for rank in range(8)]


@pytest.fixture(scope="module")
def judged():
    reference, plain = check_worker.train_plainly(tiny_workload(1)), check.list_cases(CPU, 1)[0]

    def judge(**switches):
        case = replace(plain, plan=replace(plain.plan, **switches))
        case.record(*check_worker.compare(case.plan, Mesh(case.plan, ControlGroup(), torch.device("cpu")), reference))
        return case

    return judge


@pytest.mark.parametrize("switches", [{"cuda_graphs": True}, {"precision": "bf16"}, {"precision": "fp8"}], ids=str)
def test_a_speedup_matches_unless_its_updates_are_lost(judged, monkeypatch, switches):
    recorder.install(monkeypatch.setattr)
    assert judged(**switches).text.startswith("ok")
    monkeypatch.setattr(Optimizer, "_update", lambda self: None)
    assert judged(**switches).failed


@pytest.mark.parametrize("layout", ["document masks", "sliding windows", "1f1b with both"])
def test_the_masks_leave_flex_attention_skipped_partial_and_full_blocks(layout):
    variant = check.VARIANTS[layout]
    work = tiny_workload(4, variant=variant)
    positions = np.arange(work.block_size)[None]
    if variant.documents:
        positions = check_worker.draw_positions(work, np.random.default_rng(0))
    blocks = block_mask(is_visible, torch.from_numpy(positions), work.config.window_of(0))
    partial = blocks.kv_num_blocks[..., -1]  # for the last queries, which have no block in their future
    full = blocks.full_kv_num_blocks[..., -1]
    assert (partial > 1).all() and (full > 0).all()  # the diagonal's is always partial
    assert (partial + full < work.block_size // MASK_BLOCK).all()
    assert work.config.head_dim >= 16


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["document masks", "sliding windows"])
def test_a_mask_that_is_lost_is_a_mismatch_even_in_bf16(layout):
    case = next(case for case in check.list_cases(CPU, 2) if case.layout == layout)
    mesh = Mesh(case.plan, ControlGroup(), torch.device("cpu"))
    reference = check_worker.train_plainly(tiny_workload(2, variant=case.variant), case.variant.documents)
    error, _ = check_worker.compare(case.plan, mesh, reference)
    assert error < check.TOLERANCES["fp32"]

    batches = [Batch(batch.inputs, batch.targets) for batch in reference.batches]
    unmasked = replace(reference, work=tiny_workload(2, variant=Variant(documents=True)), batches=batches)
    error, _ = check_worker.compare(case.plan, mesh, unmasked)
    assert error > check.TOLERANCES["bf16"]


def test_a_result_that_is_not_finite_is_a_mismatch(judged, monkeypatch):
    monkeypatch.setattr("argonne.training.optimizer.orthogonalize", lambda matrices, dtype: matrices * torch.nan)
    assert judged().text == "MISMATCH"


def test_a_speedup_that_fell_back_is_not_called_ok():
    case = check.list_cases(CPU, 1)[0]
    case.record(0.0, {"compile": "no compiler"})
    assert (case.text, case.failed) == ("fell back", False) and "no compiler" in case.note


@pytest.fixture
def on_a_faulty_node(monkeypatch, tmp_path, capsys):
    def run(*layouts):
        monkeypatch.setattr(check, "detect", lambda device: CPU)
        monkeypatch.setattr(check, "_WORKER", "tests.launch.faulty_check_worker")
        monkeypatch.setattr(check, "LAYOUTS", {name: check.LAYOUTS[name] for name in layouts})
        monkeypatch.setattr(check, "SPEEDUPS", {"fp32": {"precision": "fp32"}})
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        return check.main([]), capsys.readouterr().out

    return run


@pytest.mark.slow
def test_a_mismatch_exits_1(on_a_faulty_node):
    code, out = on_a_faulty_node("each device alone", "replicas")
    assert code == 1 and "1 check failed" in out
    assert re.search(r"each device alone +ok .*\nreplicas +MISMATCH\n", out)
    assert re.search(r"CPU worker 1: matmul TFLOP/s [\d.e-]+ in fp32; [\d.e-]+ GB/s", out)


@pytest.mark.slow
def test_a_dead_worker_is_named_and_the_later_layouts_still_run(on_a_faulty_node):
    code, out = on_a_faulty_node("FSDP", "1f1b")
    assert code == 1 and re.search(r"FSDP +FAILED\n1f1b +ok ", out)
    assert "worker 1 failed: it exited with code 7" in out


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_this_machine_passes(device, capsys):
    assert check.main(["--device", device]) == 0
    assert "fell back" not in capsys.readouterr().out
