import json
import secrets
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from argonne.data.chat.labels import TurnFinder
from argonne.data.chat.template import template_of
from argonne.errors import UserError
from tests.data.chat.styles import (
    CALL,
    CHAT,
    TEMPLATES,
    TOOL_CHAT,
    TOOLS,
    assistant,
    example_of,
    labelled_runs,
    styled,
    user,
)

ANSWERS = {"default": "{}</s>", "llama3": "{}<|eot|>", "llama2": " {} </s>", "mistral": " {}</s>"}
CALLED = json.dumps(CALL, ensure_ascii=False)
BRACKETS = (("<<", ">>"),)


def runs(style, messages, tools=None, kind="bytes", **options):
    tokenizer = styled(style, kind)
    return labelled_runs(tokenizer, example_of(tokenizer, messages, tools, **options))


def answer(style, text):
    return ANSWERS.get(style, "{}<|im_end|>").format(text)


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("style", TEMPLATES)
def test_just_the_answers_and_their_ends_are_labelled(style, kind):
    assert runs(style, CHAT, kind=kind) == [answer(style, "yes"), answer(style, "Café")]


def test_an_earlier_answer_may_end_with_another_token_than_the_last():
    """As in OLMo 3. A release's run keeps the labels that it began with."""
    end = "{{ eos_token if loop.last and message.role == 'assistant' else '<|im_end|>' }}"
    style = TEMPLATES["chatml"].replace("{{ message.content }}<|im_end|>", "{{ message.content }}" + end)
    assert runs(style, CHAT) == ["yes<|im_end|>", "Café</s>"]
    released = TurnFinder(template_of(styled(style)), version=2)
    assert released.stop_ids == (styled(style).end_id,)


WORDS = st.lists(st.sampled_from(["a", "assistant", "</s>", "<|im_end|>", "[/INST]", "雪🙂", "{{ x }}"]), min_size=1)


@pytest.mark.parametrize("style", TEMPLATES)
@given(st.lists(st.tuples(WORDS.map(" ".join), WORDS.map(" ".join)), min_size=1, max_size=3))
def test_labels_whatever_the_messages_say(style, exchanges):
    messages = [CHAT[0], *(message for asked, said in exchanges for message in (user(asked), assistant(said)))]
    assert runs(style, messages) == [answer(style, said) for _, said in exchanges]


@pytest.mark.parametrize(
    ("style", "call"),
    [
        ("default", f"<tool_call>{CALLED}</tool_call></s>"),
        ("llama3", f"[{CALLED}]<|eom|>"),
        ("mistral", f"[CALLS][{CALLED}]</s>"),
        ("hermes", f"<call>{CALLED}</call><|im_end|>"),
    ],
)
def test_tool_calls_are_labelled_and_their_results_are_not(style, call):
    assert runs(style, TOOL_CHAT, TOOLS) == [call, answer(style, "It is 3."), answer(style, "Bye")]


def test_reasoning_is_labelled_where_the_template_keeps_it():
    messages = [user("a"), assistant("b", reasoning_content="x"), user("c"), assistant("d", reasoning_content="y")]
    assert runs("hermes", messages) == ["b<|im_end|>", "<think>y</think>d<|im_end|>"]


@pytest.mark.parametrize("style", ["default", "chatml", "hermes"])
def test_the_assistant_may_speak_first_twice_or_not_last(style):
    messages = [assistant("a"), assistant("b"), user("c"), assistant(""), user("e")]
    assert runs(style, messages) == [answer(style, text) for text in ("a", "b", "")]


@pytest.mark.parametrize("style", TEMPLATES)
def test_an_answer_of_weight_zero_is_context(style):
    assert runs(style, [user("a"), assistant("b", weight=0), user("c"), assistant("d")]) == [answer(style, "d")]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_an_answer_that_merges_with_its_prompt_is_labelled_and_there_is_one_bos(kind):
    tokenizer = styled(
        "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token if loop.index is even }}{% endfor %}", kind
    )
    example = example_of(tokenizer, [user("Reply: "), assistant("yes")])
    assert [tokenizer.decode([id_]) for id_ in example.ids[example.labelled]] == [" yes", "</s>"]
    assert example.ids.tolist().count(tokenizer.begin_id) == 1


def test_train_on_all_labels_all_but_the_first_token():
    example = example_of(styled("chatml"), CHAT, train_on_all=True)
    assert example.labelled.tolist() == [False] + [True] * (len(example.ids) - 1)


@pytest.mark.parametrize("style", ["default", "chatml"])
def test_masked_spans_are_left_out_with_their_markers(style):
    messages = [user("Is 1 << 2?"), assistant("a<<1+1=2>>b$x$c<<3>>")]
    assert runs(style, messages, mask_between=(*BRACKETS, ("$", "$"))) == ["a", "b", "c", answer(style, "")]


def test_the_end_of_a_turn_is_never_taken_for_a_marker():
    assert runs("chatml", [user("q"), assistant("a<b>c")], mask_between=(("<", ">"),)) == ["a", "c<|im_end|>"]


@pytest.mark.parametrize("text", ["a<<b", "a>>b", "<<a<<b>>", "<<a>>b>>", ">>a<<b>>"])
def test_an_unbalanced_marker_is_an_error(text):
    with pytest.raises(UserError, match="without its"):
        runs("chatml", [user("q"), assistant(text), user("q"), assistant("fine")], mask_between=BRACKETS)


@pytest.mark.parametrize(
    ("style", "messages", "tools", "what"),
    [
        ("chatml", CHAT, TOOLS, "tool schemas"),
        ("chatml", TOOL_CHAT, None, "tool calls"),
        ("{% for m in messages if m.role != 'system' %}{{ m.content }}</s>{% endfor %}", CHAT, None, "system messages"),
    ],
)
def test_what_a_template_would_leave_out_is_an_error(style, messages, tools, what):
    with pytest.raises(UserError, match=f"has {what}, which the chat template leaves out"):
        runs(style, messages, tools)


@pytest.mark.parametrize(
    ("messages", "what"), [(TOOL_CHAT, "tool calls"), ([{"role": "system", "content": "42"}, *CHAT[1:]], "system")]
)
def test_a_message_is_never_found_in_the_key_of_the_special_tokens(monkeypatch, messages, what):
    monkeypatch.setattr(secrets, "token_hex", lambda _: f"add42{uuid.uuid4().hex}")
    template_of.cache_clear()
    with pytest.raises(UserError, match=f"has {what}"):
        runs("{% for m in messages if m.role != 'system' %}{{ m.content }}</s>{% endfor %}", messages)
