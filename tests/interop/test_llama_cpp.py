"""Our GGUF files under the real llama.cpp, whose `llama-server` must be on PATH. It listens on loopback only."""

import json
import re
import shutil
import socket
import subprocess
import time
import unicodedata
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers

from argonne import export, finetune, load
from argonne.data.chat.template import default_template, encode_chat_prompt
from argonne.interop.saved_model import SavedModel
from argonne.model.config import Yarn
from argonne.model.gemma3 import GeGLU
from tests.inference import spelling
from tests.inference.models import reciting_model
from tests.interop.models import FAMILIES, IDS, gpt_of, logits_of, random_model
from tests.interop.tiny_bases import byte_tokenizer, with_tokens
from tests.interop.tokenizer_kinds import AWKWARD, KINDS
from tests.runs import train
from tests.test_finetune import QUIET

pytest.importorskip("gguf")

from argonne.interop.gguf_export import write_gguf

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp on PATH")]

FLAGS = "--threads 1 --parallel 1 --ctx-size 256 --gpu-layers 0 --offline --no-warmup"
FP32 = "--cache-type-k f32 --cache-type-v f32 --flash-attn off"
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|stop|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
QUESTION = [{"role": "user", "content": "who mends the nets?"}]


@contextmanager
def llama_server(path):
    """Yields a function that posts to the server and returns its answer."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener, log = urllib.request.build_opener(urllib.request.ProxyHandler({})), path.with_suffix(".log")

    def post(route, **body):
        with opener.open(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode(), timeout=300) as answer:
            return json.load(answer)

    words = ["llama-server", "--model", path, "--host", "127.0.0.1", "--port", str(port), *f"{FLAGS} {FP32}".split()]
    with log.open("w") as output, subprocess.Popen(words, stdout=output, stderr=output) as server:
        try:
            while True:
                assert server.poll() is None, log.read_text(errors="replace")[-2000:]
                with suppress(OSError):
                    post("tokenize", content="")
                    break
                time.sleep(0.1)
            yield post
        finally:
            server.kill()


def serving(model, folder, dtype=None):
    write_gguf(model, folder / "m.gguf", dtype)
    return llama_server(folder / "m.gguf")


def geglu_by_table(self, gate, up):
    """llama.cpp's, whose GELU takes and gives fp16."""
    return torch.nn.functional.gelu(gate.half().float(), approximate="tanh").half() * up


