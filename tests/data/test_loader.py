import os
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from argonne.data.loader import Permutation, Prefetcher, deal
from argonne.errors import UserError
from tests.data.samples import own_tokenizer, prepare, prose


@given(st.integers(1, 600), st.integers(0, 2**63))
def test_a_permutation_visits_everything_once(size, seed):
    assert sorted(Permutation(size, seed, 0)) == list(range(size))


def test_a_permutation_is_evenly_shuffled():
    firsts = Counter(tuple(Permutation(3, 0, epoch)) for epoch in range(600))
    assert len(firsts) == 6 and min(firsts.values()) > 70
    order = Permutation(10**11, 0, 0)
    places = np.array([order[index] for index in range(2000)]) / 10**11
    assert np.histogram(places, 10, (0, 1))[0].min() > 150
    assert abs(np.corrcoef(places[:-1], places[1:])[0, 1]) < 0.1


def test_prefetching_keeps_the_order_and_passes_an_error_on():
    def items():
        yield from range(5)
        raise UserError("the disk is gone")

    ahead = Prefetcher(items())
    assert [next(ahead) for _ in range(5)] == [0, 1, 2, 3, 4]
    with pytest.raises(UserError, match="the disk is gone"):
        next(ahead)


def test_the_bytes_that_a_replica_reads_fall_as_one_over_the_replicas(tmp_path, monkeypatch):
    (tmp_path / "text.txt").write_text(prose(20_000))
    corpus, tokenizer = prepare(str(tmp_path / "text.txt"), using=own_tokenizer())
    rows, _ = next(corpus.steps(tokenizer, 16, 1024, 0, None))
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, offset: sizes.append(size) or pread(file, size, offset))
    read = {}
    for replicas in (1, 8, 64):
        sizes.clear()
        deal(rows, 0, replicas)
        read[replicas] = sum(sizes)
    assert read[1] >= 1024 * 16
    assert [read[8], read[64]] == pytest.approx([read[1] / 8, read[1] / 64], rel=0.1)
