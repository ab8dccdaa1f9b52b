"""Programs are written against these names. They may gain company, and must never go or change."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import inspect
import io
import json
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import argonne
from argonne import finetune, train
from argonne.errors import UserError
from argonne.plugin import Functions
from tests.launch.tracked import keep_wandb_offline

ROOT = Path(__file__).parents[1]
RELEASED = ROOT / "tests" / "fixtures" / "released-0.1.0"

DATA = (
    "data val-data mix tokenizer vocab-size text-column streaming cache-dir eval-tokens skip-documents max-documents "
    "skip-bad-rows document-masks config json"
)
RUN = (
    f"{DATA} out revision dry-run hardware arch n-layer n-head n-kv-head n-embd mlp-width block-size dropout "
    "n-experts experts-per-token "
    "tie-embeddings qk-norm zero-init rope-theta steps epochs tokens batch-size optimizer lr lr-schedule warmup-steps "
    "decay-share min-lr-share weight-decay beta1 beta2 grad-clip seed "
    "device workers pp dp fsdp pp-schedule micro-batch-size "
    "activation-checkpointing threads precision compile no-compile log-every eval-every sample-every sample-prompt "
    "checkpoint-every checkpoint-minutes keep-checkpoints shard-above rollback-spikes time-limit hang-timeout "
    "max-restarts on-exit track push-to-hub push-checkpoints public cuda-graphs deterministic profile eval-tasks "
    "batch-tokens embedding-lr small-head-init branch-from yarn plugin z-loss keep-every "
    "log-layers skip-steps "
    "plugin-args window full-attention-every embedding-norm fsdp-group network gpus-per-node"
)
FLAGS = {
    "train": f"{RUN} preset init-from lora-rank lora-alpha lora-dropout lora-targets quantize unfreeze",
    "finetune": f"{RUN} model prompt-column response-column chat-template mask-between train-on-all add-tokens "
    "lora-rank lora-alpha lora-dropout lora-targets quantize unfreeze",
    "prepare": f"{DATA} preset",
    "generate": "prompt max-new-tokens temperature top-k top-p seed chat system revision n-head device precision "
    "stop plugin",
    "evaluate": "data json block-size batch-size eval-tokens text-column revision n-head device precision "
    "document-masks skip-documents max-documents skip-bad-rows cache-dir tasks plugin",
    "export": "out format dtype push-to-hub public revision n-head plugin",
    "inspect": "step worst plugin device precision json",
    "report": "out json",
    "check": "device",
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


def test_the_package_s_names_and_the_config_s_defaults():
    assert all(
        callable(getattr(argonne, name))
        for name in ("ArgonneConfig", "ArgonneModel", "load", "fit", "add_loss", "training_only")
    )
    config = argonne.ArgonneConfig()
    shape = config.vocab_size, config.block_size, config.n_layer, config.n_head, config.n_embd, config.dropout
    assert (config.arch, *shape) == ("classic", 12000, 2048, 24, 24, 1296, 0.1)


# The command line


@functools.cache
def full_help(name):
    with contextlib.redirect_stdout(io.StringIO()) as text, pytest.raises(SystemExit, match="0"):
        importlib.import_module(f"argonne.{name}").main(["--help-all"])
    return re.sub(r"\x1b\[[\d;]*m", "", text.getvalue())


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


def run(*words, **options):
    result = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("name", FLAGS)
def test_each_command_is_also_a_module(name):
    assert f"argonne {name}" in run("-m", f"argonne.{name}", "--help")


def test_generate_is_also_a_script():
    assert flags_in(run(ROOT / "tools" / "generate.py", "--help")) == flags_in(full_help("generate"))


@pytest.mark.parametrize(
    ("name", "flag", "values"),
    [
        ("train", "preset", "auto toy 10m 40m 125m 350m 1b 3b 7b argonne-1"),
        ("train", "arch", "classic modern"),
        ("train", "optimizer", "adamw muon"),
        ("train", "lr-schedule", "cosine linear wsd constant"),
        ("train", "pp-schedule", "gpipe 1f1b interleaved zero-bubble"),
        ("train", "precision", "auto fp32 bf16 fp16 fp8"),
        ("finetune", "precision", "auto fp32 bf16 fp16 fp8"),
        ("finetune", "quantize", "nf4 int8"),
        ("generate", "precision", "auto fp32 bf16 fp16"),
        ("evaluate", "precision", "auto fp32 bf16 fp16"),
        ("export", "dtype", "fp32 bf16 fp16 q8_0"),
        ("export", "format", "hf gguf"),
    ],
)
def test_a_flag_s_choices(name, flag, values):
    offered = re.search(rf"--{flag}\W+?\{{(.*?)\}}", full_help(name))
    assert set(values.split()) <= set(offered[1].split(","))


@pytest.mark.parametrize(
    ("flag", "default"),
    {"max-new-tokens": "200", "temperature": "0.7", "top-k": "0", "top-p": "1.0", "precision": "auto"}.items(),
)
def test_generate_s_defaults(flag, default):
    text = " ".join(full_help("generate").replace("│", " ").split())
    assert re.search(rf"--{flag} .*?\(default: (.*?)\)", text)[1] == default


def test_evaluate_s_json(capsys):
    main = importlib.import_module("argonne.evaluate").main
    assert main([str(RELEASED / "base"), "--data", str(RELEASED / "text.txt"), "--eval-tokens", "64", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert set(scores) >= {"val_loss", "val_ppl", "val_bpb", "tokens", "bytes"}
    assert scores["tokens"] == 64


@pytest.mark.parametrize(("variable", "cache"), [("ARGONNE_CACHE", "."), ("HOME", ".cache/argonne")])
def test_prepare_s_json_and_where_its_store_goes(tmp_path, variable, cache):
    environment = {name: value for name, value in os.environ.items() if name not in ("ARGONNE_CACHE", "XDG_CACHE_HOME")}
    words = "-m", "argonne.prepare", "--data", RELEASED / "rows.jsonl", "--tokenizer", RELEASED / "base", "--json"
    summary = json.loads(run(*words, env=environment | {variable: str(tmp_path)}))
    keys = "documents tokens skipped sha256 skipped_by_reason text_bytes bytes_per_token lengths stores command"
    assert set(summary) >= set(keys.split())
    assert set(summary["lengths"]) >= {"shortest", "mean", "longest", "half_within", "most_within"}
    (store,) = map(Path, summary["stores"])
    assert store.is_relative_to(tmp_path / cache)
    assert set(os.listdir(store)) >= {"tokens.bin", "spare.bin", "store.json", "argonne_tokenizer.json"}


def test_the_plan_s_json(capsys):
    assert train.main(["--dry-run", "--preset", "1b", "--hardware", "8xA100-40GB", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    keys = (
        "pp dp fsdp schedule cuts micro_batch_size micro_batches activation_checkpointing device threads precision "
        "compile step_seconds idle peak_memory parameters steps"
    )
    assert set(plan) >= set(keys.split())
    assert (plan["parameters"], plan["steps"], plan["pp"] * plan["dp"]) == (1_062_296_576, 19_074, 8)


@pytest.mark.parametrize(("flag", "graphs"), [("--cuda-graphs", True), ("--no-cuda-graphs", False)])
def test_the_switches_for_a_gpu_reach_the_plan(capsys, flag, graphs):
    words = ["--dry-run", "--preset", "125m", "--hardware", "H100", "--json", "--precision", "fp8", "--deterministic"]
    assert train.main([*words, flag]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["cuda_graphs"], plan["precision"], plan["deterministic"]) == (graphs, "fp8", True)


def test_the_gpus_that_hardware_knows():
    gpus = "B200 H200 H100 H100-PCIe H100-NVL A100 L40S L4 A40 A10 A6000 4090 3090 V100 T4"
    for gpu in gpus.split():
        assert tuple(argonne.fit(dry_run=True, preset="toy", hardware=f"1x{gpu}")) == (None, None, [])


# A run


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A two-step run in the default folder, over a mix, with an exit hook and a tracker."""
    import wandb

    home = tmp_path_factory.mktemp("fitted")
    hook = "printenv ARGONNE_STATUS ARGONNE_EXIT_CODE ARGONNE_STEP ARGONNE_OUT ARGONNE_ERROR > hook.txt"
    flags = {"n_layer": 1, "n_head": 2, "n_embd": 16, "block_size": 16, "vocab_size": 300, "batch_size": 2}
    flags |= {"data": [str(RELEASED / "text.txt"), str(RELEASED / "rows.jsonl")], "mix": [3, 1], "steps": 2}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        keep_wandb_offline(patch, tmp_path_factory.mktemp("wandb"))
        patch.setenv("WANDB_PROJECT", "a-named-project")
        patch.setenv("WANDB_NAME", "a-named-run")
        result = argonne.fit(**flags, sample_every=2, device="cpu", precision="fp32", on_exit=hook, track=["wandb"])
        wandb.teardown()
    return result, home / "pretrained"


