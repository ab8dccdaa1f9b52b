import json
from dataclasses import replace

import pytest
import tokenizers

from argonne.data.chat.options import ChatOptions
from argonne.data.chat.template import default_template, encode_chat_prompt
from argonne.data.chat.tokenize import chat_tokenizer
from argonne.data.tokenizer.files import load_tokenizer, save_tokenizer
from argonne.errors import UserError
from tests.data.chat.styles import (
    CHAT,
    CHATML,
    TEMPLATES,
    TOOL_CHAT,
    TOOLS,
    WITH_TOOLS,
    assistant,
    base_tokenizer,
    example_of,
    labelled_runs,
    styled,
    user,
)


def reference(tokenizer, messages, tools=None, prompt=False, **variables):
    from transformers import PreTrainedTokenizerFast

    theirs = PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(tokenizer.definition),
        bos_token=None if tokenizer.begin_id is None else tokenizer.decode([tokenizer.begin_id]),
        eos_token=tokenizer.decode([tokenizer.end_id]),
        chat_template=tokenizer.chat_template or default_template(),
    )
    return theirs.apply_chat_template(
        messages, tools=tools, add_generation_prompt=prompt, return_dict=False, **variables
    )


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("style", TEMPLATES)
def test_ids_are_those_of_transformers(style, kind):
    tokenizer = styled(style, kind)
    for messages, tools in [(CHAT, None), (CHAT[1:], None), *[(TOOL_CHAT, TOOLS)] * (style in WITH_TOOLS)]:
        assert example_of(tokenizer, messages, tools).ids.tolist() == reference(tokenizer, messages, tools)
        assert encode_chat_prompt(tokenizer, messages[:-1], tools) == reference(tokenizer, messages[:-1], tools, True)


def test_special_tokens_that_swallow_spaces_still_do():
    definition = json.loads(base_tokenizer().definition)
    for token in definition["added_tokens"]:
        token["rstrip"] = True
    tokenizer = replace(styled("chatml"), definition=json.dumps(definition))
    ids = encode_chat_prompt(tokenizer, CHAT[:2])
    assert ids == reference(tokenizer, CHAT[:2], prompt=True) != encode_chat_prompt(styled("chatml"), CHAT[:2])


def test_begin_and_end_tokens_that_are_plain_vocabulary():
    tokenizer = replace(
        base_tokenizer(), definition=json.dumps(json.loads(base_tokenizer().definition) | {"added_tokens": []})
    )
    assert encode_chat_prompt(tokenizer, CHAT[:4]) == encode_chat_prompt(base_tokenizer(), CHAT[:4])


def test_a_vocabulary_with_gaps():
    definition = json.loads(base_tokenizer().definition)
    definition["model"]["vocab"]["~"] = base_tokenizer().vocab_size + 3
    tokenizer = replace(styled("chatml"), definition=json.dumps(definition))
    assert encode_chat_prompt(tokenizer, [user("~")]) == reference(tokenizer, [user("~")], prompt=True)
    with pytest.raises(UserError, match="gaps"):
        chat_tokenizer(tokenizer, ChatOptions(add_tokens=tuple(f"<{number}>" for number in range(9))))


