import dataclasses
import io
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing

from argonne.data.tokenizer.files import load_tokenizer, save_tokenizer
from argonne.errors import UserError
from tests.interop.models import ORIGINAL, edit_json, original_expected

PROBE = original_expected()["tokenizer_probe"]
BEGIN, END = "<|start_of_text|>", "<|end_of_text|>"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ORIGINAL / "bpe_tokenizer", tmp_path / "tokenizer")


def wrap_texts(folder, template):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = TemplateProcessing(single=template, special_tokens=[(BEGIN, 0), (END, 2)])
    backend.enable_truncation(4)
    backend.enable_padding(length=64, direction="left")
    backend.save(str(folder / "tokenizer.json"))


def roles(tokenizer):
    return tokenizer.begin_id, tokenizer.end_id, tokenizer.pad_id, tokenizer.stop_ids, tokenizer.chat_template


@pytest.mark.parametrize("name", ["", "tokenizer.json", "vocab.json"])
def test_a_folder_or_one_of_its_files(name, folder):
    tokenizer = load_tokenizer(folder / name)
    assert tokenizer.encode(PROBE["text"]) == PROBE["ids"]
    assert roles(tokenizer) == (None, 2, 1, (), None)  # it names a begin token, but never adds it


def test_a_file_of_another_name_stands_alone(folder):
    edit_json(folder / "tokenizer_config.json", eos_token="<mask>")
    assert roles(load_tokenizer((folder / "tokenizer.json").rename(folder / "mine.json"))) == (None, 2, None, (), None)


@pytest.mark.parametrize("absent", [["tokenizer.json"], ["tokenizer.json", "tokenizer_config.json"]])
def test_vocab_and_merges(absent, folder):
    for name in absent:
        (folder / name).unlink()
    tokenizer = load_tokenizer(folder)
    assert (tokenizer.encode(PROBE["text"]), tokenizer.end_id) == (PROBE["ids"], 2)
    assert tokenizer.decode(PROBE["ids"]) == PROBE["text"]


@pytest.mark.parametrize(
    ("template", "begin_id"), [(f"{BEGIN} $A", 0), (f"{BEGIN} $A {END}", 0), (f"$A {END}", None), ("$A", None)]
)
def test_the_begin_token_is_the_one_that_the_tokenizer_adds(template, begin_id, folder, tmp_path):
    wrap_texts(folder, template)
    tokenizer = load_tokenizer(folder)
    assert tokenizer.begin_id == begin_id
    save_tokenizer(tokenizer, tmp_path / "out")
    alone = tokenizers.Tokenizer.from_file(str(tmp_path / "out" / "tokenizer.json"))
    assert alone.encode(PROBE["text"]).ids == tokenizer.encode_prompt(PROBE["text"])


def test_merges_that_are_cut_short_are_refused(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "merges.txt").write_bytes(b"\n".join((folder / "merges.txt").read_bytes().splitlines()[:-1]))
    with pytest.raises(UserError, match="cut short"):
        load_tokenizer(folder)


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("vocab.json", lambda text: "\ufeff" + text),
        ("merges.txt", lambda text: "\ufeff" + text),
        ("merges.txt", lambda text: text.replace("\n", "\r\n")),
        ("merges.txt", lambda text: "\n" + text.replace("\n", "\n\n")),
    ],
)
def test_vocab_and_merges_as_editors_save_them(name, saved, folder):
    (folder / "tokenizer.json").unlink()
    clean = load_tokenizer(folder)
    (folder / name).write_bytes(saved((folder / name).read_text("utf-8")).encode())
    assert load_tokenizer(folder) == clean


def test_a_vocabulary_without_ids_is_refused(folder):
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "vocab.json", a="7")
    with pytest.raises(UserError, match="whole number"):
        load_tokenizer(folder)


def test_two_begin_tokens_are_refused(folder):
    wrap_texts(folder, f"{BEGIN} {END} $A")
    with pytest.raises(UserError, match="2 tokens before"):
        load_tokenizer(folder)


def test_settings_as_older_folders_spell_them(folder):
    edit_json(
        folder / "tokenizer_config.json", add_bos_token=True, bos_token={"__type": "AddedToken", "content": BEGIN}
    )
    (folder / "special_tokens_map.json").write_text(json.dumps({"pad_token": {"content": END}}))
    assert roles(load_tokenizer(folder)) == (0, 2, 2, (), None)


def test_the_models_settings_give_the_stop_ids_and_an_end_token_that_is_not_named(folder):
    (folder / "config.json").write_text('{"eos_token_id": 3}')
    assert roles(load_tokenizer(folder))[1:4] == (2, 1, (3,))
    (folder / "generation_config.json").write_text('{"eos_token_id": [4, 2, 50256]}')
    assert roles(load_tokenizer(folder))[1:4] == (2, 1, (4,))
    (folder / "tokenizer_config.json").unlink()
    assert roles(load_tokenizer(folder))[1:4] == (4, None, (2,))


def test_tokens_that_only_the_settings_list(folder):
    listed = {"300": {"content": "<tool>", "special": False}, "301": {"content": "<|turn|>", "special": True}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed, eos_token="<|turn|>")
    ours, theirs = load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert (ours.encode("a<tool>b"), ours.end_id) == (theirs.encode("a<tool>b"), theirs.eos_token_id)
    assert 300 in ours.encode("a<tool>b")
    assert 301 not in ours.encode("a<|turn|>b")


