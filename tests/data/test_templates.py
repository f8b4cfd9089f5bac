"""The rule for conversations, on every real template that trl ships, against transformers' rendering."""

import json
import re
from contextlib import suppress

import pytest
import real_templates
from data_support import example
from transformers.utils.chat_template_utils import render_jinja_template

from mixtune.data.chat import replies
from mixtune.data.chat import template as chat
from mixtune.data.chat.template import ChatTemplate
from mixtune.data.tokenizer.engines import any_of

pytestmark = pytest.mark.slow

VARIABLES = {"bos_token": "<s>", "eos_token": "</s>"}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where."}},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"{name}Schema", "parameters": SCHEMA}}
    for name in ("weather", "clock")
]


def conversation(form):
    """s, u and t are system, user and tool; a is an answer, c a call, p two calls, x a call beside text.
    A capital also reasons. Every text is a word that occurs nowhere else."""
    messages, pending = [], []
    for at, letter in enumerate(form):
        role = {"s": "system", "u": "user", "t": "tool"}.get(letter, "assistant")
        message = {"role": role, "content": "" if letter in "cCpP" else f"{role}Text{at}z"}
        if letter.isupper():
            message["reasoning_content" if len(form) % 2 else "thinking"] = f"reasoningText{at}z"
        if letter in "cCpPxX":
            pending = [
                (f"call{at:03}{n}x", name)
                for n, name in enumerate(["weather", "clock"][: 1 + (letter in "pP")])
            ]
            message["tool_calls"] = [
                {
                    "id": id,
                    "type": "function",
                    "function": {"name": name, "arguments": {"city": f"{name}Text{at}z"}},
                }
                for id, name in pending
            ]
        if letter == "t":
            message["tool_call_id"], message["name"] = pending.pop(0)
        messages.append(message)
    return {"messages": messages} | ({"tools": TOOLS} if "t" in form or "c" in form.lower() else {})


FORMS = [
    "ua",
    "sua",
    "suauaua",
    "uA",
    "suAuA",
    "uAua",
    "uasua",
    "uc",
    "sucta",
    "uCtA",
    "uCtCtAuA",
    "uctauctua",
]
FORMS += ["uptta", "suPttAua", "uxta", "uXtA"]


def words(message):
    return re.findall(r"\w+Text\d+z", json.dumps(message))


def stock_prompt(template, record, count):
    """What transformers sends for the first `count` messages, if the template takes them as they are."""
    messages = [
        message | dict.fromkeys(["reasoning_content", "thinking", "reasoning"], thought)
        if (thought := message.get("thinking") or message.get("reasoning_content"))
        else message
        for message in record["messages"][:count]
    ]
    with suppress(Exception):
        options = {"chat_template": template, "tools": record.get("tools"), "add_generation_prompt": True}
        prompt = render_jinja_template([messages], **options, **VARIABLES)[0][0]
        return (
            prompt if all(words(each)[0] in prompt for each in messages if each["role"] == "user") else None
        )


def check(source, template, form):
    record = conversation(form)
    messages = example(record)
    rendered = template.split(messages)
    spans = [
        ("".join(parts[:at]), parts[at])
        for parts, flags in zip(rendered.examples, rendered.trained, strict=True)
        for at in range(len(parts))
        if flags[at]
    ]
    trained, ends = "".join(text for _, text in spans), any_of(template.format.end_tokens)
    lost = {note for note in rendered.notes if "leaves out" in note}
    for _, text in spans:
        assert [match.end() for match in ends.finditer(text)] == [len(text)], (
            "a reply stops at its end, and only there"
        )
    for at, message in enumerate(record["messages"]):
        for word in words(message):
            if message["role"] != "assistant":
                later = next(
                    words(each)[-1] for each in record["messages"][at:] if each["role"] == "assistant"
                )
                assert word not in trained
                assert word in next(context for context, text in spans if later in text)
            elif "tool_calls" in message and word == message["content"] and word not in trained:
                lost.remove(chat.LEFT_OUT.format("text beside a tool call"))
            else:
                assert trained.count(word) == 1, word
    assert not lost
    assert all(f"{tool['function']['name']}Schema" in spans[0][0] for tool in record.get("tools", ()))
    assert form[0] != "s" or all("systemText0z" in context for context, _ in spans)

    context, text = spans[-1]
    (prompt,) = map("".join, template.split(messages[:-1], generation_prompt=True).examples)
    if replies.THINKING_OFF not in rendered.notes:
        assert context == prompt, "training and inference share the last prompt"
        if "tool_calls" not in messages[-1]:
            thought, answer = template.format.read(text, finished=True)
            answer = any_of(real_templates.tokens(source)).sub("", answer).strip()
            # After a tool's result, DiffusionGemma's template has the model write its own header.
            if not (form[-2] == "t" and text.startswith("<|turn>model")):
                assert (thought, answer) == (messages[-1].get("reasoning_content"), messages[-1]["content"])
    rewritten = rendered.notes - {chat.SEVERAL, replies.THINKING_OFF}
    if not rewritten and (stock := stock_prompt(source, record, -1)):
        assert prompt == stock
    if set(form) <= set("sua") and "<|return|>" not in source:
        assert len(rendered.examples) == 1 or "s" in form[1:], "plain turns are not repeated"
    return rendered


def test_the_corpus_is_there():
    assert len(real_templates.NAMES) > 100


@pytest.mark.parametrize("name", real_templates.NAMES)
def test_all_that_a_conversation_holds_is_trained_once_or_is_noted(name):
    source = real_templates.source(name)
    template = ChatTemplate(source, VARIABLES, any_of(real_templates.tokens(source)))
    for form in FORMS:
        try:
            check(source, template, form)
        except Exception as error:
            error.add_note(f"in the conversation {form}")
            raise
