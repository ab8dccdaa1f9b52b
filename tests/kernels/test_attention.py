import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from argonne.kernels.attention import block_mask, cpu_attention, document_lengths, gpu_attention, window_size
from argonne.model.gpt import is_visible
from argonne.parallel.stage import split
from tests.kernels.recorder import NoHostReads
from tests.model.models import assert_close, loss_and_gradients, random_ids, tiny_gpt


def inputs_for(positions):
    return tiny_gpt(block_size=300).layer_inputs(positions, None, positions, None)


def heads(time, head_dim, device="cpu", rows=2):
    """Four query heads, and two of keys and of values."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(rows, count, time, head_dim, generator=generator).to(device) for count in (4, 2, 2)]


def packed(*rows):
    return torch.stack([torch.cat([torch.arange(length) for length in lengths]) for lengths in rows])


def by_the_formula(q, k, v, positions):
    document = (positions == 0).cumsum(dim=1)
    visible = (document[:, :, None] == document[:, None, :]).tril()[:, None]
    scores = q @ k.repeat_interleave(2, dim=1).mT / q.shape[-1] ** 0.5
    return scores.masked_fill(~visible, -torch.inf).softmax(dim=-1) @ v.repeat_interleave(2, dim=1)


def with_gradients(y, inputs):
    return y, *torch.autograd.grad(y.square().sum(), inputs)


@pytest.mark.parametrize("kernel", [cpu_attention, gpu_attention])
@pytest.mark.parametrize("masked", [False, True])
def test_attention_is_the_formula_with_or_without_padded_heads(masked, kernel):
    inputs = [y.requires_grad_() for y in heads(7, 6)]
    positions = packed([3, 4], [1, 5, 1]) if masked else packed([7], [7])
    mask = inputs_for(positions).mask if masked else None
    expected = with_gradients(by_the_formula(*inputs, positions), inputs)
    assert_close(with_gradients(kernel(*inputs, mask, 0.0, not masked, enable_gqa=True), inputs), expected)


@pytest.mark.parametrize(("rows", "kernel"), [([[300]] * 2, "blockwise_attention"), ([[100, 1, 199], [300]], "split")])
def test_the_cpu_kernels_are_the_formula(rows, kernel):
    inputs, positions = [y.requires_grad_() for y in heads(300, 6)], packed(*rows)
    mask = document_lengths(inputs_for(positions).mask, positions) if len(rows[0]) > 1 else None
    with torch.profiler.profile() as profile:
        y = cpu_attention(*inputs, mask, 0.0, mask is None, enable_gqa=True)
    assert any(kernel in event.name for event in profile.events())
    assert_close(with_gradients(y, inputs), with_gradients(by_the_formula(*inputs, positions), inputs))


@pytest.mark.parametrize(("time", "window"), [(300, 1), (300, 5), (300, 128), (300, 200), (257, 256), (20, 5)])
def test_a_window_s_size_stands_for_its_mask(time, window):
    inputs = [y.requires_grad_() for y in heads(time, 6)]
    mask = tiny_gpt(block_size=300).attention_mask(torch.arange(time)[None], False, None, window)
    assert window_size(mask, window) == window
    assert window_size(mask, window + 1) is mask
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, mask, enable_gqa=True)
    assert_close(
        with_gradients(cpu_attention(*inputs, window, enable_gqa=True), inputs), with_gradients(expected, inputs)
    )


@pytest.mark.parametrize("time", [7, 300])
def test_blockwise_attention_in_bf16_is_within_a_hundredth_of_the_formula(time):
    inputs = [y.bfloat16().requires_grad_() for y in heads(time, 16)]
    exact = [y.detach().double().requires_grad_() for y in inputs]
    with torch.profiler.profile() as profile, torch.autocast("cpu", torch.bfloat16):
        y = cpu_attention(*inputs, is_causal=True, enable_gqa=True)
    assert any("blockwise_attention" in event.name for event in profile.events())
    expected = with_gradients(by_the_formula(*exact, packed([time], [time])), exact)
    for ours, theirs in zip(with_gradients(y, inputs), expected, strict=True):
        assert ours.dtype == torch.bfloat16 and (ours - theirs).norm() < 0.01 * theirs.norm()


def test_the_flex_mask_is_the_dense_one():
    positions = packed([100, 1, 199], [300])
    flex, dense = block_mask(is_visible, positions, None), inputs_for(positions).mask[:, 0]
    rows, queries, keys = torch.meshgrid(torch.arange(2), torch.arange(300), torch.arange(300), indexing="ij")
    assert torch.equal(flex.mask_mod(rows, 0, queries, keys), dense)
    blocks = flex.to_dense()[:, 0].bool().repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :300, :300]
    assert blocks[dense].all()  # no block that holds a visible key is skipped


@given(st.lists(st.sampled_from([1, 50, 127, 128, 129, 300]), min_size=1, max_size=4), st.sampled_from([None, 4, 200]))
def test_the_flex_mask_lists_the_blocks_that_torch_finds(lengths, window):
    positions = packed(lengths, lengths[::-1])
    ours = block_mask(is_visible, positions, window)
    theirs = create_block_mask(ours.mask_mod, 2, None, sum(lengths), sum(lengths), device="cpu")
    assert ours.shape == theirs.shape and ours.BLOCK_SIZE == theirs.BLOCK_SIZE
    for name in (name for name, value in vars(theirs).items() if isinstance(value, torch.Tensor)):
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), check_stride=True)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("head_dim", [6, 16])
def test_flex_attention_runs_forward_on_a_cpu(head_dim, monkeypatch):
    def kernel(q, *arguments, **options):
        assert q.shape[-1] >= 16  # as the compiled kernel demands
        return flex_attention(q, *arguments, **options)

    monkeypatch.setattr("argonne.kernels.attention._flex_attention", lambda: kernel)
    positions, inputs = packed([100, 1, 199], [300]), heads(300, head_dim)
    y = gpu_attention(*inputs, block_mask(is_visible, positions, None), enable_gqa=True)
    assert_close(y, by_the_formula(*inputs, positions))


def test_a_stage_makes_the_flex_mask_with_no_dense_one_and_no_host_sync():
    model, positions = tiny_gpt(block_size=8192), packed([1000, 7192])
    (stage,) = split(model, (0, 2 * len(model.blocks) + 2), torch.float32)
    stage.uses_block_masks = True
    with NoHostReads(), torch.profiler.profile(profile_memory=True) as profile:
        inputs = stage.layer_inputs(positions, None, positions, None)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 8192**2 / 2
    assert_close(inputs.rope, model.layer_inputs(positions, None, positions, None).rope)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [8, 64, 108])
def test_flex_attention_gives_the_formulas_gradients(head_dim):
    positions, inputs = packed([100, 1, 199], [300]).cuda(), [y.requires_grad_() for y in heads(300, head_dim, "cuda")]
    y = gpu_attention(*inputs, block_mask(is_visible, positions, None), enable_gqa=True)
    expected = with_gradients(by_the_formula(*inputs, positions), inputs)
    assert_close(with_gradients(y, inputs), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.gpu
def test_packed_documents_on_a_gpu_give_the_cpus_gradients():
    model = tiny_gpt(head_dim=16, block_size=256)
    batch = random_ids(2, 256), random_ids(2, 256, seed=1), packed([100, 1, 155], [256])
    expected = loss_and_gradients(model, model(*batch)[1])
    model.zero_grad()
    model.cuda()
    assert_close(loss_and_gradients(model, model(*batch)[1]), expected, atol=1e-3, rtol=1e-3, check_device=False)


def test_a_mask_that_is_not_of_whole_documents_stays_dense():
    inputs = inputs_for(packed([100, 200]))
    assert document_lengths(inputs.mask, inputs.positions) == [100, 200]
    windowed = inputs.mask.triu(-50)
    assert document_lengths(windowed, inputs.positions) is windowed


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@torch.no_grad()
def test_a_windowed_stage_skips_the_masked_blocks_and_gives_the_dense_mask_s_states(monkeypatch):
    monkeypatch.setattr("argonne.kernels.attention._flex_attention", lambda: flex_attention)
    model, ids = tiny_gpt(block_size=512, window=100, full_attention_every=2), random_ids(2, 512)
    expected, _ = model.hidden_states(ids)
    (stage,) = split(model, (0, 2 * len(model.blocks) + 2), torch.float32)
    stage.uses_block_masks = True
    for block in model.blocks:
        block.attention.attend = gpu_attention
    found, inputs = stage.hidden_states(ids)
    assert (
        inputs.mask is None and inputs.window_masks[100].to_dense().sum() == 7
    )  # of the 10 that a full layer computes
    assert_close(found, expected)