def assert_same_ids(post, tokenizer, texts=AWKWARD):
    for text in texts:
        assert post("tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode_prompt(text), text


def assert_same_chat_prompt(post, tokenizer, messages, tools=None):
    prompt = post("apply-template", messages=messages, tools=tools or [])["prompt"]
    assert post("tokenize", content=prompt, add_special=True)["tokens"] == encode_chat_prompt(
        tokenizer, messages, tools
    )


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_tokenizer_gives_our_ids(kind, tmp_path):
    tokenizer = KINDS[kind][0](tmp_path)
    with serving(random_model("llama", tokenizer, vocab_size=420), tmp_path) as post:
        # llama.cpp's form of Mistral's pattern has no combining marks, which the export warns of.
        unmarked = [text for text in AWKWARD if not any(unicodedata.category(char)[0] == "M" for char in text)]
        assert_same_ids(post, tokenizer, unmarked if kind == "tekken" else AWKWARD)
        if kind == "gemma3":
            assert post("detokenize", tokens=tokenizer.encode(AWKWARD[1]))["content"] == AWKWARD[1]


@pytest.mark.parametrize(
    ("variant", "changes", "dtype", "tolerance"),
    [
        ("gpt2-tanh", {"tie_embeddings": True}, "fp32", 5e-3),  # llama.cpp looks its GELU up in an fp16 table
        ("llama", {}, "fp32", 1e-4),
        ("llama-3", {"tie_embeddings": True}, "fp32", 1e-4),
        ("qwen2", {"head_dim": 8}, "fp32", 1e-4),
        ("qwen3", {}, "fp32", 1e-4),
        ("qwen3-yarn", {}, "fp32", 1e-4),
        ("llama", {"rope_scaling": Yarn(4.0, 16, attention_factor=0.9)}, "fp32", 1e-4),
        ("qwen3_moe", {}, "fp32", 1e-4),
        ("mistral", {"window": 41}, "fp32", 1e-4),
        ("smollm3", {"tie_embeddings": True}, "fp32", 1e-4),
        ("olmo2", {}, "fp32", 1e-4),
        ("olmo3", {}, "fp32", 1e-4),
        ("gemma3_text", {"tie_embeddings": True}, "fp32", 2e-3),
        ("gemma3_text", {"rope_scaling": Yarn(3.0, 16)}, "fp32", 2e-3),
        ("gemma3_text", {"n_layer": 62, "query_scalar": 64}, "fp32", 2e-2),  # llama.cpp takes this for the 27B
        ("qwen3_moe", {"mlp_width": 32}, "q8_0", 0.3),
        ("gpt2", {}, "fp16", 0.03),
        ("qwen3", {}, "bf16", 0.2),
        ("llama", {}, "q8_0", 0.3),
    ],
)
def test_each_architecture_gives_our_probabilities(variant, changes, dtype, tolerance, tmp_path, monkeypatch):
    model, prompt = random_model(variant, byte_tokenizer(), **changes), IDS[:1, :40]
    with serving(model, tmp_path, dtype) as post:
        answer = post("completion", prompt=prompt[0].tolist(), n_predict=1, n_probs=304, grammar='root ::= "a"')
    theirs = {entry["id"]: entry["logprob"] for entry in answer["completion_probabilities"][0]["top_logprobs"]}
    monkeypatch.setattr(GeGLU, "forward", geglu_by_table)
    ours = logits_of(model, prompt)[0, -1].log_softmax(-1)
    assert theirs == pytest.approx(dict(enumerate(ours.tolist())), abs=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_our_greedy_text(family, tmp_path):
    """Past the window, but for Mistral, whose file has no more context than that."""
    tokenizer = KINDS["gemma3" if family == "gemma3_text" else "llama3"][0](tmp_path)
    model = random_model(
        family, tokenizer, vocab_size=tokenizer.vocab_size, **{"window": 40} if family == "mistral" else {}
    )
    pieces = (tokenizer.decode([id_]) for id_ in range(tokenizer.vocab_size))
    model.weights["head.output.weight"][[not re.fullmatch("[ a-z]+", piece) for piece in pieces]] = 0  # so it is text
    ids = torch.tensor([tokenizer.encode_prompt("two  spaces")])
    gpt, start = gpt_of(model), ids.shape[1]
    while ids.shape[1] < 32 and ids[0, -1] != tokenizer.end_id:
        ids = torch.cat([ids, gpt(ids)[0][:, -1:].argmax(-1)], dim=1)
    with serving(model, tmp_path) as post:
        answer = post("completion", prompt="two  spaces", n_predict=32 - start, temperature=0, return_tokens=True)
    assert answer["tokens"] == ids[0, start:].tolist()
    assert len(answer["tokens"]) > 10


def test_each_of_six_stop_tokens_ends_generation(tmp_path):
    tokenizer = spelling.byte_tokenizer()
    tokenizer = replace(tokenizer, stop_ids=(1, *tokenizer.encode("!?;:")))
    stops = dict(zip("abcdef", [0, *tokenizer.stop_ids], strict=True))
    recitals = [[*tokenizer.encode(letter + letter.upper()), stop] for letter, stop in stops.items()]
    model = reciting_model(tokenizer, *recitals)
    with serving(SavedModel(model.config, model.state_dict(), tokenizer), tmp_path) as post:
        for letter, recital in zip(stops, recitals, strict=True):
            answer = post("completion", prompt=letter, n_predict=9, temperature=0, return_tokens=True)
            assert (answer["tokens"], answer["stop_type"]) == (recital[1:], "eos")


@pytest.mark.parametrize("has_begin", [False, True])
def test_the_default_template_renders_as_in_training(has_begin, tmp_path):
    tokenizer = with_tokens(spelling.byte_tokenizer(begin_id=1 if has_begin else None), "<think>")
    tokenizer = replace(tokenizer, chat_template=default_template())
    call = {"type": "function", "id": "a", "function": {"name": "look", "arguments": {"at": "雪"}}}
    tools = [
        {"type": "function", "function": {"name": "look", "description": "Look.", "parameters": {"type": "object"}}}
    ]
    turns = [{"role": "system", "content": "Be brief. <think>"}, *QUESTION]
    turns += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "a heron"}]
    with serving(random_model("llama", tokenizer), tmp_path) as post:
        assert_same_chat_prompt(post, tokenizer, QUESTION)
        assert_same_chat_prompt(post, tokenizer, turns, tools)


