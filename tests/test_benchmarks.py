"""Tasks through the commands: in training under each layout, in `evaluate`, and against lm-evaluation-harness."""

import json
import shutil
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from argonne import evaluate, finetune, load
from argonne.data.readers.tasks import load_tasks
from argonne.errors import UserError
from argonne.inference.local import token_logprobs
from argonne.inference.tasks import EncodedTask
from tests.data.task_rows import task_rows, write_rows
from tests.runs import column, train

RUN = {"block_size": 64, "steps": 20, "eval_every": 10, "checkpoint_every": 10, "sample_every": 0}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    return {name: write_rows(folder / f"{name}.jsonl", rows) for name, rows in task_rows(23).items()}


@pytest.fixture(scope="module")
def items(files):
    return [file if name == "own" else f"{name}={file}" for name, file in files.items()]


@pytest.fixture(scope="module")
def two_stages(story, items, tmp_path_factory):
    return train(story, tmp_path_factory.mktemp("run"), eval_tasks=items, pp=2, micro_batch_size=2, **RUN).out


def evaluated(capsys, *argv):
    capsys.readouterr()
    assert evaluate.main([*map(str, argv), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def scores(out):
    """The logged scores, without the overlap, which `evaluate` can't know."""
    logged = column(out, "tasks")
    assert {task.pop("overlap") for tasks in logged.values() for task in tasks.values()} == {0}
    return logged


def test_two_stages_log_the_scores_that_one_process_gives_their_checkpoints(two_stages, files, items, capsys):
    logged = scores(two_stages)
    assert list(logged) == [10, 20] and logged[10] != logged[20]
    assert {name: task["examples"] for name, task in logged[20].items()} == dict.fromkeys(files, 23)
    for step, tasks in logged.items():
        assert evaluated(capsys, two_stages / f"checkpoint_step_{step}.pth", "--tasks", *items) == {"tasks": tasks}


def test_evaluate_scores_text_and_tasks_together(two_stages, files, story, capsys):
    argv, own = [two_stages, "--data", story, "--eval-tokens", 64], scores(two_stages)[20]["own"]
    assert evaluated(capsys, *argv, "--tasks", files["own"]) == evaluated(capsys, *argv) | {"tasks": {"own": own}}
    evaluate.main([str(two_stages), "--tasks", files["own"], "--batch-size", "1"])
    assert (
        capsys.readouterr().out == f"own{' ' * 12}acc {own['acc']:.4f}, acc_norm {own['acc_norm']:.4f}, 23 examples\n"
    )


def test_a_bad_task_fails_before_the_data_or_the_model_is_read(tmp_path):
    with pytest.raises(UserError, match="Did you mean piqa"):
        train("missing.txt", tmp_path / "run", eval_tasks="piqaa")
    with pytest.raises(UserError, match="Did you mean piqa"):
        evaluate.main([str(tmp_path), "--tasks", "piqaa"])
    with pytest.raises(UserError, match="nothing to score"):
        evaluate.main([str(tmp_path)])


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"pp": 2, "dp": 2, "fsdp": True, "pp_schedule": "interleaved"}], ids=str)
def test_a_resumed_run_keeps_its_tasks_under_another_layout(story, two_stages, tmp_path, layout):
    shutil.copy(two_stages / "checkpoint_step_10.pth", tmp_path)
    train(story, tmp_path, track=["tensorboard"], **RUN, **layout)
    assert scores(tmp_path) == scores(two_stages)
    tracked = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("tasks/piqa/acc_norm")[-1]
    assert (tracked.step, tracked.value) == (20, pytest.approx(column(tmp_path, "tasks")[20]["piqa"]["acc_norm"]))


@pytest.mark.slow
def test_tasks_leave_training_as_it_was(story, items, tmp_path):
    with_tasks, without = (
        train(story, tmp_path / name, eval_tasks=tasks, dropout=0.1, **RUN).out
        for name, tasks in (("with", items), ("without", []))
    )
    assert column(with_tasks, "loss") == column(without, "loss")
    assert column(with_tasks, "tasks") and not column(without, "tasks")


