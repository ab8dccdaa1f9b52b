import copy
import io
import shutil
from collections import Counter

import pytest
import torch

from argonne import ArgonneConfig, ArgonneModel, fit, load
from argonne.api import stage_of_each_part
from argonne.errors import UserError
from argonne.planner.partition import split_model
from tests.inference.models import reciting_model, tiny_model
from tests.inference.spelling import byte_tokenizer
from tests.model.models import KINDS, assert_close, each_kind, loss_and_gradients, random_ids

IDS, TARGETS = random_ids(1, 5), random_ids(1, 5, seed=1)


def greedy(model):
    return model.generate(IDS, 8, temperature=0).tolist()


def test_initial_weights_follow_the_global_seed():
    def weights():
        return ArgonneModel(ArgonneConfig(50, 8, n_layer=1, n_head=2, n_embd=8)).head.output.weight

    torch.manual_seed(1)
    first, second = weights(), weights()
    torch.manual_seed(1)
    assert torch.equal(weights(), first)
    assert not torch.equal(second, first)


def test_a_model_trains_and_generates_in_turns():
    model = tiny_model()
    ids = model.generate(IDS, 8)
    optimizer, text = torch.optim.AdamW(model.parameters(), lr=0.02), torch.cat([IDS, random_ids(1, 8, seed=2)], dim=1)
    model(ids, ids)[1].backward()  # generated ids are ordinary tensors
    for _ in range(40):
        optimizer.zero_grad()
        model(text[:, :-1], text[:, 1:])[1].backward()
        optimizer.step()
    assert greedy(model) == text.tolist()


@pytest.mark.parametrize("kind", ["classic", "modern"])
def test_copies_and_state_dicts_behave_as_any_modules(kind):
    model, other = tiny_model(kind), ArgonneModel(tiny_model(kind).config)
    expected = greedy(model)
    assert greedy(other) != expected
    torch.save(model.state_dict(), buffer := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(buffer.getvalue())))
    clone = copy.deepcopy(model)
    torch.nn.init.zeros_(model.head.norm.weight)
    assert greedy(other) == greedy(clone) == expected != greedy(model)
    assert (clone.head.output.weight is clone.embedding.tokens.weight) == model.config.tie_embeddings


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_model_runs_in_another_dtype(dtype):
    model = tiny_model()
    expected = model(IDS, TARGETS)[1].item()
    logits, loss = model.to(dtype)(IDS, TARGETS)
    assert (logits.dtype, loss.item()) == (dtype, pytest.approx(expected, rel=0.03))
    assert model.generate(IDS, 20).shape == (1, 25)


def test_generating_turns_dropout_off_and_back_on_and_leaves_the_global_seed_alone():
    model = tiny_model("classic", dropout=0.5)
    model.blocks[0].eval()
    modes, state = [module.training for module in model.modules()], torch.get_rng_state()
    samples = [model.generate(IDS, 30, generator=torch.Generator().manual_seed(1)) for _ in range(2)]
    assert torch.equal(*samples)
    assert torch.equal(torch.get_rng_state(), state)
    assert [module.training for module in model.modules()] == modes


def test_the_prompt_and_every_new_token_come_back_past_the_context():
    prompts = random_ids(2, 20)
    ids = tiny_model().generate(prompts, max_new_tokens=30, temperature=0.7, top_k=None)
    assert ids.shape == (2, 50)
    assert torch.equal(ids[:, :20], prompts)


def test_ids_that_the_tokenizer_lacks_are_never_drawn():
    assert tiny_model(vocab_size=999).generate(IDS.repeat(50, 1), 4, temperature=9).max() < 258


def test_overflow_is_an_error_rather_than_noise():
    model = tiny_model()
    torch.nn.init.constant_(model.head.norm.weight, 6e4)
    with pytest.raises(UserError, match="Try bf16"):
        model.half().generate(IDS)


def test_a_stopped_row_repeats_its_stop_id():
    model = reciting_model(byte_tokenizer(), [5, 6, 7, 8, 9])
    assert model.generate(torch.tensor([[6], [5]]), 9, stop_ids=[7]).tolist() == [[6, 7, 7], [5, 6, 7]]
    assert model.generate(torch.tensor([[8]]), 3).tolist() == [[8, 9, 0, 0]]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model: model.generate([1, 2]), r"\[batch, time\]"),
        (lambda model: model.generate(IDS[0]), r"\[batch, time\]"),
        (lambda model: model.generate(IDS[:, :0]), "empty"),
        (lambda model: model.generate(IDS + 260), "outside the model's 260 ids"),
        (lambda model: model.generate(IDS, temperature=-1), "temperature"),
        (lambda model: model.distribute_model("cpu"), "takes a list"),
        (lambda model: model.distribute_model([]), "takes a list"),
        (lambda model: model.distribute_model(["cpu", 99]), "no cuda:99"),
        (lambda model: model.distribute_model(["cpu"] * 6), "fewer devices"),
        (lambda model: model.save_pretrained("unused", dtype="int8"), "fp32, bf16, fp16"),
    ],
)
def test_a_mistake_is_an_exception_that_names_it(mistake, message):
    model = tiny_model()
    with pytest.raises(UserError, match=message):
        mistake(model)
    assert model.training


