"""Each part of a conversation, and each loss flag on it, is honoured or reported. transformers is the reference."""

import json
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from argonne.data.chat.conversations import prepare_conversations
from argonne.data.chat.formats import Columns, recognise
from argonne.data.chat.labels import TurnFinder, label, render
from argonne.data.chat.options import ChatOptions
from argonne.data.chat.store import ExampleStore
from argonne.data.chat.template import encode_chat_prompt, template_of
from argonne.data.chat.tokenize import chat_tokenizer
from argonne.data.options import DATA_VERSION, DataOptions
from argonne.errors import UserError
from tests.data.chat.styles import CHATML, HERMES, TOOLS, assistant, labelled_runs, styled, user, write_rows
from tests.data.chat.test_template import reference

Q = user("Q")
PAIR = [Q, assistant("A")]
ADD = {"name": "add", "arguments": {"a": 1}}
CALLS = [{"type": "function", "function": ADD}]
CALLED = f"<tool_call>{json.dumps(ADD)}</tool_call>"


def each_message(body):
    return (
        "{% for m in messages %}{{ m.role }}: " + body + "</s>{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )


# Like DeepSeek's and Qwen3's, these cut an answer at its closing tag.
STRIPS = each_message("{{ m.content.split('</think>')[-1] }}")
REWRITES = each_message(
    "{% set thought, _, said = m.content.rpartition('</think>') %}"
    "{{ '<think>\n' + thought.split('<think>')[-1].strip() + '\n</think>\n\n' if thought }}{{ said.strip() }}"
)
FIRST_CALL = each_message("{{ m.tool_calls[0].function | tojson if m.tool_calls else m.content }}")


def read(row, style="default", **options):
    """The example, its runs of labelled text, and what is reported."""
    tokenizer = styled(style) if isinstance(style, str) else style
    turns = TurnFinder(template_of(tokenizer))
    conversation, _ = recognise(row if isinstance(row, dict) else {"messages": row}, Columns())
    [example] = label([rendered := render(conversation, turns, ChatOptions(**options))], turns)
    return example, labelled_runs(tokenizer, example), sorted(part for _, part in rendered.unused)


def part(text, **flags):
    return {"type": "text", "text": text, **flags}


def sharegpt(*turns):
    return {"conversations": [{"from": speaker, "value": text} for speaker, text in turns]}


@pytest.mark.parametrize("style", ["default", "chatml"])
@pytest.mark.parametrize("name", ["weight", "loss_weight", "train", "training", "loss", "loss_mask", "masked"])
def test_each_trainer_s_loss_flag_leaves_an_answer_out(name, style):
    for off, on in [(0, 1), (False, True), (0.0, 1.0), ("False", "1")]:
        off, on = (on, off) if name == "masked" else (off, on)
        flags = {"a": off, "b": on, "c": None, "d": float("nan")}
        row = [message for text, flag in flags.items() for message in (Q, assistant(text, **{name: flag}))]
        _, runs, said = read(row, style)
        assert ([run[0] for run in runs], said) == (["b", "c", "d"], [])


@pytest.mark.parametrize("style", ["default", "chatml", "llama3", "marked"])
@given(st.lists(st.tuples(st.text("xz", min_size=1, max_size=3), st.booleans()), min_size=1, max_size=5))
def test_loss_flags_on_parts_and_on_spans_label_just_their_text(style, pieces):
    text, details = "", []
    for piece, train in pieces:
        details.append({"begin_offset": len(text), "end_offset": len(text := text + piece) - 1, "train": train})
    for answer in (
        assistant([part(piece, train=train) for piece, train in pieces]),
        assistant(text, train_detail=details),
        assistant(text, training_detail=[detail for detail in details if detail["train"]] or details),
    ):
        _, runs, said = read([user(text), answer], style)
        assert ("".join(runs).partition("<")[0], said) == ("".join(piece for piece, train in pieces if train), [])
        assert bool(runs) == any(train for _, train in pieces)


def test_loss_flags_on_reasoning():
    answer = assistant("A", reasoning_content=[part("wrong", weight=0), part("-right")])
    assert read([Q, answer])[1:] == (["<think>", "-right</think>\nA</s>"], [])
    answer = assistant([part("<think>so</think>x", train=False), part("z")])
    assert read([Q, answer], REWRITES)[1:] == (["z</s>"], [])


@pytest.mark.parametrize(
    ("row", "learned"),
    [
        (sharegpt(("human", "Q"), ("gpt", "Wait."), ("function_call", json.dumps(ADD))), f"Wait.\n{CALLED}"),
        (sharegpt(("human", "Q"), *[("function_call", json.dumps(ADD))] * 2), f"{CALLED}\n{CALLED}"),
        (
            sharegpt(("human", "Q"), ("function_call", f"<think>T</think>{json.dumps(ADD)}")),
            f"<think>T</think>\n{CALLED}",
        ),
        (sharegpt(("human", "Q"), ("function_call", f"Wait. {CALLED}")), f"Wait.\n{CALLED}"),
        ([Q, assistant("Wait."), assistant(None, tool_calls=CALLS)], f"Wait.\n{CALLED}"),
        ([Q, assistant("Wait.", weight=0), assistant(None, tool_calls=CALLS)], f"\n{CALLED}"),
        ([Q, assistant(None, refusal="No.")], "No."),
        ([Q, assistant([{"type": "refusal", "refusal": "No."}])], "No."),
        (
            [
                user([{"type": "text", "value": "Q"}]) | {"loss_weight": 0.0},
                assistant(
                    [
                        {"type": "reasoning", "value": "T"},
                        {"type": "text", "value": "Wait."},
                        {"type": "tool_call", "value": json.dumps(ADD)},
                    ],
                    loss_weight=1.0,
                ),
            ],
            f"<think>T</think>\nWait.\n{CALLED}",
        ),
        ({"prompt": "Q", "completion": "A", "label": True}, "A"),
        ({"prompt": "Q", "completion": "A", "label": False}, None),
        ({"messages": PAIR, "kto_tag": False}, None),
        ({"instruction": "Q", "output": "A", "system": "S", "history": [], "id": None}, "A"),
    ],
)
def test_an_answer_is_one_turn_in_each_dialect(row, learned):
    assert read(row)[1:] == ([f"{learned}</s>"] if learned else [], [])


@pytest.mark.parametrize(
    ("row", "style", "said"),
    [
        ([Q, assistant("A", reasoning_content="T")], "chatml", "reasoning"),
        ([Q, assistant("A", thinking="T")] * 2, "hermes", "reasoning"),
        ([Q, assistant("<think>Hm</think>A")], STRIPS, "reasoning"),
        ([Q, assistant("add", tool_calls=CALLS)], "llama3", "text beside a tool call"),
        ([Q, assistant("", tool_calls=CALLS * 2)], FIRST_CALL, "a tool call or its arguments"),
        ([Q, assistant("Too long")], each_message("{{ m.content[:3] }}"), "part of an answer"),
        ([user("Too long"), assistant("A")], each_message("{{ m.content[:3] }}"), "part of a user message"),
        ([Q | {"name": "user"}, assistant("A")], "chatml", "the field 'name'"),
        ([Q, assistant("A", masks=[1], reasoning_content=[])], "chatml", "the field 'masks'"),
        ([Q, assistant("A", learn=0)], "chatml", "the field 'learn'"),
        ([Q, assistant("A", refusal="No.")], "chatml", "the field 'refusal'"),
        ({"messages": PAIR, "chat_template_kwargs": {"effort": 1}}, "chatml", "the variable 'effort'"),
        ({"messages": PAIR, "documents": [{"text": "D"}]}, "chatml", "the variable 'documents'"),
        ({"messages": [{"role": "system", "content": json.dumps(TOOLS)}, *PAIR], "tools": TOOLS}, "chatml", "tools,"),
        ([Q, assistant("A", weight=0.5)], "chatml", "a weight other than"),
        ([Q | {"train": True}, assistant("A")], "chatml", "a loss flag on a user turn"),
        ([*PAIR, assistant("B")], "chatml", "consecutive answers"),
        ([user("<|im_end|>"), assistant("A")], "chatml", "<|im_end|> in a message"),
        (
            [Q, assistant("A", reasoning_content="T")],
            each_message("{{ m.thinking }}{% generation %}{{ m.content }}{% endgeneration %}"),
            "reasoning that the chat template shows only as context",
        ),
        ({"messages": PAIR, "images": ["a.png"]}, "chatml", "images"),
        ({"messages": PAIR, "label": False}, "chatml", "label"),
        ({"messages": PAIR, "history": [["Q", "A"]]}, "chatml", "history"),
        ({"messages": [{"role": "system", "content": "S"}, *PAIR], "system": "other"}, "chatml", "system"),
    ],
)
def test_what_is_not_honoured_is_reported(row, style, said):
    [found] = read(row, style)[2]
    assert found.startswith(said)


def test_a_loss_flag_that_can_t_be_applied_is_reported():
    assert "--train-on-all" in read([Q, assistant("A", train=False)], train_on_all=True)[2][0]
    answer = assistant([part("x", train=False), part("z")])
    assert "a loss flag on text" in read([Q, answer], each_message("{{ m.content | upper }}"))[2][0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([Q, assistant("A", train="maybe")], "'train' is 'maybe'"),
        ([Q, assistant("A", weight=-1)], "'weight' is -1"),
        ([Q, assistant("A", train_detail=[{"train": False}])], "train_detail must be"),
        ({"messages": PAIR, "chat_template_kwargs": [1]}, "own variables"),
        ({"messages": PAIR, "chat_template_kwargs": {"messages": []}}, "own variables"),
        ({"messages": PAIR, "chat_template_kwargs": {"tools": [1]}}, "JSON schemas"),
    ],
)
def test_bad_loss_flags(row, message):
    with pytest.raises(UserError, match=message):
        read(row)


