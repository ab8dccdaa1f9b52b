"""What holds for batches, whether they come from a store or a stream."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from argonne.data.corpus import scoring_batches
from argonne.data.options import DataOptions
from argonne.errors import UserError
from tests.data.samples import (
    family_tokenizer,
    held_out,
    ids_of,
    own_tokenizer,
    prepare,
    prose,
    some_documents,
    take,
    targets_of,
    wide_tokenizer,
    write_ids,
    write_jsonl,
)

pytestmark = pytest.mark.usefixtures("small_pieces")

both_ways = pytest.mark.parametrize("streaming", [False, True], ids=["store", "stream"])
with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)


def epochs(corpus, tokenizer, count, block_size=8, seed=0):
    """The one-sequence batches of each of the first epochs."""
    sequences, result = corpus.batches(tokenizer, block_size, 1, seed, None), []
    for _ in range(count):
        epoch, tokens = [], 0
        while tokens < corpus.train_tokens:
            epoch.append(next(sequences)[0])
            tokens += epoch[-1].labelled
        result.append(epoch)
    return result


def mixed_files(folder):
    write_jsonl(folder / "0.jsonl", [*some_documents(15), prose(400), None])
    (folder / "1.txt").write_text(prose(500, 1))
    write_jsonl(folder / "2.jsonl", some_documents(12, 2))
    return folder


@both_ways
@with_fixtures
@given(tokens=st.integers(150, 1500), length=st.integers(1, 2000), block_size=st.integers(1, 30))
def test_every_token_is_held_out_or_a_target_once_an_epoch(tmp_path, streaming, tokens, length, block_size):
    tokenizer = wide_tokenizer()
    corpus, _ = prepare(write_ids(tmp_path / "a.jsonl", tokens, 5, length), using=tokenizer, streaming=streaming)
    held = held_out(corpus, tokenizer, block_size)
    assert 0 < len(held) == corpus.val_tokens <= corpus.train_tokens
    for epoch in epochs(corpus, tokenizer, 2, block_size):
        assert sorted(targets_of(epoch) + held) == [2] * -(-tokens // length) + list(range(5, 5 + tokens))


@both_ways
@pytest.mark.parametrize(("skip", "count"), [(0, None), (3, None), (0, 16), (14, 9), (16, 1), (2, 5)])
def test_a_shard_of_short_and_long_documents_is_all_trained_on(tmp_path, streaming, skip, count):
    tokenizer = family_tokenizer("metaspace")
    texts = [*some_documents(15), prose(400), prose(500, 1), *some_documents(12, 2)][skip:][:count]
    corpus, _ = prepare(
        mixed_files(tmp_path / "d"), using=tokenizer, streaming=streaming, skip_documents=skip, max_documents=count
    )
    for epoch in epochs(corpus, tokenizer, 3):
        assert sorted(targets_of(epoch) + held_out(corpus, tokenizer)) == sorted(ids_of(texts, tokenizer))


@both_ways
def test_each_target_follows_its_input_in_the_text(tmp_path, streaming):
    (tmp_path / "a.txt").write_text(" ".join(f"w{id_}" for id_ in range(5, 1005)))
    (tmp_path / "v.txt").write_text("w4")
    corpus, tokenizer = prepare(
        tmp_path / "a.txt", using=wide_tokenizer(), streaming=streaming, val_data=tmp_path / "v.txt"
    )
    pairs = [
        pair
        for batch in epochs(corpus, tokenizer, 1)[0]
        for pair in zip(batch.inputs[0], targets_of([batch]), strict=False)
    ]
    assert sorted(pairs) == [(2, 5), *((id_, id_ + 1) for id_ in range(5, 1004)), (1004, 2)]
    assert held_out(corpus, tokenizer) == [4, 2]


@both_ways
def test_the_order_follows_the_seed_and_the_epoch(tmp_path, streaming):
    corpus, tokenizer = prepare(write_ids(tmp_path / "a.jsonl", 300), using=wide_tokenizer(), streaming=streaming)
    orders = [tuple(targets_of(epoch)) for seed in (0, 1, 0) for epoch in epochs(corpus, tokenizer, 2, seed=seed)]
    assert len(set(orders)) == 4 and orders[:2] == orders[4:]


@both_ways
@with_fixtures
@given(stop=st.integers(1, 150), block_size=st.integers(20, 60), batch_size=st.integers(1, 5), mixed=st.booleans())
def test_stopping_anywhere_and_resuming_gives_the_same_sequences(
    tmp_path, streaming, stop, block_size, batch_size, mixed
):
    items = [mixed_files(tmp_path / "d"), write_jsonl(tmp_path / "e.jsonl", some_documents(20, 3))]
    corpus, tokenizer = prepare(*items, using=own_tokenizer(), streaming=streaming, mix=[3, 1] if mixed else None)
    whole = take(corpus, tokenizer, stop + 20 * batch_size, block_size)
    saved = json.dumps(whole[stop - 1][1])
    resumed = take(corpus, tokenizer, 20, block_size, batch_size, cursor=json.loads(saved))
    for part in ("inputs", "targets"):
        sequences = [np.concatenate([getattr(batch, part) for batch, _ in run]) for run in (resumed, whole[stop:])]
        assert np.array_equal(*sequences)
    assert resumed[-1][1] == whole[-1][1]
    assert len(saved) < 500


def test_a_resume_late_in_an_epoch_gives_its_rest_and_then_whole_epochs(tmp_path):
    corpus, tokenizer = prepare(write_ids(tmp_path / "a.jsonl", 300), using=wide_tokenizer())
    sequences = corpus.sequences_per_epoch(8)
    before = take(corpus, tokenizer, sequences - 2)
    after = take(corpus, tokenizer, sequences + 2, cursor=before[-1][1])
    batches = [batch for batch, _ in before + after]
    assert sorted(targets_of(batches[:sequences])) == sorted(targets_of(batches[sequences:]))
    assert [used.epochs for used in corpus.consumed(after[-1][1]).values()] == [2.0]


@both_ways
def test_a_mix_keeps_its_shares_at_every_step_and_reports_each_source(tmp_path, streaming):
    items = [
        write_ids(tmp_path / "a.jsonl", 900),
        write_ids(tmp_path / "b.jsonl", 11, 1000),
        write_ids(tmp_path / "c.jsonl", 200, 2000),
    ]
    corpus, tokenizer = prepare(*items, using=wide_tokenizer(), streaming=streaming, mix=[5, 3, 2])
    given = np.zeros(3)
    for batch, cursor in take(corpus, tokenizer, 200):
        given[max(batch.inputs.max(), batch.targets.max()) // 1000] += batch.labelled
        assert np.abs(given - given.sum() * np.array([0.5, 0.3, 0.2])).max() <= 8
        assert [used.tokens for used in corpus.consumed(cursor).values()] == given.tolist()
    assert corpus.consumed(cursor)[str(items[1])].epochs == pytest.approx(
        given[1] / 13
    )  # it is too small for a hold-out
    assert {name for name, _ in corpus.validation(tokenizer, 8, 4)} == {str(items[0]), str(items[2])}


def test_a_mix_with_the_wrong_weights_is_refused(tmp_path):
    for weights, message in [([1], "1 weights for 2"), ([1, 0], "above 0"), ([1, "nan"], "above 0")]:
        with pytest.raises(UserError, match=message):
            prepare("a", "b", mix=weights)


def test_the_holdout_is_whole_documents_from_all_over_the_data(tmp_path):
    corpus, tokenizer = prepare(write_ids(tmp_path / "a.jsonl", 4500), using=wide_tokenizer(), eval_tokens=100)
    held = np.array(held_out(corpus, tokenizer)).reshape(-1, 10)
    assert (held[:, -1] == 2).all() and held[:, 0].min() < 1500 and held[:, 0].max() > 3000
    assert 300 < tokenizer.byte_lengths[held[:, :-1]].sum() <= 400


def test_the_holdout_does_not_favour_short_documents(tmp_path):
    rows = [[*start, 10 + number] for number in range(2000) for start in ([5], [6] * 19)]
    path = write_jsonl(tmp_path / "a.jsonl", rows, "input_ids")
    corpus, tokenizer = prepare(path, using=wide_tokenizer())
    counts = Counter(held_out(corpus, tokenizer))
    assert counts[6] / 19 == pytest.approx(counts[5], rel=0.3) and counts[5] > 50


@both_ways
def test_validation_data_is_capped_and_nothing_is_held_out(tmp_path, streaming):
    corpus, tokenizer = prepare(
        write_ids(tmp_path / "a.jsonl", 90),
        using=wide_tokenizer(),
        streaming=streaming,
        val_data=write_ids(tmp_path / "b.jsonl", 900, 1000, 900),
        eval_tokens=21,
    )
    assert (corpus.train_tokens, corpus.val_tokens) == (100, 16)  # of five bytes each, in 4 * 21
    assert held_out(corpus, tokenizer) == list(range(1000, 1016))


def test_positions_restart_at_each_document_and_each_sequence(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [[5, 6], [7, 8, 9, 10, 11], [12]], "input_ids")
    (batch,) = scoring_batches(DataOptions(data=(str(path),), document_masks=True), wide_tokenizer(), 6, 2)
    assert batch.inputs.tolist() == [[2, 5, 6, 2, 7, 8], [9, 10, 11, 2, 12, 2]]
    assert batch.targets.tolist() == [[5, 6, 2, 7, 8, 9], [10, 11, 2, 12, 2, -100]]
    assert batch.positions.tolist() == [[0, 0, 1, 2, 0, 1], [0, 1, 2, 3, 0, 1]]
    for masks in (False, True):
        corpus, tokenizer = prepare(path, using=wide_tokenizer(), document_masks=masks)
        assert (take(corpus, tokenizer, 1, 2)[0][0].positions is not None) == masks


def test_scoring_covers_every_token_of_files_or_of_a_store(tmp_path):
    texts, tokenizer = some_documents(30), own_tokenizer()
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    for item in (str(path), prepare(path, using=tokenizer)[0].sources[0].folder):
        assert targets_of(scoring_batches(DataOptions(data=(item,)), tokenizer, 16, 3)) == ids_of(texts, tokenizer)


@both_ways
def test_less_data_than_one_sequence_is_an_error(tmp_path, streaming):
    corpus, tokenizer = prepare(write_jsonl(tmp_path / "a.jsonl", ["a few words"]), streaming=streaming)
    with pytest.raises(UserError, match="too little text"):
        corpus.sequences_per_epoch(64)
    with pytest.raises(UserError, match="too little text"):
        take(corpus, tokenizer, 1, 64)
    for using in (None, tokenizer):
        with pytest.raises(UserError, match="has no documents"):
            prepare(write_jsonl(tmp_path / "b.jsonl", ["", None]), using=using, streaming=streaming)