@each_kind
def test_a_saved_model_loads_as_it_was_and_no_longer_needs_its_files(kind, tmp_path):
    model = tiny_model(kind)
    model.save_pretrained(tmp_path / "first")
    ArgonneModel.from_pretrained(tmp_path / "first").save_pretrained(str(tmp_path / "second"))
    state = torch.get_rng_state()
    loaded, tokenizer = load(str(tmp_path / "second"))
    with (tmp_path / "second/model.safetensors").open("r+b") as file:
        file.write(bytes(20_000))
    assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert_close(loaded(IDS), model(IDS))
    assert tokenizer.decode(tokenizer.encode("雪 <end>")) == "雪 <end>"
    assert not loaded.training
    assert all(parameter.requires_grad and parameter.is_contiguous() for parameter in loaded.parameters())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda model: model.blocks[1].mlp.register_parameter("gain", torch.nn.Parameter(torch.ones(2))), "mlp.gain"),
        (lambda model: setattr(model.blocks[0].mlp, "up", torch.nn.Linear(24, 64)), "blocks.0.mlp.up.bias"),
        (lambda model: setattr(model.head, "output", torch.nn.Linear(24, 260, bias=False)), "head.output.weight"),
    ],
)
def test_saving_refuses_a_parameter_that_the_format_has_no_place_for(change, name, tmp_path):
    change(model := tiny_model())
    with pytest.raises(UserError, match=name):
        model.save_pretrained(tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_hooks_fire_on_every_block_and_linear_layer_for_every_generated_token():
    model, calls = tiny_model(), Counter()
    modules = [*model.blocks, *(module for module in model.modules() if isinstance(module, torch.nn.Linear))]
    for module in modules:
        module.register_forward_hook(lambda module, *_: calls.update([module]))
    assert greedy(model) == greedy(tiny_model())
    assert calls == dict.fromkeys(modules, 8)


def test_weights_load_in_fp32_unless_asked_otherwise(tmp_path):
    tiny_model().save_pretrained(tmp_path, dtype=torch.bfloat16)
    for options, dtype in [({}, torch.float32), ({"dtype": "fp16"}, torch.float16)]:
        assert {parameter.dtype for parameter in load(tmp_path, **options)[0].parameters()} == {dtype}


def test_a_model_without_a_tokenizer_loads_alone(tmp_path):
    ArgonneModel(KINDS["classic"]).save_pretrained(tmp_path)
    assert ArgonneModel.from_pretrained(tmp_path).tokenizer is None
    with pytest.raises(UserError, match="has no tokenizer"):
        load(tmp_path)


@pytest.mark.parametrize("kind", ["classic", "modern", "modern-qk-norm"])
def test_greedy_tokens_are_transformers(kind, tmp_path):
    transformers = pytest.importorskip("transformers")
    model = tiny_model(kind, vocab_size=258)
    model.save_pretrained(tmp_path)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = reference.generate(IDS, attention_mask=torch.ones_like(IDS), max_new_tokens=11, do_sample=False)
    assert torch.equal(model.generate(IDS, 11, temperature=0, stop_ids=[0]), expected)


@pytest.mark.parametrize("stages", [1, 2, 3, 8])
def test_parts_go_where_the_partitioner_puts_them(stages):
    config = ArgonneConfig(n_layer=12, n_head=12)
    placement = stage_of_each_part(config, stages)
    assert [placement.count(stage) for stage in range(stages)] == [len(parts) for parts in split_model(config, stages)]


@pytest.mark.parametrize("stages", [2, 3])
def test_a_tied_head_joins_the_embedding_and_no_device_is_left_empty(stages):
    *body, head = stage_of_each_part(ArgonneConfig(50_000, 64, 2, 2, 16, tie_embeddings=True), stages)
    assert (head, body, set(body)) == (0, sorted(body), set(range(stages)))


@pytest.mark.parametrize("kind", ["classic", "modern"])
@pytest.mark.parametrize("names", [["cpu", "cpu"], pytest.param(["cuda:0", "cpu"], marks=pytest.mark.gpu)])
def test_a_distributed_model_computes_the_same(kind, names):
    plain, model = tiny_model(kind), tiny_model(kind)
    assert model.devices == [torch.device("cpu")]
    assert model.distribute_model(names).devices == [torch.device(name) for name in names]
    expected = loss_and_gradients(plain, plain(IDS, TARGETS)[1])
    assert_close(loss_and_gradients(model, model(IDS, TARGETS)[1]), expected, check_device=False)
    assert greedy(model) == greedy(plain)
    assert model.to("meta").devices == [torch.device("meta")]


def test_by_default_every_gpu_is_used():
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    assert tiny_model(n_layer=8).distribute_model().devices == (gpus or [torch.device("cpu")])


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"Line {number} of the text.\n" for number in range(600)))
    model = {"n_layer": 1, "n_head": 2, "n_embd": 16, "block_size": 16, "vocab_size": 270}
    return model | {"data": [tmp_path / "text.txt"], "out": tmp_path / "run", "steps": 4, "batch_size": 2}


def test_fit_returns_the_trained_model_its_tokenizer_and_the_metrics(flags):
    model, tokenizer, metrics = fit(**flags, log_every=1, device="cpu")
    assert [row["step"] for row in metrics if "loss" in row] == [1, 2, 3, 4]
    assert metrics[-1]["val_bpb"] > 0
    assert tokenizer.decode(tokenizer.encode("Line 7")) == "Line 7"
    assert_close(model(IDS[:, :8])[0], load(flags["out"] / "final")[0](IDS[:, :8])[0], atol=1e-6, rtol=0)

    moved = shutil.move(flags["out"] / "checkpoint_step_4.pth", flags["out"].parent)
    shutil.rmtree(flags["out"])
    assert greedy(load(moved)[0]) == greedy(model)


def test_a_dry_run_has_no_model(flags):
    assert fit(**flags, dry_run=True) == (None, None, [])


@pytest.mark.parametrize(
    ("mistake", "message"), [({"stesp": 3}, "'steps'"), ({"n_head": 3}, "divide"), ({"data": "none.txt"}, "none.txt")]
)
def test_a_mistake_in_fit_is_an_exception(flags, mistake, message):
    with pytest.raises(UserError, match=message):
        fit(**flags | mistake)
