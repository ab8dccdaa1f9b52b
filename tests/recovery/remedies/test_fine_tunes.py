"""The remedies for conversations and for the ways to fine-tune."""

import shutil
from functools import partial

import pytest

from tests.recovery.commands import pretrain
from tests.recovery.remedies.cases import CASE, FINAL, OTHER_TOKENIZER, C, case, finetune, follow, rows, store, write

pytestmark = pytest.mark.slow
ANSWERS = ["tu", "yes", "no", "maybe"]
EXPERTS = partial(pretrain, out="moe", n_experts=4)


def chats(role="user", key="content"):
    turns = ([{"role": role, key: "a"}, {"role": "assistant", "content": answer}] for answer in ANSWERS)
    return rows("c.jsonl", [{"messages": messages} for messages in turns])


def marked(form):
    return rows("c.jsonl", [{"text": form.format(answer)} for answer in ANSWERS])


def answering(row=(), **fields):
    """Conversations whose answers have these fields, in rows that have the columns of `row`."""
    turns = ([{"role": "user", "content": "a"}, {"role": "assistant", "content": it} | fields] for it in ANSWERS)
    return rows("c.jsonl", [{"messages": messages, **dict(row)} for messages in turns])


def calling(**function):
    return answering(tool_calls=[{"function": function}])


