import json
import random
import re
import shutil
from collections import Counter
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from argonne.batch import IGNORE
from argonne.data.chat.conversations import Conversations, prepare_conversations
from argonne.data.chat.options import ChatOptions
from argonne.data.chat.store import ExampleStore
from argonne.data.loader import deal
from argonne.data.options import DataOptions
from argonne.errors import UserError
from argonne.records import from_dict
from tests.data.chat.styles import CHATML, assistant, base_tokenizer, styled, user, write_rows

ROOT = Path(__file__).parents[3]
BLOCK = 96
PAIRS = [{"question": f"q{n}" + "?" * (n % 17), "answer": f"a{n}" + "!" * (n % 23)} for n in range(100)]
BRACKETS = ChatOptions(mask_between=(("<<", ">>"),))
PLAIN = ChatOptions()


@pytest.fixture
def prepare(tmp_path):
    def prepare(
        rows=PAIRS, chat=PLAIN, block_size=BLOCK, tokenizer=None, known=None, parent=None, version=3, **options
    ):
        if "data" not in options:
            options["data"] = (write_rows(tmp_path / "data" / "a.jsonl", rows),)
        data = DataOptions(**{"cache_dir": str(tmp_path / "cache"), **options})
        return prepare_conversations(data, chat, tokenizer or base_tokenizer(), block_size, known, version, parent)

    return prepare


def segments(batch):
    """The inputs and targets from each position 0 to the next."""
    for inputs, targets, positions in zip(batch.inputs, batch.targets, batch.positions, strict=True):
        starts = np.flatnonzero(positions == 0)
        for part in np.split(np.arange(len(inputs)), starts[1:]):
            assert positions[part].tolist() == list(range(len(part)))
            yield inputs[part], targets[part]


def answers(batches, tokenizer):
    found = (targets[targets != IGNORE] for batch in batches for _, targets in segments(batch))
    return [tokenizer.decode(ids).removesuffix("</s>") for ids in found if len(ids)]


def training(source, tokenizer, rows, seed=0):
    return [batch for batch, _ in islice(source.batches(tokenizer, BLOCK, 1, seed, None), rows)]


def held_out(source, tokenizer):
    return answers((batch for _, batch in source.validation(tokenizer, BLOCK, 2)), tokenizer)


def everything(source, tokenizer):
    return answers(training(source, tokenizer, source.sequences_per_epoch(BLOCK)), tokenizer) + held_out(
        source, tokenizer
    )


def test_each_example_comes_once_an_epoch_in_an_order_of_the_seed_and_the_epoch(prepare):
    source, tokenizer = prepare()
    rows, held = source.sequences_per_epoch(BLOCK), held_out(source, tokenizer)
    batches = training(source, tokenizer, 2 * rows)
    first, second = answers(batches[:rows], tokenizer), answers(batches[rows:], tokenizer)
    reseeded = answers(training(source, tokenizer, rows, seed=1), tokenizer)
    for epoch in (first, second, reseeded):
        assert sorted(epoch + held) == sorted(pair["answer"] for pair in PAIRS)
    assert first != second != reseeded != first
    assert 3 <= len(held) <= 7
    assert source.sample_prompt in [pair["question"] for pair in PAIRS if pair["answer"] in held]
    assert sum(batch.labelled for batch in batches[:rows]) == source.train_labels
    assert source.train_tokens > 0.9 * rows * BLOCK


def test_the_real_end_token_is_learnt_and_padding_with_it_is_not(prepare):
    source, tokenizer = prepare([{"prompt": "Q", "response": "A"}])
    assert tokenizer.pad_id == tokenizer.end_id
    (inputs, targets), (padding, unlabelled) = segments(*training(source, tokenizer, 1))
    assert tokenizer.decode(inputs) == "<s>User:\nQ</s>Assistant:\nA"
    assert targets.tolist() == [IGNORE] * (len(inputs) - 2) + [inputs[-1], tokenizer.end_id]
    assert (set(padding), set(unlabelled)) == ({tokenizer.pad_id}, {IGNORE})


