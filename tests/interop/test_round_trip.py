"""What `AutoTokenizer` and `GenerationConfig` see in a base model's folder, they see in what we make of it."""

import json
import shutil

import pytest
import transformers

from argonne import export, finetune, prepare
from argonne.checkpoint.load import open_model
from argonne.data.chat.options import ChatOptions
from argonne.data.chat.template import encode_chat_prompt
from argonne.data.chat.tokenize import chat_tokenizer
from argonne.data.store.tokens import TokenStore
from argonne.data.tokenizer.files import load_tokenizer, save_tokenizer
from argonne.interop.hf_export import write_folder
from tests.interop.models import ORIGINAL, edit_json, random_model
from tests.interop.test_peft import save_with_peft
from tests.interop.tiny_bases import byte_tokenizer, save_base, with_tokens
from tests.runs import train
from tests.test_finetune import CHAT, QUIET

BEGIN, END = "<|start_of_text|>", "<|end_of_text|>"
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ unk_token + m.role + m.content + eos_token }}{% endfor %}"
MESSAGES = [{"role": "user", "content": "Why?"}]
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1, "suppress_tokens": [9]}
RICH = {
    "tokenizer_config.json": {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": {"__type": "AddedToken", "content": BEGIN},
        "eos_token": END,
        "unk_token": "<unk>",
        "image_token": "<mask>",
        "additional_special_tokens": ["<pad>", "<mask>"],
        "model_max_length": 48,
        "padding_side": "left",
        "truncation_side": "left",
        "clean_up_tokenization_spaces": True,
        "chat_template": TEMPLATE,
    },
    "generation_config.json": {"bos_token_id": 0, "eos_token_id": [4, 2], **SAMPLING},
}
ATTRIBUTES = (
    *("special_tokens_map", "model_max_length", "padding_side", "truncation_side", "model_input_names"),
    *("clean_up_tokenization_spaces", "split_special_tokens", "chat_template"),
)


def make_base(folder, files, variant="llama"):
    """A model with the given side files. A mapping is merged into config.json, and None removes a file."""
    write_folder(random_model(variant), folder)
    for name in ("tokenizer.json", "vocab.json", "merges.txt"):
        shutil.copyfile(ORIGINAL / "bpe_tokenizer" / name, folder / name)
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        if content is None:
            (folder / name).unlink()
        elif name == "config.json":
            edit_json(folder / name, **content)
        else:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def seen_in(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    generation = transformers.AutoModelForCausalLM.from_pretrained(folder).generation_config.to_dict()
    return {
        **{name: getattr(tokenizer, name) for name in ATTRIBUTES},
        "special": set(tokenizer.all_special_tokens),
        "vocabulary": tokenizer.get_vocab(),
        "ids": tokenizer.encode("It's <tool> 12345 <|turn|> <unk> 雪"),
        **{name: value for name, value in generation.items() if value and name[0] != "_" and "version" not in name},
        **{name: generation[name] for name in ("bos_token_id", "pad_token_id")},
    }


def exported(source, folder):
    assert export.main([str(source), "--out", str(folder)]) == 0
    return folder


def rendered_by_transformers(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)


def settings(**changes):
    return RICH | {"tokenizer_config.json": RICH["tokenizer_config.json"] | changes}


OLDER = {
    "tokenizer.json": None,
    "tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer", "bos_token": BEGIN, "unk_token": "<unk>"},
    "special_tokens_map.json": {
        "eos_token": {"content": END, "lstrip": False},
        "additional_special_tokens": ["<|turn|>", "<mask>"],
    },
    "added_tokens.json": {"<tool>": 300, "<|turn|>": 301},
    "config.json": {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1, "max_length": 33, **SAMPLING},
}
FORMS = {
    "current": RICH,
    "older": OLDER,
    "named tokens": settings(extra_special_tokens={"audio_token": "<pad>"}, split_special_tokens=True),
    "a pad token that is not in the vocabulary": settings(pad_token="[PAD]"),
    "listed templates": settings(chat_template=[{"name": n, "template": n + TEMPLATE} for n in ("rag", "default")]),
    "template files": RICH | {"chat_template.jinja": "\n" + TEMPLATE, "additional_chat_templates/rag.jinja": "rag"},
}


@pytest.mark.parametrize("form", FORMS)
def test_an_export_has_what_its_source_had(form, tmp_path):
    base = make_base(tmp_path / "base", FORMS[form])
    assert seen_in(exported(base, tmp_path / "out")) == seen_in(base)
    assert open_model(tmp_path / "out").tokenizer == open_model(base).tokenizer