def test_fit_s_result(fitted):
    result, out = fitted
    model, tokenizer, metrics = result
    assert result._fields == ("model", "tokenizer", "metrics")
    assert isinstance(model, argonne.ArgonneModel) and model.tokenizer is tokenizer
    assert model.devices == [torch.device("cpu")]
    assert metrics == [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def test_the_rows_keys(fitted):
    (_, _, (*_, training, evaluation)), out = fitted
    keys = "step loss lr grad_norm tokens labelled_tokens tokens_per_s tflops peak_memory idle elapsed_s"
    assert set(training) >= set(keys.split())
    assert set(evaluation) >= {"step", "val_loss", "val_ppl", "val_bpb", "sources", "elapsed_s"}
    text, rows = evaluation["sources"].values()
    assert set(text) >= {"tokens", "epochs"}  # none of its few passages is held out
    assert set(rows) >= {"tokens", "epochs", "val_loss"}
    sample = json.loads((out / "samples.jsonl").read_text())
    assert set(sample) >= {"step", "prompt", "text"} and sample["prompt"] == "Long long time ago, "


def test_the_run_s_files_and_the_checkpoint_s_keys(fitted):
    _, out = fitted
    names = "config.yaml metrics.jsonl events.jsonl samples.jsonl timeline.json run.json logs/rank0.log"
    final = "config.json model.safetensors tokenizer.json tokenizer_config.json generation_config.json README.md"
    files = {path.relative_to(out).as_posix() for path in out.rglob("*")}
    assert files >= {*names.split(), *(f"final/{name}" for name in final.split())}
    stored = torch.load(out / "checkpoint_step_2.pth", weights_only=True, mmap=True)
    keys = "format_version step weights optimizer config tokenizer tuning origin settings metrics state plugin"
    assert set(stored) >= set(keys.split())
    query, table = "blocks.0.attention.query.weight", "embedding.tokens.weight"
    assert stored["weights"][query].dtype == torch.float32
    assert set(stored["optimizer"]) >= {f"{query}/momentum", f"{table}/exp_avg", f"{table}/exp_avg_sq"}


def test_the_exit_hook_s_variables(fitted):
    _, out = fitted
    assert (out.parent / "hook.txt").read_text().splitlines() == ["finished", "0", "2", str(out.resolve()), ""]


def test_wandb_s_variables(fitted):
    _, out = fitted
    (log,) = out.glob("wandb/offline-run-*/*.wandb")
    assert b"a-named-project" in log.read_bytes() and b"a-named-run" in log.read_bytes()


def test_the_trained_tokenizer_s_special_ids(fitted):
    (_, tokenizer, _), _ = fitted
    spellings = [tokenizer.decode([id_]) for id_ in range(5)]
    assert spellings == ["<|start_of_text|>", "<pad>", "<|end_of_text|>", "<unk>", "<mask>"]


# Python

REQUIRED = inspect.Parameter.empty
SAMPLING = {"max_new_tokens": 50, "temperature": 0.7, "top_k": None, "top_p": None}
STOPPING = {"stop_ids": (), "generator": None}
LOADING = {"device": "cpu", "dtype": torch.float32, "revision": None, "n_head": None, "plugin": None}


@pytest.fixture
def loaded():
    return argonne.load(RELEASED / "base")


@pytest.mark.parametrize(
    ("name", "in_order", "by_keyword"),
    [
        ("__init__", {"config": REQUIRED, "tokenizer": None}, {}),
        ("from_pretrained", {"source": REQUIRED}, LOADING),
        ("forward", {"idx": REQUIRED, "targets": None}, {}),
        ("generate", {"idx": REQUIRED, **SAMPLING}, STOPPING),
        ("stream", {"prompts": REQUIRED, **SAMPLING}, STOPPING),
        ("save_pretrained", {"folder": REQUIRED}, {"dtype": None}),
        ("distribute_model", {"device_ids": None}, {}),
        ("tokenizer.encode", {"text": REQUIRED}, {}),
        ("tokenizer.encode_prompt", {"text": REQUIRED}, {}),
        ("tokenizer.decode", {"ids": REQUIRED}, {}),
    ],
)
def test_the_methods_keywords_and_defaults(loaded, name, in_order, by_keyword):
    method = functools.reduce(getattr, name.split("."), loaded[0])
    signature = inspect.signature(method)
    defaults = {key: parameter.default for key, parameter in signature.parameters.items()}
    assert list(defaults.items())[: len(in_order)] == list(in_order.items())
    assert {key: defaults[key] for key in by_keyword} == by_keyword
    signature.bind(*in_order.values(), **by_keyword)
    signature.bind(**in_order, **by_keyword)


def test_the_config_s_fields_in_order_with_their_defaults():
    defaults = {
        "vocab_size": 12000,
        "block_size": 2048,
        "n_layer": 24,
        "n_head": 24,
        "n_embd": 1296,
        "dropout": 0.1,
        "arch": "classic",
        "n_kv_head": 24,
        "head_dim": 54,
        "mlp_width": 5184,
        "tie_embeddings": False,
        "norm_eps": 1e-5,
        "zero_init": False,
        "gelu": "exact",
        "qk_norm": False,
        "qkv_bias": False,
        "rope_theta": 10000.0,
        "rope_scaling": None,
    }
    assert list(dataclasses.asdict(argonne.ArgonneConfig()).items())[: len(defaults)] == list(defaults.items())
    assert argonne.ArgonneConfig(*defaults.values()) == argonne.ArgonneConfig(**defaults) == argonne.ArgonneConfig()
    modern = argonne.ArgonneConfig(arch="modern")
    assert (modern.dropout, modern.mlp_width) == (0, 3456)


def test_the_parameters_names():
    config = argonne.ArgonneConfig(vocab_size=10, block_size=4, n_layer=1, n_head=2, n_embd=8)
    model = argonne.ArgonneModel(config)
    attention = [f"blocks.0.attention.{name}" for name in ("norm", "query", "key", "value", "output")]
    mlp = [f"blocks.0.mlp.{name}" for name in ("norm", "up", "down")]
    modules = ["embedding.tokens", "embedding.positions", *attention, *mlp, "head.norm", "head.output"]
    assert {name.rpartition(".")[0] for name in model.state_dict()} == set(modules)
    assert model.get_parameter("embedding.positions.weight").shape == (4, 8)
    assert model.config == config and model.tokenizer is None
    assert config.parameter_count == sum(parameter.numel() for parameter in model.parameters())


def test_load_takes_from_pretrained_s_keywords():
    model, tokenizer = argonne.load(source=str(RELEASED / "base"), **LOADING | {"dtype": torch.bfloat16})
    assert isinstance(model, torch.nn.Module) and not model.training and model.tokenizer is tokenizer
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}