def test_packed_examples_get_the_logits_that_they_get_alone(prepare):
    import torch

    from tests.model.models import tiny_gpt

    source, tokenizer = prepare()
    batch = max(training(source, tokenizer, 10), key=lambda batch: np.count_nonzero(batch.positions == 0))
    sizes = {"vocab_size": tokenizer.vocab_size, "block_size": BLOCK, "n_layer": 1, "n_head": 2, "n_embd": 16}
    model = tiny_gpt("classic", **sizes, n_kv_head=2, head_dim=8).eval()
    packed, _ = model(torch.from_numpy(batch.inputs), positions=torch.from_numpy(batch.positions))
    alone = [model(torch.from_numpy(inputs)[None])[0] for inputs, _ in segments(batch)]
    assert len(alone) > 1
    torch.testing.assert_close(packed, torch.cat(alone, dim=1), atol=1e-4, rtol=1e-4)


def test_truncated_and_dropped_examples_are_counted(prepare):
    odd = [
        {"question": "q", "answer": "!" * 200},
        {"question": "?" * 200, "answer": "a"},
        {"messages": [user("q"), assistant("whole"), user("?" * 200)]},
        {"messages": [user("q")]},
        {"question": "q", "answer": None},
    ]
    source, tokenizer = prepare(PAIRS + odd)
    counts = "1 truncated, 3 dropped (1 empty, 1 with no answer to learn, 1 with no answer within --block-size)"
    assert counts in source.describe()
    assert counts in source.preview(tokenizer)
    room = BLOCK + 1 - len(tokenizer.encode("User:\nq") + tokenizer.encode("Assistant:\n")) - 2
    assert set(everything(source, tokenizer)) - {pair["answer"] for pair in PAIRS} == {"!" * room, "whole"}


def test_it_is_an_error_if_truncation_leaves_no_label(prepare):
    with pytest.raises(UserError, match=r"no example to train on: 100 dropped.*Raise --block-size"):
        prepare(block_size=4)


def test_the_preview_marks_labels_and_is_safe_to_print(prepare):
    source, tokenizer = prepare([{"question": "Q\x1b", "answer": "1<<x>>2"}] * 3, BRACKETS)
    assert "<s>User:\nQ\\x1b</s>Assistant:\n⟦1⟧<<x>>⟦2</s>⟧" in source.preview(tokenizer)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "q", "answer": "<<a"}, "'<<' without its '>>'"),
        ({"question": "q", "answer": "\ud83d"}, "half a character"),
        ({"title": "t"}, "no conversation is recognised"),
    ],
)
def test_a_bad_row_is_named_or_counted(prepare, row, message):
    rows = [*PAIRS[:6], row, *PAIRS[6:]]
    with pytest.raises(UserError, match=rf"a\.jsonl, line 7: .*{message}"):
        prepare(rows, BRACKETS)
    source, _ = prepare(rows, BRACKETS, skip_bad_rows=True)
    assert "1 broken" in source.describe()
    assert source.fingerprint == prepare()[0].fingerprint


def test_copies_of_a_held_out_example_are_not_trained_on(prepare):
    source, tokenizer = prepare(PAIRS[:30] * 7)
    trained = answers(training(source, tokenizer, source.sequences_per_epoch(BLOCK)), tokenizer)
    assert set(Counter(trained).values()) == {7}
    assert len(set(held_out(source, tokenizer)) - set(trained)) == 30 - len(set(trained)) > 0


@pytest.mark.parametrize(("mix", "version"), [((9, 1), 2), ((1, 9), 3)])
def test_a_mix_validates_on_nothing_that_another_source_trains_on(prepare, tmp_path, mix, version):
    names = write_rows(tmp_path / "a.jsonl", PAIRS), write_rows(tmp_path / "b.jsonl", PAIRS[::-1])
    source, tokenizer = prepare(data=names, mix=mix, eval_tokens=200, version=version)
    trained = answers(training(source, tokenizer, 12 * source.sequences_per_epoch(BLOCK)), tokenizer)
    assert (validated := set(held_out(source, tokenizer))) and validated.isdisjoint(trained)