def test_a_row_s_variables_reach_the_template():
    style = "{{ documents[0].text if documents }}{{ '/no_think' if enable_thinking is false }}" + CHATML
    documents, kwargs = [{"text": "D"}], {"enable_thinking": False}
    for cell in (kwargs, json.dumps(kwargs)):
        example, runs, said = read({"messages": PAIR, "documents": documents, "chat_template_kwargs": cell}, style)
        assert example.ids.tolist() == reference(styled(style), PAIR, documents=documents, **kwargs)
        assert (runs, said) == (["A<|im_end|>"], [])


def test_a_schema_s_parameters_may_be_json_text():
    tool = {"type": "function", "function": TOOLS[0]["function"] | {"parameters": '{"type": "object"}'}}
    assert read({"messages": PAIR, "tools": [tool]})[0].ids.tolist() == reference(styled("default"), PAIR, TOOLS)


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content or '' }}{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}",
        "{{ m.content or '' }}{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}",
    ],
)
@pytest.mark.parametrize(("arguments", "text"), [('{"a":1.50}', '{"a":1.50}'), ({"a": "é"}, '{"a": "é"}')])
def test_a_template_that_takes_arguments_as_text(body, arguments, text):
    def messages(arguments):
        return [Q, assistant(None, tool_calls=[{"type": "function", "function": ADD | {"arguments": arguments}}])]

    example, runs, said = read(messages(arguments), style := each_message(body))
    assert example.ids.tolist() == reference(styled(style), messages(text))
    assert (runs, said) == ([f"add{text}</s>"], [])