def test_the_tokens_that_a_tokenizer_s_class_assumes_are_spelt_out(tmp_path):
    base = make_base(tmp_path / "base", {"config.json": {"bos_token_id": 2, "eos_token_id": 2}}, "gpt2")
    (base / "tokenizer.json").write_text((base / "tokenizer.json").read_text().replace(END, "<|endoftext|>"))
    seen = seen_in(exported(base, tmp_path / "out"))
    assert seen == seen_in(base)
    assert seen["special_tokens_map"]["bos_token"] == seen["special_tokens_map"]["unk_token"] == "<|endoftext|>"


@pytest.mark.parametrize("template", [None, "default", "\n" + TEMPLATE.replace("unk_token +", "")])
def test_transformers_renders_a_chat_as_it_was_trained(template, tmp_path):
    """The base names a begin token that it doesn't put before documents."""
    base = make_base(tmp_path / "base", RICH)
    tokenizer = chat_tokenizer(open_model(base).tokenizer, ChatOptions(chat_template=template))
    write_folder(random_model(tokenizer=tokenizer), tmp_path / "out")
    ids = encode_chat_prompt(tokenizer, MESSAGES)
    assert rendered_by_transformers(tmp_path / "out") == ids
    assert (rendered_by_transformers(base) == ids) == (template is None)
    assert open_model(tmp_path / "out").tokenizer.chat_template == tokenizer.chat_template


def test_an_earlier_export_s_templates_do_not_override_the_new_one(tmp_path):
    out = make_base(tmp_path / "out", FORMS["template files"])
    assert seen_in(exported(make_base(tmp_path / "base", RICH), out))["chat_template"] == TEMPLATE


def test_an_adapter_with_its_own_tokenizer_keeps_its_base_s_eos_ids_and_sampling(tmp_path):
    base = save_base(tmp_path / "base", vocab=260)
    save_tokenizer(with_tokens(byte_tokenizer(), "<a>", "<b>", "<c>"), base)
    edit_json(base / "generation_config.json", eos_token_id=[256, 259], **SAMPLING)
    save_with_peft(base, tmp_path / "adapter")
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path / "adapter")
    seen = seen_in(exported(tmp_path / "adapter", tmp_path / "out"))
    assert seen == seen_in(base)
    assert seen["eos_token_id"] == [256, 259]


def test_a_borrowed_tokenizer_keeps_its_tokens_through_a_store_but_not_its_model_s_sampling(story, tmp_path):
    base = make_base(tmp_path / "base", RICH)
    prepare.main(["--data", str(story), "--tokenizer", str(base), "--cache-dir", str(tmp_path / "cache")])
    tokenizer = TokenStore(next(tmp_path.glob("cache/**/store.json")).parent).tokenizer()
    assert tokenizer == load_tokenizer(base)
    write_folder(random_model(tokenizer=tokenizer), tmp_path / "out")
    seen, before = seen_in(tmp_path / "out"), seen_in(base)
    assert all(seen[name] == before[name] for name in ATTRIBUTES)
    assert "temperature" not in seen


@pytest.mark.parametrize("method", [pytest.param("", marks=pytest.mark.slow), "--lora-rank 2"])
def test_a_fine_tune_its_checkpoint_and_its_adapter(method, tmp_path):
    base, out = make_base(tmp_path / "base", RICH), tmp_path / "run"
    finetune.main(f"--model {base} --data {CHAT} --out {out} {QUIET} --steps 1 --batch-size 2 {method}".split())
    expected = seen_in(base)
    assert seen_in(out / "final") == expected
    for name in ("checkpoint_step_1.pth", "adapter") if method else ("checkpoint_step_1.pth",):
        assert seen_in(exported(out / name, tmp_path / "out")) == expected


@pytest.mark.slow
def test_continued_pretraining_at_a_longer_context_with_a_resume(story, tmp_path):
    base, out = make_base(tmp_path / "base", RICH), tmp_path / "run"
    flags = {"init_from": base, "n_layer": 2, "vocab_size": 304, "block_size": 64, "shard_above": 1}
    for steps in (1, 2):
        train(story, out, **flags, steps=steps, lr_schedule="constant")
    expected = seen_in(base) | {"model_max_length": 64}
    assert seen_in(out / "final") == expected
    assert seen_in(exported(out / "checkpoint_step_2", tmp_path / "out")) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_a_published_model(name, tmp_path):
    seen, before = seen_in(exported(name, tmp_path)), seen_in(name)
    assert seen | {"ids": None} == before | {"ids": None}  # AutoTokenizer ignores SmolLM2's own rule for digits
    assert len(seen["special"]) == (1 if "gpt2" in name else 17)