def test_val_data_eval_tokens_and_shards(prepare, tmp_path):
    options = {"val_data": (write_rows(tmp_path / "val.jsonl", PAIRS[50:]),), "skip_documents": 5, "max_documents": 10}
    source, tokenizer = prepare(**options)
    assert sorted(everything(source, tokenizer)) == sorted(pair["answer"] for pair in PAIRS[5:15] + PAIRS[50:])
    assert len(held_out(source, tokenizer)) == 50
    scored = held_out(*prepare(**options, eval_tokens=100))
    assert 350 < sum(len(pair["question"] + pair["answer"]) + 1 for pair in PAIRS if pair["answer"] in scored) <= 400
    assert len(held_out(*prepare(eval_tokens=1))) == 1


def test_a_mix_follows_its_weights_and_resumes_exactly(prepare, tmp_path):
    names = write_rows(tmp_path / "a.jsonl", PAIRS[:30]), write_rows(tmp_path / "b.jsonl", PAIRS[30:])
    source, tokenizer = prepare(data=names, mix=(3, 1))
    steps = list(islice(source.batches(tokenizer, BLOCK, 4, 5, None), 30))
    first, second = source.consumed(steps[-1][1]).values()
    assert first.tokens / second.tokens == pytest.approx(3, rel=0.05)
    assert first.epochs > 2 * second.epochs > 2
    assert {name for name, _ in source.validation(tokenizer, BLOCK, 2)} == set(names)

    restored = from_dict(Conversations, json.loads(json.dumps(asdict(source))))
    assert restored == source
    for step in range(len(steps) - 1):
        batch, cursor = next(restored.batches(tokenizer, BLOCK, 4, 5, json.loads(json.dumps(steps[step][1]))))
        np.testing.assert_equal((asdict(batch), cursor), (asdict(steps[step + 1][0]), steps[step + 1][1]))


def test_a_resume_needs_the_store_or_the_files(prepare, tmp_path):
    (template := tmp_path / "data" / "chat.jinja").parent.mkdir()
    template.write_text(CHATML)
    chat = ChatOptions(chat_template=str(template), add_tokens=("<new>",))
    source, tokenizer = prepare(chat=chat, block_size=200)
    gone = {"chat": chat, "block_size": 200, "tokenizer": tokenizer, "known": source, "data": (source.sources[0].name,)}
    (tmp_path / "data").rename(tmp_path / "moved")
    assert prepare(**gone) == (source, tokenizer)
    with pytest.raises(UserError, match="no file matches"):
        prepare(**gone | {"chat": replace(chat, train_on_all=True)})

    (tmp_path / "cache").rename(tmp_path / "elsewhere")
    assert prepare(**gone, cache_dir=str(tmp_path / "elsewhere"))[0].fingerprint == source.fingerprint
    with pytest.raises(UserError, match="no file matches"):
        prepare(**gone)
    assert prepare(**gone | {"data": (str(tmp_path / "moved" / "a.jsonl"),)})[0].fingerprint == source.fingerprint


def test_a_template_is_told_the_date_on_which_the_run_began(prepare):
    source, tokenizer = prepare(tokenizer=styled("llama3"), block_size=200)
    resumed, _ = prepare(tokenizer=tokenizer, block_size=200, known=replace(source, date="1999-12-31"))
    assert f"Year: {source.date[:4]}" in source.preview(tokenizer)
    assert "Year: 1999" in resumed.preview(tokenizer)


def test_a_store_is_made_once_and_again_when_anything_changes(prepare):
    source, _ = prepare()
    ids = Path(source.sources[0].folder) / "ids.bin"
    made = ids.stat().st_mtime_ns
    assert (prepare()[0], ids.stat().st_mtime_ns) == (source, made)
    changed = [
        prepare(PAIRS[1:]),
        prepare(block_size=40),
        prepare(tokenizer=base_tokenizer("pieces")),
        prepare(tokenizer=styled("mistral")),
        prepare(chat=ChatOptions(train_on_all=True)),
        prepare(chat=ChatOptions(add_tokens=("!!",))),
        prepare(chat=ChatOptions(prompt_column="answer", response_column="question")),
    ]
    assert len({source.fingerprint, *(other.fingerprint for other, _ in changed)}) == 1 + len(changed)
    content = ids.read_bytes()
    ids.write_bytes(content[:-2])
    assert (prepare()[0], ids.read_bytes()) == (source, content)


