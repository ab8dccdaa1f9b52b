"""Programs are written against these names. They may gain company, and must never go or change."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import argonne
from argonne import finetune, train

DATA = (
    "data val-data mix tokenizer vocab-size text-column streaming cache-dir eval-tokens skip-documents max-documents "
    "skip-bad-rows document-masks config json"
)
RUN = (
    f"{DATA} out revision dry-run hardware arch n-layer n-head n-kv-head n-embd mlp-width block-size dropout "
    "tie-embeddings qk-norm zero-init rope-theta steps epochs tokens batch-size optimizer lr lr-schedule warmup-steps "
    "decay-share min-lr-share weight-decay beta1 beta2 grad-clip seed "
    "device workers pp dp fsdp pp-schedule micro-batch-size "
    "activation-checkpointing threads precision compile no-compile log-every eval-every sample-every sample-prompt "
    "checkpoint-every checkpoint-minutes keep-checkpoints shard-above rollback-spikes time-limit hang-timeout "
    "max-restarts on-exit track push-to-hub push-checkpoints public"
)
FLAGS = {
    "train": f"{RUN} preset init-from",
    "finetune": f"{RUN} model prompt-column response-column chat-template mask-between train-on-all add-tokens "
    "lora-rank lora-alpha lora-dropout lora-targets quantize unfreeze",
    "prepare": f"{DATA} preset",
    "generate": "prompt max-new-tokens temperature top-k top-p seed chat system revision n-head device precision",
    "evaluate": "data json block-size batch-size eval-tokens text-column revision n-head device precision",
    "export": "out dtype push-to-hub public revision n-head",
    "report": "out",
}


@pytest.mark.parametrize("name", FLAGS)
def test_help_lists_every_flag_without_importing_torch(name):
    words = [sys.executable, "-X", "importtime", "-m", "argonne", name, "--help"]
    result = subprocess.run(words, capture_output=True, text=True, check=True)
    assert set(FLAGS[name].split()) <= set(re.findall(r"--([\w-]+)", result.stdout))
    assert len(result.stdout.splitlines()) <= 50  # a screen
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "tyro" in imported and "torch" not in imported


@pytest.mark.parametrize("command", [train, finetune])
def test_help_all_explains_the_flags_that_help_only_names(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        command.main(["--help-all"])
    assert "The base of the rotary positions." in capsys.readouterr().out


def test_the_version():
    result = subprocess.run([Path(sys.executable).with_name("argonne"), "--version"], capture_output=True, text=True)
    assert result.stdout == f"argonne {argonne.__version__}\n"


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("forward", ["self", "idx", "targets"]),
        ("generate", ["self", "idx", "max_new_tokens", "temperature", "top_k"]),
        ("save_pretrained", ["self", "folder"]),
        ("distribute_model", ["self", "device_ids"]),
    ],
)
def test_the_model_s_methods(name, first):
    assert list(inspect.signature(getattr(argonne.ArgonneModel, name)).parameters)[: len(first)] == first


def test_the_package_s_names_and_the_config_s_defaults():
    assert all(callable(getattr(argonne, name)) for name in ("ArgonneConfig", "ArgonneModel", "load", "fit"))
    config = argonne.ArgonneConfig()
    shape = config.vocab_size, config.block_size, config.n_layer, config.n_head, config.n_embd, config.dropout
    assert (config.arch, *shape) == ("classic", 12000, 2048, 24, 24, 1296, 0.1)