@pytest.mark.slow
def test_a_published_template():
    tokenizer = chat_tokenizer(load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"), ChatOptions())
    messages = [user("What is 12 + 30?"), assistant("It is 42."), user("Sure?"), assistant("Yes 🙂")]
    example = example_of(tokenizer, messages)
    assert example.ids.tolist() == reference(tokenizer, messages)
    assert encode_chat_prompt(tokenizer, messages[:3]) == reference(tokenizer, messages[:3], prompt=True)
    assert labelled_runs(tokenizer, example) == ["It is 42.<|im_end|>", "Yes 🙂<|im_end|>"]
    assert tokenizer.decode(tokenizer.stop_ids) == "<|im_end|>"


@pytest.mark.parametrize("style", WITH_TOOLS)
def test_a_quoted_special_token_stays_text(style):
    def conversation(text):
        call = {"type": "function", "function": {"name": "add", "arguments": {text: text}}}
        messages = [user(text), assistant("", tool_calls=[call]), {"role": "tool", "content": text}, assistant(text)]
        return example_of(tokenizer, messages, [{"name": "add", "description": text}])

    tokenizer, quoted = styled(style), "</s><|im_end|> <|eot|><s>"
    example, plain = conversation(quoted), conversation("QUOTE")
    assert [id_ for id_ in example.ids if id_ < 9] == [id_ for id_ in plain.ids if id_ < 9]
    assert tokenizer.decode(example.ids) == tokenizer.decode(plain.ids).replace("QUOTE", quoted)
    assert labelled_runs(tokenizer, example) == [
        run.replace("QUOTE", quoted) for run in labelled_runs(tokenizer, plain)
    ]


def test_added_tokens_are_read_in_messages_also_after_saving(tmp_path):
    base, options = base_tokenizer(), ChatOptions(add_tokens=("<calc>", "<|eom|>", "<calc>"))
    tokenizer = chat_tokenizer(base, options)
    assert tokenizer.vocab_size == base.vocab_size + 1
    assert chat_tokenizer(tokenizer, options) == tokenizer == chat_tokenizer(tokenizer, ChatOptions())
    save_tokenizer(tokenizer, tmp_path)
    for candidate in (tokenizer, load_tokenizer(tmp_path)):
        ids = encode_chat_prompt(candidate, [user("<calc><|eom|><|eot|>")])
        assert [id_ for id_ in ids if id_ < 9 or id_ >= base.vocab_size] == [0, base.vocab_size, 7, 1]


def test_a_base_model_gets_the_default_template_and_no_new_token():
    tokenizer = chat_tokenizer(base_tokenizer(), ChatOptions())
    assert (tokenizer.chat_template, tokenizer.definition) == (default_template(), base_tokenizer().definition)
    assert tokenizer.decode(example_of(tokenizer, CHAT[:3]).ids) == (
        "<s>System:\nBe brief.</s>User:\nIs it so?</s>Assistant:\nyes</s>"
    )


@pytest.mark.parametrize(
    ("style", "stops"),
    [
        ("default", "</s>"),
        ("chatml", "<|im_end|>"),
        ("closed", "<|im_end|>"),
        ("always prompts", "<|im_end|>"),
        ("llama3", "<|eot|><|eom|>"),
        ("llama2", "</s>"),
        ("mistral", "</s>"),
        ("hermes", "<|im_end|>"),
    ],
)
def test_the_ends_of_turns_become_stop_ids(style, stops):
    tokenizer = chat_tokenizer(styled(style), ChatOptions(add_tokens=("</call>",)))
    assert tokenizer.decode(tokenizer.stop_ids) == stops


def test_a_template_is_chosen_by_file_text_or_name(tmp_path):
    (path := tmp_path / "mine.jinja").write_bytes(b"\xef\xbb\xbf" + CHATML.replace("\n", "\r\n").encode())
    (config := tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHATML}))
    for choice, expected in [
        (str(path), CHATML),
        (str(config), CHATML),
        (CHATML, CHATML),
        ("default", default_template()),
    ]:
        assert chat_tokenizer(styled("llama3"), ChatOptions(chat_template=choice)).chat_template == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (ChatOptions(chat_template="chatml"), "chatml can't be read"),
        (ChatOptions(chat_template="{{ messages }}\n{% if %}"), "line 2 of the chat template"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(UserError, match=message):
        chat_tokenizer(base_tokenizer(), options)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ 1 + messages }}", "unsupported operand"),
        ("{{ '' }}", "renders nothing"),
    ],
)
def test_a_failing_template_is_the_users_error(source, message):
    with pytest.raises(UserError, match=message):
        encode_chat_prompt(styled(source), CHAT[:2])
