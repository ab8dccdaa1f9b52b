"""The real torchtitan, built and stepped on the CPU in the peers' environment."""

import json
from dataclasses import asdict, replace

import pytest

from tools.bench.gpu import Match
from tools.bench.machine import MatmulPeak
from tools.bench.measure import BenchError, peer_python, run_command
from tools.bench.train import Setup, run_peer

pytestmark = pytest.mark.slow

LEARN_ONE_BATCH = """
import json, sys, torch
from torchao.float8.float8_linear import Float8Linear
from tools.bench.jobs.peer_models import TorchtitanLoss

torch.manual_seed(0)
model = TorchtitanLoss(json.loads(sys.argv[1]), fp8=True, compile=False)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
ids = torch.randint(16, (2, 32))
losses = []
for _ in range(8):
    optimizer.zero_grad()
    loss = model(ids, ids + 1)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
fp8_layers = sum(isinstance(module, Float8Linear) for module in model.modules())
parameters = sum(parameter.numel() for parameter in model.parameters() if parameter.grad.any())
print(json.dumps({"losses": losses, "fp8_layers": fp8_layers, "parameters": parameters}))
"""


@pytest.fixture
def python():
    try:
        return peer_python()
    except BenchError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("tied", [False, True])
def test_the_model_has_our_parameters_and_is_timed(python, tmp_path, tied):
    match = Match("10m", 4, 2, "bf16")
    workload = match.workload(1, quick=True)
    _, mode = match.modes(quick=True)
    setup = Setup("cpu", 1, 1, 2, 1, 1, MatmulPeak({}, [], False), tmp_path)
    workload = replace(workload, config=replace(workload.config, tie_embeddings=tied))
    assert run_peer(mode, workload, setup).step_seconds > 0  # it raises if the parameters are not ours


def test_the_untied_model_trains_all_our_parameters_with_its_blocks_in_fp8(python):
    config = Match("1b", 2, 2, "fp8").workload(1, quick=True).config
    done = run_command([python, "-c", LEARN_ONE_BATCH, json.dumps(asdict(config))], threads=1)
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["parameters"] == config.parameter_count
    assert result["fp8_layers"] == config.n_layer * len(config.linear_shapes())
    assert result["losses"][-1] < result["losses"][0] / 2
