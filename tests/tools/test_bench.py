import json
import os
import subprocess
import sys
from dataclasses import asdict

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from argonne.interop.hf_config import from_hf_config
from argonne.settings.presets import config_of
from tools.bench import __main__ as command
from tools.bench import families, ours, quality
from tools.bench.jobs.peer_models import TransformersLoss
from tools.bench.measure import PEERS, ROOT, BenchError, in_turns, run_command
from tools.bench.table import Figure, ratio, table
from tools.bench.train import Mode, Result, contest
from tools.bench.workloads import CLASSIC, MODERN


def test_a_figure_shows_its_median_and_half_its_range():
    assert f"{Figure([900, 1000, 1300]):,.0f}" == "1,000 ± 20%"
    assert f"{Figure([2.5]):.2f}" == "2.50"
    assert ratio(Figure([3, 300, 1]), Figure([2])) == "1.50x"


def test_a_table_is_aligned_markdown():
    assert table(("", "MB"), [("peer", 1234)]) == "|      |   MB |\n| ---- | ---: |\n| peer | 1234 |"


def test_turns_reverse_each_round():
    clock = iter(range(6))
    assert in_turns(dict.fromkeys("ab", clock.__next__), 3) == {"a": [0, 3, 4], "b": [1, 2, 5]}


def test_every_mode_runs_in_every_round():
    seconds = {Mode("peer", True): 2, Mode("peer", False): 1, Mode("us", True): 3, Mode("us", False): 4}
    results = contest(tuple(seconds), lambda mode: Result(seconds[mode]), rounds=3)
    assert results == {mode: [Result(step)] * 3 for mode, step in seconds.items()}


def test_step_time_leaves_out_the_warm_up():
    rows = [{"elapsed_s": seconds} for seconds in (30, 50, 52, 56)]
    assert ours.Run(rows, [], 0, 0, 0).step_seconds(warmup=2) == 3


def test_a_failed_contestant_is_reported_with_its_last_words():
    with pytest.raises(BenchError, match=r"exited with 1:\nno such model"):
        run_command([sys.executable, "-c", "raise SystemExit('no such model')"])


def test_the_split_counts_characters_and_keeps_line_ends(tmp_path):
    (tmp_path / "text").write_bytes("雪\r\n".encode() * 10)
    assert [part.read_bytes() for part in quality.split(tmp_path / "text", tmp_path)] == [
        "雪\r\n".encode() * 9,
        "雪\r\n".encode(),
    ]


@pytest.mark.parametrize("workload", [CLASSIC.shrunk(), MODERN.shrunk()], ids=["classic", "modern"])
def test_the_peer_has_our_parameters_and_our_count_of_flops(workload):
    model = TransformersLoss(asdict(workload.config))
    workload.check_parameters("transformers", sum(parameter.numel() for parameter in model.parameters()))
    ids = torch.zeros(workload.batch_size, workload.config.block_size, dtype=torch.long)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(ids, ids).backward()
    assert counter.get_total_flops() == pytest.approx(workload.flops, rel=0.001)
    with pytest.raises(BenchError, match="built 1 parameters"):
        workload.check_parameters("transformers", 1)


@pytest.mark.parametrize("workload", families.WORKLOADS, ids=lambda workload: workload.name)
def test_a_family_s_peer_is_the_model_that_our_flags_train(workload, tmp_path):
    (tmp_path / f"tokenizer-{workload.config.vocab_size}.json").touch()  # or a million ids would be written
    assert config_of(workload.options(tmp_path, steps=1), workload.config.vocab_size) == workload.config
    with torch.device("meta"):
        peer = TransformersLoss(json.loads(json.dumps(workload.shape))).model
    assert from_hf_config(json.loads(peer.config.to_json_string()), "the peer") == workload.config


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian"], "no suite 'trian'"),
        (["--rounds", "0"], "at least 1"),
        (["finetune"], "needs --conversations"),
        (["--text", "no-such-file"], "no-such-file can't be read"),
        (["--text", os.devnull], "too short"),
    ],
)
def test_bad_arguments_are_refused(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(words)
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("suite", [name for name in command.SUITES if name != "finetune"])
def test_a_quick_suite_prints_its_table(suite):
    has_peers = PEERS in os.environ or (ROOT / ".venv-peers").exists()
    if not has_peers and suite not in ("stages", "recipe", "prepare", "planner", "layers"):
        pytest.skip("needs the peers' environment")
    done = subprocess.run(
        [sys.executable, "-m", "tools.bench", suite, "--quick"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "\n## " in done.stdout
    assert done.stdout.count("\n| ") >= 4