def test_the_template_file_overrides_the_settings(folder):
    named = [{"name": "rag", "template": "other"}, {"name": "default", "template": "inline"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert load_tokenizer(folder).chat_template == "inline"
    (folder / "chat_template.jinja").write_text("file")
    assert load_tokenizer(folder).chat_template == "file"


def test_a_template_keeps_a_begin_token_that_documents_dont_get(folder, tmp_path):
    edit_json(folder / "tokenizer_config.json", chat_template="{{ bos_token }}{{ messages[0].content }}")
    save_tokenizer(tokenizer := load_tokenizer(folder), tmp_path / "out")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert theirs.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == f"{BEGIN}hi"
    assert load_tokenizer(tmp_path / "out") == tokenizer


@settings(max_examples=12)
@given(
    begin_id=st.sampled_from([None, 0, 2]),
    pad_id=st.sampled_from([None, 1, 2]),
    stop_ids=st.sampled_from([(), (4,), (299, 3)]),
    template=st.none() | st.text(),
    text=st.text() | st.just(f"a {END} b"),
)
def test_a_saved_tokenizer_comes_back(begin_id, pad_id, stop_ids, template, text):
    tokenizer = dataclasses.replace(
        load_tokenizer(ORIGINAL / "bpe_tokenizer"),
        begin_id=begin_id,
        pad_id=pad_id,
        stop_ids=stop_ids,
        chat_template=template,
    )
    with tempfile.TemporaryDirectory() as folder:
        save_tokenizer(tokenizer, Path(folder))
        again = load_tokenizer(folder)
    assert roles(again) == roles(tokenizer)
    assert again.encode(text) == tokenizer.encode(text)
    assert 2 not in again.encode(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_windows_saved(encoding, folder):
    before = load_tokenizer(folder)
    for path in folder.iterdir():
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert (load_tokenizer(folder).fingerprint, roles(load_tokenizer(folder))) == (before.fingerprint, roles(before))


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("tokenizer.json", b"{}", "not a tokenizer"),
        ("tokenizer.json", b"\x80\x81", "as text"),
        ("tokenizer.json", tokenizers.Tokenizer(tokenizers.models.BPE()).to_str().encode(), "eos_token"),
        ("tokenizer_config.json", b'{"eos_token": "</s>"}', "eos_token is '</s>'"),
        ("tokenizer_config.json", b'{"eos_token": 2}', "eos_token is 2"),
        ("tokenizer_config.json", b'{"chat_template": 2}', "must be text"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": [1]}', "malformed"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": {"400": {"content": "x"}}}', "disagree"),
        ("tokenizer_config.json", b"[]", "JSON object"),
        ("generation_config.json", b'{"eos_token_id": "2"}', "list of ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_explained(name, content, said, folder):
    (folder / name).write_bytes(content)
    with pytest.raises(UserError, match=said):
        load_tokenizer(folder)


def test_a_tokenizer_needs_an_end_token(folder):
    (folder / "mine.json").write_text((folder / "tokenizer.json").read_text("utf-8").replace(END, "<fin>"), "utf-8")
    with pytest.raises(UserError, match="no token to end a document"):
        load_tokenizer(folder / "mine.json")


def test_a_folder_without_a_tokenizer(tmp_path):
    with pytest.raises(UserError, match="has no tokenizer"):
        load_tokenizer(tmp_path)


def train_sentencepiece(folder, kind):
    sentencepiece, model = pytest.importorskip("sentencepiece"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat", "a dog ate the cat's hat"]),
        model_writer=model,
        model_type=kind,
        vocab_size=290,
        hard_vocab_limit=False,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize(
    ("config", "begin_id"), [(None, 1), ({"tokenizer_class": "LlamaTokenizer"}, 1), ({"add_bos_token": False}, None)]
)
def test_a_sentencepiece_model_is_converted(config, begin_id, tmp_path, capfd):
    reference = train_sentencepiece(tmp_path, "bpe")
    if config:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("the hat sat on a 雪 dog") == reference.encode("the hat sat on a 雪 dog")
    assert (tokenizer.begin_id, tokenizer.end_id) == (begin_id, reference.eos_id())
    assert capfd.readouterr().err == ""


def test_a_conversion_that_changes_the_ids_is_refused(tmp_path):
    train_sentencepiece(tmp_path, "word")
    with pytest.raises(UserError, match="other ids"):
        load_tokenizer(tmp_path)


def test_without_transformers_a_sentencepiece_model_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "tokenizer.model").touch()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match="pip install transformers"):
        load_tokenizer(tmp_path)


def test_a_damaged_sentencepiece_model_is_refused(tmp_path):
    pytest.importorskip("sentencepiece")
    (tmp_path / "tokenizer.model").write_text("not a model")
    with pytest.raises(UserError, match=r"tokenizer\.model"):
        load_tokenizer(tmp_path)


def test_torch_is_not_imported(folder):
    script = f"""
import sys, argonne.interop.hf_config, argonne.data.tokenizer.files as files
files.load_tokenizer({str(folder)!r})
print("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"