def test_a_store_of_format_1_opens_and_a_newer_one_is_refused(tmp_path):
    folder = Path(shutil.copytree(ROOT / "tests" / "fixtures" / "example_store", tmp_path / "store"))
    example = ExampleStore(folder).example(1)
    assert (example.ids.tolist(), example.labelled.tolist()) == ([0, 7, 300, 1], [False, False, True, True])
    (folder / "examples.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match=r"format 2.*Upgrade"):
        ExampleStore(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"streaming": True}, "Drop --streaming"),
        ({"vocab_size": 300}, "model's own tokenizer"),
        ({"document_masks": False}, "never attend"),
        ({"text_column": "a", "chat": ChatOptions(prompt_column="b")}, "--text-column"),
        ({"chat": ChatOptions(add_tokens=("",))}, "empty token"),
        ({"chat": ChatOptions(mask_between=(("<<", ""),))}, "empty marker"),
        ({"chat": ChatOptions(prompt_column="a", response_column="a")}, "two columns"),
        ({"rows": []}, "no rows"),
        ({"skip_documents": 100}, "Lower --skip-documents"),
    ],
)
def test_refusals(prepare, options, message):
    with pytest.raises(UserError, match=message):
        prepare(**options)


@pytest.mark.parametrize("name", ["chat.jsonl", "tools.jsonl"])
def test_the_example_data_is_read_whole(prepare, name):
    source, _ = prepare(data=(str(ROOT / "examples" / "data" / name),), block_size=1024)
    index = ExampleStore(source.sources[0].folder).manifest
    assert (index.examples, index.truncated, index.dropped) == (20, 0, {})


def test_a_failed_attempt_leaves_no_partial_store(prepare, tmp_path):
    with pytest.raises(UserError, match="line 101"):
        prepare([*PAIRS, {"title": "t"}])
    assert not [path for path in (tmp_path / "cache" / "conversations").iterdir() if path.is_dir()]


def test_dedup_leaves_each_conversation_once(prepare):
    source, tokenizer = prepare(3 * PAIRS, dedup=True)
    trained = answers(training(source, tokenizer, source.sequences_per_epoch(BLOCK)), tokenizer)
    assert sorted(trained + held_out(source, tokenizer)) == sorted(pair["answer"] for pair in PAIRS)
    assert "200 repeated" in source.describe()


def trained_on(source, tokenizer):
    rows = [one.store.examples(indices) for one in source.sources for indices in one.packed(source.block_size)]
    return numbers([source.collate(rows, source.block_size, tokenizer.end_id)], tokenizer)


def validated_on(source, tokenizer):
    return numbers((batch for _, batch in source.validation(tokenizer, source.block_size, 8)), tokenizer)


def numbers(batches, tokenizer):
    """Which of `PAIRS` the batches hold, under any template."""
    return {int(re.search(r"a(\d+)", answer)[1]) for answer in answers(batches, tokenizer)}


def test_the_conversations_of_val_data_are_left_out_of_training_and_counted(prepare, tmp_path):
    val_data = (write_rows(tmp_path / "v.jsonl", PAIRS[42:52]),)
    source, tokenizer = prepare(PAIRS[:50], val_data=val_data)
    assert (trained_on(source, tokenizer), validated_on(source, tokenizer)) == ({*range(42)}, {*range(42, 52)})
    assert "8 left out" in source.describe()
    with pytest.raises(UserError, match="is validated on, so none of it can be trained on"):
        prepare(data=val_data, val_data=val_data)