@pytest.mark.slow
def test_a_fine_tune_takes_its_tasks_from_yaml(two_stages, files, tmp_path, capsys):
    chat = write_rows(tmp_path / "chat.jsonl", [{"prompt": f"say {n}", "response": f"the {n}"} for n in range(40)])
    flags = {"model": str(two_stages), "data": chat, "out": str(tmp_path / "run"), "eval_tasks": files["own"]}
    flags |= {"steps": 2, "lora_rank": 2, "precision": "fp32", "device": "cpu"}
    (tmp_path / "flags.yaml").write_text(yaml.safe_dump(flags))
    assert finetune.main(["--config", str(tmp_path / "flags.yaml")]) == 0
    assert column(tmp_path / "run", "tasks")[2] == evaluated(capsys, tmp_path / "run", "--tasks", files["own"])["tasks"]


_HARNESS = {
    "hellaswag": "hellaswag/hellaswag.yaml",
    "arc_easy": "arc/arc_easy.yaml",
    "arc_challenge": "arc/arc_challenge.yaml",
    "piqa": "piqa/piqa.yaml",
    "winogrande": "winogrande/default.yaml",
    "boolq": "super_glue/boolq/default.yaml",
    "lambada_openai": "lambada/lambada_openai.yaml",
}


@pytest.mark.slow
@pytest.mark.parametrize("begins", [False, True], ids=["no BOS", "BOS"])
def test_every_example_agrees_with_lm_evaluation_harness(story, files, tmp_path, monkeypatch, begins):
    """The harness runs its own task definitions on our rows, with transformers' copy of the model."""
    import datasets
    import lm_eval
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks._yaml_loader import load_yaml

    # Trained until it finishes some of LAMBADA's passages, which end in a word. BoolQ's are longer than its context.
    lines = story.read_text().splitlines()
    passages = [{"text": f"{first}\n{second[:-1]}"} for first, second in pairwise(lines[:24])]
    files = files | {"lambada_openai": write_rows(tmp_path / "lambada.jsonl", passages)}
    out = train(story, tmp_path / "run", **RUN | {"steps": 60, "eval_every": 0, "checkpoint_every": 0}).out
    model, tokenizer = load(out)
    harness = HFLM(str(out / "final"), device="cpu", dtype="float32", batch_size=4, max_length=64)
    if begins:
        tokenizer = replace(tokenizer, begin_id=tokenizer.end_id)
        harness.tokenizer.bos_token, harness.tokenizer.add_bos_token = harness.tokenizer.eos_token, True

    own = {"task": "own", "output_type": "multiple_choice", "test_split": "test"}
    own["doc_to_text"] = lambda row: row["query"].rstrip(" ")  # the harness would put a second space after it
    own |= {"doc_to_choice": "choices", "doc_to_target": "gold"}
    configs = {name: load_yaml(Path(lm_eval.__file__).parent / "tasks" / path) for name, path in _HARNESS.items()}
    for name, config in (configs | {"own": own}).items():
        rows = datasets.Dataset.from_list([json.loads(line) for line in Path(files[name]).read_text().splitlines()])
        splits = datasets.DatasetDict(train=rows, validation=rows, test=rows)
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, splits=splits, **__: splits)
        (task := ConfigurableTask(config=config)).set_config("num_fewshot", 0)
        samples = lm_eval.evaluate(harness, {"tasks": {name: task}}, bootstrap_iters=0)["samples"][name]

        ours = EncodedTask(load_tasks([f"{name}={files[name]}"])[0], tokenizer, 64)
        results = ours.results(token_logprobs(model, batch) for batch in ours.batches(256))
        assert 0 < sum(result.acc for result in results) < 23, name
        for result, sample in zip(results, sorted(samples, key=lambda sample: sample["doc_id"]), strict=True):
            assert result.logprobs == pytest.approx([logprob for logprob, _ in sample["filtered_resps"]], abs=1e-3)
            assert (result.acc, result.acc_norm) == (sample["acc"], sample.get("acc_norm", result.acc_norm)), name