# fmt: off
FINE_TUNES = [
    *case(finetune, {"model": None}, "Give --model", {"model": "run"}, FINAL, {"model": "run/checkpoint_step_2.pth"}),
    *case(finetune, {"streaming": True}, "can't be streamed", {"streaming": None}),
    *case(finetune, {"tokenizer": OTHER_TOKENIZER}, "model learned. Drop the flag", {"tokenizer": None}),
    *case(finetune, {"document_masks": False}, "Drop --no-document-masks", {"document_masks": None}),
    *case(finetune, {"data": "store"}, "Give the conversations' files", {"data": "chat.jsonl"}, given=store),
    *case(finetune, C, "no conversation is recognised", {"prompt_column": "x", "response_column": "y"}, chats(),
          marked("<|user|>a<|end|><|bot|>{}<|end|>"), given=rows("c.jsonl", [{"x": "a", "y": y} for y in ANSWERS])),
    *case(finetune, {"prompt_column": "x", "response_column": "completion"}, "Name one of",
          {"prompt_column": "prompt"}),
    *case(finetune, dict.fromkeys(["prompt_column", "response_column"], "prompt"), "Name two columns",
          {"response_column": "completion"}),
    *case(finetune, C, "has the role", chats(), given=chats(role="narrator")),
    *case(finetune, C, "Give it some", chats(), given=chats(key="words")),
    *case(finetune, C, "never closed", marked("<|user|>a<|end|><|bot|>{}<|end|>"),
          given=marked("<|user|>a<|end|><|bot|>{}")),
    *case(finetune, C | {"val_data": "c.jsonl"}, "Give other conversations", {"data": "chat.jsonl"},
          given=rows("c.jsonl", [{"prompt": "a", "completion": "tu"}])),
    *case(finetune, {"block_size": 2}, "Raise --block-size", {"block_size": 32}),
    *case(finetune, {"skip_documents": 9}, "no conversations after the first", {"skip_documents": 1}),
    *case(finetune, {"chat_template": "t.jinja"}, "or pass --chat-template default", {"chat_template": "default"},
          given=write("t.jinja", "{% for m in messages %}")),
    *case(finetune, {"chat_template": "missing.jinja"}, "a template's text or `default`", {"chat_template": "default"}),
    *case(finetune, {"add_tokens": [""]}, "Quote each one", {"add_tokens": ["<calc>", "</calc>"]}),
    *case(finetune, {"lora_targets": ["head"]}, "name them in --unfreeze",
          {"lora_targets": None, "unfreeze": ["lm_head"]}),
    *case(finetune, {"unfreeze": ["model.layers.0.mlp"]}, "Narrow --unfreeze or --lora-targets",
          {"unfreeze": ["lm_head"]}, {"lora_targets": ["q_proj"]}),
    *case(finetune, {"unfreeze": ["head"]}, "The closest are: lm_head.weight", {"unfreeze": ["lm_head.weight"]}),
    *case(finetune, {"vocab_size": 280}, "Drop", {"vocab_size": None}),
    *case(finetune, {"model": "moe", "quantize": "nf4"}, "stacked experts", {"quantize": None}, given=EXPERTS),
    *case(finetune, {"model": "moe", "unfreeze": ["experts"]}, "can't hold experts or routers",
          {"unfreeze": ["lm_head"]}, {"lora_rank": None}, given=EXPERTS),
    *case(finetune, {"quantize": "nf4", "lora_rank": 0, "dry_run": True}, "Add --lora-rank or --unfreeze",
          {"lora_rank": 2}, {"unfreeze": ["lm_head"]}),
    *case(finetune, {"model": "classic", "unfreeze": ["ln_f.weight"]}, "Unfreeze transformer.ln_f",
          {"unfreeze": ["transformer.ln_f"]}, given=partial(pretrain, out="classic", arch="classic")),
]
CONVERSATIONS = [
    *case(finetune, {"text_column": "prompt", "prompt_column": "prompt", "response_column": "completion"},
          "Give it, or --prompt-column", {"text_column": None}),
    *case(finetune, C, "is outside any turn", marked("<|user|>a<|end|><|bot|>{}<|end|>"),
          given=marked("<|user|>a<|end|>b<|bot|>{}<|end|>")),
    *case(finetune, C, "must be a list of messages", chats(), given=rows("c.jsonl", [{"messages": [1]}] * 4)),
    *case(finetune, C, "Give true, false, 1 or 0", answering(train=True), answering(train=1),
          given=answering(train="often")),
    *case(finetune, C, "train_detail must be a list such as",
          answering(train_detail=[{"begin_offset": 0, "end_offset": 0, "train": True}]),
          given=answering(train_detail=[{"begin": 0}])),
    *case(finetune, C, 'as in {"enable_thinking": false}',
          answering({"chat_template_kwargs": {"enable_thinking": False}}),
          given=answering({"chat_template_kwargs": {"messages": 1}})),
    *case(finetune, C | {"block_size": 256}, "a tool call needs a name", calling(name="add", arguments={"a": 1}),
          given=calling(arguments={"a": 1})),
    *case(finetune, C | {"block_size": 256}, "is not valid JSON", answering({"tools": '[{"name": "add"}]'}),
          given=answering({"tools": '[{"name": "add"'})),
    *case(finetune, C | {"mask_between": [["<", ">"]]}, "Balance them, or change --mask-between",
          answering(content="t<a>u"), {"mask_between": [["[", "]"]]}, given=answering(content="t<u")),
    *case(finetune, {"mask_between": [["", ">>"]]}, "as in --mask-between '<<' '>>'", {"mask_between": [["<<", ">>"]]}),
    *case(finetune, {"mask_between": ["<<", ">>"]}, "Write each entry as a list", {"mask_between": [["<<", ">>"]]}),
    *case(finetune, C | {"chat_template": "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"},
          "pass --drop-reasoning", {"drop_reasoning": True}, {"chat_template": "default"},
          given=answering(reasoning_content="t")),
    *case(finetune, C, "half a character", chats(), given=answering(content="\ud83d")),
    *case(finetune, {"chat_template": "t.jinja"}, "can't render this conversation", {"chat_template": "default"},
          given=write("t.jinja", "{% for m in messages %}{{ raise_exception('no') }}{% endfor %}")),
    *case(finetune, C, "has no rows. Check --data", {"data": "chat.jsonl"}, given=write("c.jsonl", "\n")),
    *case(finetune, C, "Check that the data has questions and answers", chats(),
          given=rows("c.jsonl", [{"messages": [{"role": "user", "content": answer}]} for answer in ANSWERS])),
    *case(finetune, {"data": ["chat.jsonl", "c.jsonl"], "mix": [1, 1], "dedup": True}, "Leave it out",
          {"data": "chat.jsonl", "mix": None}, given=partial(shutil.copy, "chat.jsonl", "c.jsonl")),
    *case(finetune, {"chat_template": "t.jinja"}, "Give a Jinja file that renders `messages`",
          write("t.jinja", "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"),
          given=write("t.jinja", "hello")),
    *case(finetune, {"chat_template": "t.jinja"}, "Pass another --chat-template", {"chat_template": "default"},
          given=write("t.jinja", "{% for m in messages %}{% endfor %}")),
]
# fmt: on


@pytest.mark.parametrize(CASE, FINE_TUNES + CONVERSATIONS)
def test_a_remedy_works(work, run, flags, given, said, remedy):
    follow(run, flags, given, said, remedy)