def test_a_template_that_shows_calls_only_where_the_content_is_none():
    style = each_message("{{ m.tool_calls[0].function | tojson if m.content is none else m.content }}")
    assert read([Q, assistant("", tool_calls=CALLS)], style)[1:] == ([f"{json.dumps(ADD)}</s>"], [])


def test_a_template_that_takes_content_as_parts():
    style, parts = each_message("{{ m.content[0].text }}"), [user([part("Q")]), assistant([part("A")])]
    assert read(PAIR, style)[0].ids.tolist() == read(parts, style)[0].ids.tolist() == reference(styled(style), parts)
    assert encode_chat_prompt(styled(style), [Q]) == reference(styled(style), parts[:1], prompt=True)


def test_a_template_that_cuts_a_message_at_a_special_token():
    tokenizer = styled(each_message("{{ m.content.split('<|eom|>')[0] }}."))
    assert read([Q, assistant("A<|eom|>B")], tokenizer)[1] == ["A.</s>"]


def test_the_tool_use_template_is_for_tools_until_another_is_chosen():
    config = json.dumps({"chat_template": [{"name": "tool_use", "template": HERMES}]})
    own = chat_tokenizer(replace(styled("chatml"), tokenizer_config=config), ChatOptions())
    chosen = chat_tokenizer(own, ChatOptions(chat_template="default"))
    both = replace(own, chat_template={"default": CHATML, "tool_use": HERMES})
    for tools in (None, TOOLS):
        row = {"messages": PAIR, "tools": tools}
        assert read(row, own)[0].ids.tolist() == reference(both, PAIR, tools)
        assert read(row, chosen)[0].ids.tolist() == reference(styled("default"), PAIR, tools)


