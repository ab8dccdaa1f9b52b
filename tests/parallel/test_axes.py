"""Tensor, context and expert parallelism on four real workers, against one process."""

from collections import deque
from functools import cache

import pytest
import torch

from argonne.checkpoint.parts import join_parts
from argonne.launch.supervisor import run_workers
from tests.parallel.axes import MODELS, QUICK, SLOW, alone

CASES = [*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW)]
TOLERANCES = {"fp32": 1e-4, "bf16": 0.03, "fp8": 0.1}

pytestmark = pytest.mark.parametrize("case", CASES, ids=str)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("axes")


@pytest.fixture(scope="module")
def workers(request, folder):
    """One set of workers runs all the cases that are selected."""
    selected = {str(item.callspec.params["case"]) for item in request.session.items if item.module is request.module}
    job, messages = {"cases": sorted(selected), "folder": str(folder)}, []
    failure = run_workers("tests.parallel.axes", job, 4, folder / "logs", None, messages.append, lambda: False)
    assert failure is None, "\n".join(path.read_text() for path in (folder / "logs").iterdir())
    return [message["results"] for message in sorted(messages, key=lambda message: message["rank"])]


@cache
def one_process(model, precision, folder):
    return alone(model, precision, folder / f"{model} {precision}")


def test_every_rank_gets_one_process_s_losses_norms_scores_and_logits(case, workers, folder):
    precision = case.plan.get("precision", "fp32")
    expected, tolerance = one_process(case.model, precision, folder), TOLERANCES[precision]
    for found in (worker[str(case)] for worker in workers):
        assert not found["fallbacks"]
        assert found["steps"] == pytest.approx(expected["steps"], abs=tolerance, rel=tolerance * (precision != "fp32"))
        for name in ("logprobs", "logits") if precision == "fp32" else ():
            torch.testing.assert_close(torch.tensor(found[name]), torch.tensor(expected[name]), atol=1e-3, rtol=0)


def test_the_ranks_parts_join_to_one_process_s_checkpoint(case, workers, folder):
    precision = case.plan.get("precision", "fp32")
    one_process(case.model, precision, folder)
    found, expected = (
        join_parts(sorted((folder / name).iterdir())) for name in (str(case), f"{case.model} {precision}")
    )
    for joined, whole in zip(found, expected, strict=True):
        assert {name: t.shape for name, t in joined.items()} == {name: t.shape for name, t in whole.items()}
        for name in whole if precision == "fp32" else ():
            if "key.bias" not in name:  # its gradient is all rounding, which AdamW scales up
                assert (joined[name] - whole[name]).norm() <= 2e-3 * whole[name].norm(), name


def test_collectives_match_and_cannot_deadlock(case, workers):
    """As NCCL needs: replay each rank's calls in order, letting one pass only when its whole group has reached it."""
    queues = [deque(worker[str(case)]["calls"]) for worker in workers]
    assert all(queues)
    while any(queues):
        heads = [queue[0] if queue else None for queue in queues]
        ready = [call for call in heads if call and all(heads[rank] == call for rank in call[0])]
        assert ready, heads
        for rank in ready[0][0]:
            queues[rank].popleft()


def test_tp_and_ep_divide_the_weights(case, workers):
    held, config = sum(worker[str(case)]["held"] for worker in workers), MODELS[case.model]
    split = case.plan.get("ep" if config.n_experts else "tp", 1)
    assert held <= (0.75 if split > 1 else 1) * 4 * config.parameter_count