def test_a_plugin_s_names():
    assert Functions._fields[:3] == ("edit_model", "make_optimizer", "on_step")  # in a file, and as `fit`'s keywords
    assert list(inspect.signature(argonne.add_loss).parameters) == ["x", "per_token_loss", "name"]


def test_the_tokenizer(loaded):
    _, tokenizer = loaded
    text = "Zoë paints <|end_of_text|>"
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == tokenizer.decode(torch.tensor(ids)) == text
    assert tokenizer.encode_prompt(text) == ids
    assert [tokenizer.end_id, *tokenizer.stop_ids] == [2] and 2 not in ids


def test_calling_the_model(loaded):
    model, _ = loaded
    idx, targets = torch.tensor([[7, 8, 9]]), torch.tensor([[8, -100, 10]])
    logits, loss = model(idx, targets)
    assert logits.shape == (1, 3, model.config.vocab_size) and model(idx)[1] is None
    torch.testing.assert_close(loss, -logits[0].log_softmax(-1)[[0, 2], [8, 10]].mean())
    torch.testing.assert_close(copy.deepcopy(model)(idx)[0], logits)


def test_generate_and_stream(loaded):
    model, _ = loaded
    idx = torch.tensor([[7, 8, 9]])
    assert model.generate(idx).shape == (1, 53)
    drawn = [model.generate(idx, 5, top_k=40, top_p=0.9, generator=torch.Generator().manual_seed(1)) for _ in "12"]
    assert drawn[0].tolist() == drawn[1].tolist()
    greedy = model.generate(idx, max_new_tokens=4, temperature=0)[0, 3:].tolist()
    assert [first for first, _ in model.stream([[7, 8, 9], [7]], max_new_tokens=4, temperature=0)] == greedy
    assert model.generate(idx, temperature=0, stop_ids=greedy[:1]).tolist() == [[7, 8, 9, greedy[0]]]