@pytest.fixture(scope="module")
def trained(story, tmp_path_factory):
    """Pretrains a model with its own tokenizer, and fine-tunes it to chat."""
    home = tmp_path_factory.mktemp("trained")
    lines = [line.rsplit(" ", 3) for line in story.read_text().splitlines() if line.count(" ") == 4][:100]
    rows = [{"prompt": f"who {' '.join(words)[:-1]}?", "completion": f"{subject}."} for subject, *words in lines]
    chats = [
        [{"role": "user", "content": r["prompt"]}, {"role": "assistant", "content": r["completion"]}] for r in rows
    ]
    (home / "chat.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    (home / "chatml.jinja").write_text(CHATML)

    @cache
    def pretrained(arch):
        return train(
            story, home / arch, arch=arch, n_layer=2, block_size=96, steps=60, eval_every=60, sample_every=0
        ).out

    def tuned(name):
        lora = f"--lora-rank 8 --chat-template {home}/chatml.jinja --add-tokens <|im_start|> <|stop|>"
        base, method = (pretrained("modern"), lora) if name == "lora" else (pretrained(name), "")
        out = home / f"{name}-chat"
        flags = f"--model {base} --data {home}/chat.jsonl --out {out} {QUIET} --steps 60 --batch-size 8 --lr 0.01"
        assert finetune.main(f"{flags} {method}".split()) == 0
        return out / "adapter" if name == "lora" else out

    return tuned


@pytest.mark.parametrize("name", ["classic", "modern", "lora", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_trained_model_gives_our_ids_text_and_answer(name, trained, tmp_path):
    source = name if "/" in name else str(trained(name))
    assert export.main([source, "--format", "gguf", "--dtype", "fp32", "--out", str(tmp_path / "m.gguf")]) == 0
    model, tokenizer = load(source)
    stops = [tokenizer.end_id, *tokenizer.stop_ids]

    def greedy(prompt, count):
        return model.generate(torch.tensor([prompt]), count, temperature=0, stop_ids=stops)[0, len(prompt) :].tolist()

    question = [{"role": "user", "content": "What is the capital of France?"}] if "/" in name else QUESTION
    *answer, stop = greedy(encode_chat_prompt(tokenizer, question), 40)
    assert answer and stop in stops
    with llama_server(tmp_path / "m.gguf") as post:
        assert_same_ids(post, tokenizer)
        assert_same_chat_prompt(post, tokenizer, question)
        for text in ("the miller follows", "a heron counts 7 stones.\nour", "the tide"):
            theirs = post("completion", prompt=text, n_predict=24, temperature=0, return_tokens=True)["tokens"]
            assert theirs == greedy(tokenizer.encode_prompt(text), 24)
        (choice,) = post("v1/chat/completions", messages=question, temperature=0, max_tokens=40)["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == (tokenizer.decode(answer), "stop")

    ids = torch.tensor([encode_chat_prompt(tokenizer, question)])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="m.gguf")
    if name == "classic":  # the file can't say that its GELU is the exact one
        theirs = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, gguf_file="m.gguf", activation_function="gelu"
        )
    torch.testing.assert_close(theirs(ids).logits, model(ids)[0], atol=2e-4, rtol=0)
