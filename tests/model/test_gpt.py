import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from argonne.errors import UserError
from argonne.model.gpt import IGNORE, KVCache, apply_rope, rope_tables
from tests.model.models import (
    KINDS,
    assert_close,
    each_kind,
    loss_and_gradients,
    random_ids,
    tiny_gpt,
)


@each_kind
def test_a_token_changes_its_own_and_later_logits_alone(kind):
    model, ids = tiny_gpt(kind), random_ids(2, 12)
    changed = ids.clone()
    changed[0, 7] += 1
    moved = (model(ids)[0] != model(changed)[0]).any(dim=-1)
    assert moved.tolist() == [[False] * 7 + [True] * 5, [False] * 12]


def test_the_loss_is_the_mean_over_labelled_targets():
    model, ids, targets = tiny_gpt(), random_ids(1, 3), torch.tensor([[4, IGNORE, 9]])
    logits, loss = model(ids, targets)
    assert logits.shape == (1, 3, 52)
    assert_close(loss, -logits.log_softmax(-1)[0, [0, 2], [4, 9]].mean())
    assert model(ids)[1] is None


def test_more_tokens_than_the_context_are_refused():
    with pytest.raises(UserError, match="17 tokens don't fit the model's context of 16"):
        tiny_gpt()(random_ids(1, 17))


@each_kind
def test_a_prompt_cached_as_3_2_1_tokens_gives_the_uncached_logits(kind):
    model, ids, cache = tiny_gpt(kind), random_ids(2, 6), KVCache(6)
    with torch.no_grad():
        pieces = []
        for piece in ids.split([3, 2, 1], dim=1):
            pieces.append(model.head(model.hidden_states(piece, cache=cache)[0]))
            cache.length += piece.shape[1]
        assert_close(torch.cat(pieces, dim=1), model(ids)[0])


@each_kind
def test_positions_that_never_restart_change_nothing(kind):
    model, ids, targets = tiny_gpt(kind), random_ids(2, 9), random_ids(2, 9, seed=1)
    plain = loss_and_gradients(model, model(ids, targets)[1])
    assert_close(loss_and_gradients(model, model(ids, targets, torch.arange(9).expand(2, 9))[1]), plain)


@each_kind
def test_a_packed_document_has_the_logits_and_gradients_it_has_alone(kind):
    model, ids, targets, lengths = tiny_gpt(kind), random_ids(1, 13), random_ids(1, 13, seed=1), [5, 1, 7]
    alone = [model(*document) for document in zip(ids.split(lengths, 1), targets.split(lengths, 1), strict=True)]
    logits, loss = model(ids, targets, torch.cat([torch.arange(length) for length in lengths])[None])
    assert_close(logits, torch.cat([logits for logits, _ in alone], dim=1))
    mean = sum(loss * length for (_, loss), length in zip(alone, lengths, strict=True)) / 13
    assert_close(loss_and_gradients(model, loss), loss_and_gradients(model, mean))


def test_dropout_acts_only_in_training():
    model, ids = tiny_gpt("classic", dropout=0.5), random_ids(1, 8)
    assert not torch.equal(model(ids)[0], model(ids)[0])
    assert_close(model.eval()(ids)[0], tiny_gpt("classic")(ids)[0])


@given(st.integers(0, 15), st.integers(0, 15), st.integers(1, 100))
def test_rotated_dot_products_depend_on_the_distance_alone(first, second, shift):
    def dot(*positions):
        rope = rope_tables(KINDS["modern"], torch.tensor([positions]))
        query, key = apply_rope(torch.arange(12.0).sin().view(1, 2, 1, 6), *rope).view(2, 6)
        return query @ key

    assert_close(dot(first + shift, second + shift), dot(first, second), atol=1e-4, rtol=0)


@each_kind
def test_every_module_runs_through_its_hooks(kind):
    model, called = tiny_gpt(kind), set()
    modules = {module for module in model.modules() if not isinstance(module, torch.nn.ModuleList)}
    for module in modules:
        module.register_forward_hook(lambda module, *_: called.add(module))
    model(random_ids(1, 4))
    assert called == modules