def test_distributing_and_saving(loaded, tmp_path):
    model, tokenizer = loaded
    assert model.distribute_model(["cpu", "cpu"]) is model
    assert model.devices == [torch.device("cpu")] * 2
    model.save_pretrained(tmp_path / "saved", dtype=torch.bfloat16)
    again = argonne.ArgonneModel.from_pretrained(tmp_path / "saved")
    assert again.config == model.config and again.tokenizer.encode("A fox") == tokenizer.encode("A fox")
    rounded = {name: value.bfloat16().float() for name, value in model.state_dict().items()}
    torch.testing.assert_close(dict(again.state_dict()), rounded, atol=0, rtol=0)


def test_a_mistake_is_a_user_error(tmp_path):
    assert issubclass(UserError, ValueError)
    argonne.ArgonneModel(argonne.ArgonneConfig(10, 4, 1, 2, 8)).save_pretrained(tmp_path)
    assert argonne.ArgonneModel.from_pretrained(tmp_path).tokenizer is None
    with pytest.raises(UserError, match="tokenizer"):
        argonne.load(tmp_path)


def test_importing_argonne_hf_registers_the_original_s_type():
    from transformers import AutoConfig

    importlib.import_module("argonne.hf")
    assert AutoConfig.for_model("argonne").n_embd == 1296