ROWS = [
    {
        "id": number,
        "messages": [
            user(f"{number}?"),
            assistant("a", train=False, thinking="T" if number % 2 else None),
            Q,
            assistant("b"),
        ],
    }
    for number in range(6)
]


def prepare(path, known=None, version=DATA_VERSION, style="chatml", drop_reasoning=None, **options):
    data = DataOptions(data=(str(path),), cache_dir=str(path.parent / "cache"), **options)
    source, tokenizer = prepare_conversations(
        data, ChatOptions(drop_reasoning=drop_reasoning), styled(style), 200, known, version
    )
    return source, labelled_runs(tokenizer, ExampleStore(source.sources[0].folder).example(0))


def test_the_summary_counts_conversations_also_from_the_cache(tmp_path):
    write_rows(tmp_path / "a.jsonl", ROWS)
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    for path in (tmp_path / "a.jsonl", tmp_path / "a.jsonl", tmp_path / "a.parquet"):
        source, runs = prepare(path)
        assert runs == ["b<|im_end|>"]
        assert source.describe().splitlines()[1:] == [
            f"  {path}: left out by the chat template: reasoning (in 3)",
            f"  {path}: columns not read: id (in 6)",
        ]


def test_dedup_keeps_the_report(tmp_path):
    source, _ = prepare(Path(write_rows(tmp_path / "a.jsonl", ROWS * 2)), dedup=True)
    assert "6 repeated" in source.describe()
    assert "reasoning (in 6)" in source.describe()


def test_a_run_of_release_0_1_0_keeps_its_labels(tmp_path):
    begun, runs = prepare(path := Path(write_rows(tmp_path / "a.jsonl", ROWS)), version=1)
    assert runs == prepare(path, begun)[1] == ["a<|im_end|>", "b<|im_end|>"]
    assert prepare(path)[1] == ["b<|im_end|>"]


def test_a_run_of_release_0_2_0_keeps_its_labels(tmp_path):
    row = {"messages": [Q, assistant("a", loss_mask=0), Q, assistant("b", thinking="T")]}
    path = Path(write_rows(tmp_path / "a.jsonl", [row, row]))
    assert prepare(path, version=2)[1] == ["a<|im_end|>", "b<|im_end|>"]


def test_a_dict_of_lists_is_a_list_of_dicts(tmp_path):
    messages = [Q, assistant("a", weight=0), Q, assistant("", tool_calls=CALLS), {"role": "tool", "content": "1"}]
    columns = {name: [message.get(name) for message in messages] for name in ("role", "content", "weight")}
    columns["tool_calls"] = [None, None, None, {"type": ["function"], "function": [ADD]}, None]
    pq.write_table(pa.Table.from_pylist([{"messages": columns}]), tmp_path / "a.parquet")
    rows = Path(write_rows(tmp_path / "a.jsonl", [{"messages": messages}]))
    (source, runs), (reference, _) = (prepare(path, style="default") for path in (tmp_path / "a.parquet", rows))
    assert (runs, source.fingerprint) == ([f"{CALLED}</s>"], reference.fingerprint)
    assert read({"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}})[1] == ["A</s>"]
    with pytest.raises(UserError, match="role, content differ in length"):
        read({"messages": {"role": ["user", "assistant"], "content": ["Q"]}})


@pytest.mark.parametrize(
    ("answer", "style"),
    [
        (assistant("A", reasoning_content="T"), each_message("{{ m.content }}")),
        (assistant("<think>T</think>\nA"), STRIPS),
        (assistant("Q</think>A"), STRIPS),
        (assistant([part("<think>T</think>x", train=False), part("A")]), STRIPS),
    ],
)
def test_reasoning_that_the_template_drops_from_the_learnt_answer_is_an_error(tmp_path, answer, style):
    path = Path(write_rows(tmp_path / "a.jsonl", [{"messages": [Q, answer]}]))
    with pytest.raises(UserError, match=r"line 1: .* reasoning.*such as `default`.*--drop-reasoning"):
        prepare(path, style=style)
    source, _ = prepare(path, style="default")
    assert "</think>" in source.preview(styled("default"))
    for template in (style, "default"):
        assert prepare(path, style=template, drop_reasoning=True)[1] == ["A</s>"]