def test_the_hold_out_does_not_depend_on_the_tokenizer_the_template_the_order_or_the_files(prepare, tmp_path):
    held = validated_on(*prepare())
    assert 3 <= len(held) <= 7
    marked = tmp_path / "marked.txt"
    marked.write_text("".join("<|user|>{question}<|end|><|bot|>{answer}<|end|>\n".format(**row) for row in PAIRS[:40]))
    rest = [{"messages": [user(pair["question"] + "\n"), assistant(pair["answer"])]} for pair in PAIRS[40:]]
    for options in (
        {"tokenizer": base_tokenizer("pieces")},
        {"tokenizer": styled("llama3"), "block_size": 300},
        {"rows": PAIRS[::-1], "dedup": True},
        {"data": (write_rows(tmp_path / "rest.jsonl", rest), str(marked)), "mix": (1, 9)},
    ):
        source, tokenizer = prepare(**options)
        assert (validated_on(source, tokenizer), trained_on(source, tokenizer)) == (held, {*range(100)} - held)
    short, tokenizer = prepare(block_size=24)  # which drops the long questions
    assert short.sources[0].store.manifest.dropped
    assert short.holdout == source.holdout


@pytest.mark.parametrize("seed", range(6))
def test_no_branch_validates_on_what_it_or_an_ancestor_trained_on(prepare, tmp_path, seed):
    rng = random.Random(seed)
    version = 1 + seed % 2 if seed < 2 else 3
    parent = None
    seen = set()
    validated = set()
    for generation in range(4):
        parts = [rng.sample(PAIRS, rng.choice([30, 60, 100])) for _ in range(rng.randint(1, 2))]
        data = tuple(write_rows(tmp_path / f"{generation}-{at}.jsonl", rows) for at, rows in enumerate(parts))
        mix = rng.choice([None, tuple(rng.randint(1, 9) for _ in data)])
        options = {
            "data": data,
            "mix": mix,
            "eval_tokens": rng.choice([10, 10_000]),
            "dedup": not mix and rng.random() < 0.5,
        }
        parent, tokenizer = prepare(**options, parent=parent, version=3 if parent else version)
        parent = from_dict(Conversations, json.loads(json.dumps(asdict(parent))))
        assert prepare(**options, known=parent)[0] == parent
        seen |= trained_on(parent, tokenizer)
        if generation or version == 3:
            validated |= validated_on(parent, tokenizer)
            assert seen.isdisjoint(validated_on(parent, tokenizer))
    assert validated


def test_a_branch_of_a_released_fine_tune_keeps_its_hold_out(prepare, tmp_path):
    parent, tokenizer = prepare(version=2)
    held = validated_on(parent, tokenizer)
    branch, _ = prepare(parent=parent)
    assert (validated_on(branch, tokenizer), branch.fingerprint) == (held, parent.fingerprint)
    subset = write_rows(tmp_path / "b.jsonl", PAIRS[::2])
    assert validated_on(*prepare(data=(subset,), parent=parent)) == {number for number in held if number % 2 == 0}


def test_a_replica_reads_its_own_rows_and_counts_the_whole_batch_s_labels(prepare):
    source, tokenizer = prepare()
    batch, _ = next(source.batches(tokenizer, BLOCK, 5, 0, None))
    rows, _ = next(source.steps(tokenizer, BLOCK, 5, 0, None))
    own = deal(rows, 1, 2)
    assert own.labelled == batch.labelled
    assert source.collate(own.sequences, BLOCK, tokenizer.end_id).targets.tolist() == batch.targets[1::2].tolist()


def test_a_template_that_ends_answers_with_no_token_is_refused_but_for_a_released_run(prepare):
    template = CHATML.replace("<|im_end|>", "<over>")
    endless = ChatOptions(chat_template=template)
    with pytest.raises(UserError, match="would never learn to stop"):
        prepare(chat=endless)
    data, tokenizer = prepare(chat=ChatOptions(chat_template=template, add_tokens=("<over>",)))
    assert tokenizer.decode(tokenizer.stop_ids) == "<over>"
    assert tokenizer.stop_ids[0] in data.labelled_ids()
    released, tokenizer = prepare(chat=endless, version=2)
    assert prepare(chat=endless, tokenizer=tokenizer, known=released) == (released, tokenizer)