# The docs

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*.*"))]
OTHER_PROGRAMS_FLAGS = {
    "hf": "--include --local-dir",
    "lm_eval": "--include_path --model_args --tasks",
    "sbatch and srun": "--array --cpus-per-task --gpus --gpus-per-node --kill-on-bad-exit --nodes --ntasks-per-node "
    "--open-mode --requeue --time --wait",
    "tensorboard": "--load_fast",
    "tools.bench": "--corpora --sizes",
    "torchrun": "--nnodes --nproc-per-node --rdzv-backend --rdzv-endpoint --shutdown-timeout --signals-to-handle",
}


def unknown_names(text):
    for name in set(re.findall(r"(?<![\w/.-])argonne(?:\.\w+)+", text)) - {"argonne.NAME"}:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            yield name
    for module, names in re.findall(r"from (argonne[\w.]*) import (\w+(?:, \w+)*)", text):
        yield from unknown_names(" ".join(f"{module}.{name}" for name in names.split(", ")))


def unknown_paths(text):
    """A path may start at the checkout or at the package. A bare file name may be the reader's own."""
    for path in re.findall(r"(?<![\w/.*-])(?:\w+/)+\w+\.py\b", text):
        if not (ROOT / path).exists() and not (ROOT / "argonne" / path).exists():
            yield path


def unknown_flags(text):
    """A flag on a command's line must be that command's. Elsewhere it may be any command's, or another program's."""
    ours = {name: flags_in(full_help(name)) | {"--help-all"} for name in FLAGS}
    others = flags_in(" ".join(OTHER_PROGRAMS_FLAGS.values()))
    yield from flags_in(text).difference(others, {"--version"}, *ours.values())
    for name, line in re.findall(rf"\bargonne[ .]({'|'.join(FLAGS)}) ([^\n`#]*)", text.replace("\\\n", " ")):
        yield from (f"{name} {flag}" for flag in flags_in(line) - ours[name])


@pytest.mark.parametrize("unknown", [unknown_names, unknown_paths, unknown_flags])
def test_what_the_docs_name_exists(unknown):
    found = {page.name: sorted(set(unknown(page.read_text(encoding="utf-8")))) for page in PAGES}
    assert "using-a-model.md" in found
    assert {page: names for page, names in found.items() if names} == {}


def test_the_docs_check_notices_what_does_not_exist():
    text = """
        `argonne.errors.UserError`, `argonne.errors.Gone`, `argonne.lost.name`, `from argonne import fit, unfit`
        `argonne/errors.py`, `argonne/gone.py`, `model/gone.py`, `--pp`, `--gone`, `argonne export run --pp 2`
    """
    assert set(unknown_names(text)) == {"argonne.errors.Gone", "argonne.lost.name", "argonne.unfit"}
    assert set(unknown_paths(text)) == {"argonne/gone.py", "model/gone.py"}
    assert set(unknown_flags(text)) == {"--gone", "export --pp"}
