"""From a file of conversations to supervised tokens and the plan's notes, with real templates."""

import random
from functools import cache, partial
from itertools import pairwise

import pytest
import real_templates
from data_support import example, pieces, turns
from support import CHATML, write_jsonl
from transformers import AutoTokenizer

from mixtune.config.training import Model
from mixtune.data.chat.dialect import Dialect
from mixtune.data.chat.template import ChatTemplate
from mixtune.data.tokenizer import load_tokenizer
from mixtune.data.tokenizer.engines import any_of
from mixtune.errors import UserError

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 6}}}
TOOLS = [{"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}]
# Behaves as Mistral 7B v0.3's does, which trl lacks: the system text shows only while a user's message is
# last, the tools stand before the last of those, ids have nine characters, and roles must alternate.
MOVING = """{{ bos_token }}
{%- set said = namespace(count=0, asked=0) %}
{%- for m in messages if m.role in ['user', 'assistant'] and not m.tool_calls %}
  {%- if (m.role == 'user') != (said.count is even) %}{{ raise_exception('roles must alternate') }}{% endif %}
  {%- set said.count = said.count + 1 %}
{%- endfor %}
{%- for m in messages if m.role != 'system' %}
  {%- if m.role == 'user' %}
    {%- set said.asked = said.asked + 1 %}
    {%- if tools and said.asked == (said.count + 1) // 2 %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif -%}
    [INST] {{ messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' -}}
    {{ m.content }}[/INST]
  {%- elif m.tool_calls %}
    {%- if m.tool_calls[0].id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif -%}
    [TOOL_CALLS]{{ m.tool_calls[0].function | tojson }}{{ eos_token }}
  {%- elif m.role == 'tool' %}
    {%- if m.tool_call_id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif -%}
    [TOOL_RESULTS]{{ m.content }}
  {%- else %} {{ m.content }}{{ eos_token }}
  {%- endif %}
{%- endfor %}"""


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        source = {"moving": MOVING, "chatml": CHATML}.get(name) or real_templates.source(name)
        real_templates.make_tokenizer(source).save_pretrained(folder)
        return str(folder)

    return make


@pytest.fixture
def trained(prepared, model_of, tmp_path):
    """Each example as text, with the supervised parts in «», and the plan's warnings."""

    def run(name, *records, source=(), **model):
        path = write_jsonl(tmp_path / "a.jsonl", records)
        made = prepared({"path": path, **dict(source)}, model={"name": model_of(name), **model})
        decode, found = AutoTokenizer.from_pretrained(model_of(name)).decode, []
        for ids, supervised in pieces(made.train):
            edges = [0, *(at for at in range(1, len(ids)) if supervised[at] != supervised[at - 1]), len(ids)]
            parts = [decode(ids[start:end]) for start, end in pairwise(edges)]
            found.append("".join(f"«{part}»" if at % 2 else part for at, part in enumerate(parts)))
        return sorted(found, key=len), "\n".join(made.warnings)

    return run


def asked(**reply):
    return {"messages": [*turns("six times seven?"), {"role": "assistant", **reply}]}


def test_a_tool_call_with_no_content_key_is_trained(trained):
    (text,), _ = trained("qwen2_5", asked(tool_calls=[CALL]))
    assert text.endswith('«<tool_call>\n{"name": "add", "arguments": {"a": 6}}\n</tool_call><|im_end|>»\n')


def test_gpt_oss_trains_the_analysis_the_answer_and_its_end_and_does_not_stop_between(trained, model_of):
    (text,), _ = trained("gptoss", asked(content="forty-two", thinking="six sevens"))
    assert text.endswith(
        "«<|channel|>analysis<|message|>six sevens<|end|>"
        "<|start|>assistant<|channel|>final<|message|>forty-two<|return|>»"
    )
    tokenizer = load_tokenizer(Model(name=model_of("gptoss")))
    assert tokenizer.decode(tokenizer.stop_ids) == "</s><|return|><|call|>"
    generated = tokenizer.hf.encode(text.partition("«")[2].removesuffix("<|return|>»"))
    assert tokenizer.read_reply(generated) == ("six sevens", "forty-two")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", "«<think>\nsix sevens\n</think>\n\n42<|im_end|>»\n"),
        ("deepseek_r1_distill", "<think>\n«six sevens\n</think>\n\n42<｜end▁of▁sentence｜>»"),
        ("mistral_large_4", "[/INST]«[THINK]six sevens[/THINK]42</s>»"),
    ],
)
def test_reasoning_is_trained_however_it_is_spelled(trained, name, expected):
    records = [
        asked(content="42", **{key: "six sevens"}) for key in ("reasoning_content", "thinking", "reasoning")
    ]
    records += [asked(content="<think>six sevens</think>\n42")]
    records += [
        asked(content=[{"type": "thinking", "thinking": "six sevens"}, {"type": "text", "text": "42"}])
    ]
    found, _ = trained(name, *records)
    assert len(found) == 5 and all(text.endswith(expected) for text in found)


def test_a_template_without_reasoning_gets_it_in_think_tags_and_the_plan_says_so(trained):
    (text,), notes = trained("llama3", asked(content="42", thinking="six sevens"))
    assert text.endswith("«<think>\nsix sevens\n</think>\n\n42<|eot_id|>»")
    assert "1 record(s) have reasoning that the chat template does not render" in notes


def test_reasoning_that_later_turns_would_strip_gets_its_own_example_on_one_side_of_the_holdout(
    trained, prepared, model_of, tmp_path
):
    records = [
        {"messages": turns(f"q{n}", "<think>first</think>a", "r", "<think>second</think>b")} for n in range(9)
    ]
    (first, second), notes = trained("qwen3", records[0])
    assert first.endswith("«<think>\nfirst\n</think>\n\na<|im_end|>»\n")
    assert second.endswith(
        "assistant\na<|im_end|>\n<|im_start|>user\nr<|im_end|>\n<|im_start|>assistant\n«<think>\nsecond\n</think>\n\nb<|im_end|>»\n"
    )
    assert "1 record(s) give several examples" in notes
    made = prepared(
        {"path": write_jsonl(tmp_path / "b.jsonl", records), "holdout": 5}, model={"name": model_of("qwen3")}
    )
    assert (made.examples, made.holdout_examples) == (12, 6)


def test_system_text_that_the_template_shows_only_at_inference_is_trained_with_too(trained, model_of):
    messages = turns("Be brief", "q1", "a1", "q2", "a2", first="system")
    found, _ = trained("moving", {"messages": messages})
    stock, ours = (
        AutoTokenizer.from_pretrained(model_of("moving")),
        load_tokenizer(Model(name=model_of("moving"))),
    )
    assert "Be brief" not in stock.apply_chat_template(messages, tokenize=False)
    for text, count in zip(found, (2, 4), strict=True):
        prompt = stock.apply_chat_template(messages[:count], tokenize=False, add_generation_prompt=True)
        assert "Be brief" in prompt and text == f"{prompt}« {messages[count]['content']}</s>»"
        assert ours.encode_prompts([messages[:count]]) == [stock.encode(prompt)]


@pytest.mark.parametrize("answer", [[], [{"role": "assistant", "content": "six"}]])
@pytest.mark.parametrize("id", [None, "call_0123456789abcdef"])
def test_a_tool_call_before_a_later_user_turn_is_accepted(trained, answer, id):
    messages = asked(tool_calls=[CALL | {"id": id}])["messages"] + [
        {"role": "tool", "content": "6", "tool_call_id": id}
    ]
    (first, second), _ = trained(
        "moving", {"messages": messages + answer + turns("and?", "done"), "tools": TOOLS}
    )
    assert first.startswith("<s>[AVAILABLE_TOOLS]") and '«[TOOL_CALLS]{"name": "add"' in first
    assert ("« six</s>»" in first) == bool(answer)
    assert second.count("«") == 1 and second.endswith("[INST] and?[/INST]« done</s>»")


def test_template_arguments_shape_training_and_prompts_and_travel_with_the_model(trained, model_of, tmp_path):
    arguments = {"enable_thinking": False}
    assert trained("qwen3", asked(content="42"))[0][0].endswith("«<think>\n\n</think>\n\n42<|im_end|>»\n")
    (text,), _ = trained("qwen3", asked(content="42"), chat_template_args=arguments)
    assert text.endswith("<think>\n\n</think>\n\n«42<|im_end|>»\n")
    ours, base = (
        load_tokenizer(Model(name=model_of("qwen3"), chat_template_args=each)) for each in (arguments, {})
    )
    ours.save(tmp_path / "model")
    saved, options = (
        AutoTokenizer.from_pretrained(tmp_path / "model"),
        {"add_generation_prompt": True, "return_dict": False},
    )
    off, on = (
        base.hf.apply_chat_template(turns("q"), enable_thinking=flag, **options) for flag in (False, True)
    )
    assert off != on
    assert [saved.apply_chat_template(turns("q"), **options)] == ours.encode_prompts([turns("q")]) == [off]
    assert saved.apply_chat_template(turns("q"), enable_thinking=True, **options) == on
    again = load_tokenizer(Model(name=str(tmp_path / "model"), chat_template_args={"enable_thinking": True}))
    assert again.encode_prompts([turns("q")]) == [on]
    assert base.read_reply(base.hf.encode("<think>\n\n</think>\n\n42")) == (None, "42")
    _, notes = trained("qwen3", asked(content="42", thinking="hm"), chat_template_args=arguments)
    assert "turns thinking off" in notes


def test_a_template_argument_stays_text_and_one_with_no_effect_is_refused(model_of):
    identity = 'I\'m "{{ 7*7 }}" %} \\ é\n😀'
    tokenizer = load_tokenizer(
        Model(name=model_of("gptoss"), chat_template_args={"model_identity": identity})
    )
    assert identity in tokenizer.decode(tokenizer.encode_prompts([turns("q")])[0])
    for name, message in (
        ("enable_thinkng", "Did you mean 'enable_thinking'"),
        ("messages", "mixtune supplies it"),
    ):
        with pytest.raises(UserError, match=message):
            load_tokenizer(Model(name=model_of("qwen3"), chat_template_args={name: False}))


def test_output_that_never_closes_the_prompt_s_reasoning_is_an_answer_only_if_it_finished(model_of):
    tokenizer = load_tokenizer(Model(name=model_of("deepseek_r1_distill")))
    ids = tokenizer.hf.encode("42")
    assert [tokenizer.read_reply(ids, finished=flag) for flag in (True, False)] == [(None, "42"), ("42", "")]


@pytest.mark.parametrize(
    ("record", "note"),
    [
        (asked(content="a") | {"images": ["cat.png"]}, "have 'images'"),
        (asked(content="a") | {"reasoning": "because"}, "have 'reasoning' beside the reply"),
        (asked(content="a", tool_plan="first this"), "not read: tool_plan"),
        (
            asked(content="a") | {"response": "the real one", "answer": "a"},
            "have 'response', which their shape",
        ),
        ({"prompt": "q", "completion": turns("q", "a")[1:], "context": "c"}, "have 'context'"),
        (asked(content="a") | {"kto_tag": False}, "filter.kto_tag=true"),
        (asked(content="a") | {"label": False}, "filter.label=true"),
        (asked(content="a") | {"chosen": "b", "rejected": "c"}, "'chosen' or 'rejected'"),
        (asked(content="a", weight=0.5), "weight other than 0 or 1"),
        (
            asked(content="Let me see.", tool_calls=[CALL]),
            "text beside a tool call that the chat template leaves out",
        ),
        (asked(tool_calls=[CALL, CALL]), "made one after another"),
        ({"messages": turns("S", "q", "a", first="system"), "system": "T"}, "another system message"),
    ],
)
def test_what_is_not_trained_as_given_is_counted_and_named(trained, record, note):
    for _ in ("built", "cached"):
        _, notes = trained("llama3_1", record, asked(content="plain"), record)
        assert notes.startswith("2 record(s)") and note in notes and "\n" not in notes


def test_preference_data_with_no_other_reply_is_refused_by_name(trained):
    with pytest.raises(UserError, match="1 no reply but 'chosen'"):
        trained("chatml", {"messages": turns("q"), "chosen": "a", "rejected": "b"})


def test_an_enormous_conversation_is_refused_before_its_replies_are_sought(trained):
    replies = [{"role": "assistant", "content": "yes"}] * 9_999
    with pytest.raises(UserError, match="line 1 has 10,000 messages"):
        trained("chatml", {"messages": turns("q") + replies})


def test_public_preference_data_is_not_trained_on_without_a_word(prepared, shared_data, tiny_model):
    prepared = partial(prepared, model={"name": str(tiny_model)})
    (warning,) = [
        each
        for each in prepared({"path": next(shared_data.rglob("preferences_sharegpt.json"))}).warnings
        if "chosen" in each
    ]
    assert "have 'chosen' or 'rejected', which are not trained" in warning
    labelled = {"path": next(shared_data.rglob("chat_messages.json"))}
    long = {"seq_len": 65536}
    assert any(
        each.startswith("150 record(s) have label: false")
        and "mixture.sources.data.filter.label=true" in each
        for each in prepared(labelled, train=long).warnings
    )
    wanted = prepared(labelled | {"filter": {"label": True}}, train=long)
    assert wanted.dropped == {"filtered out": 150} and not any("label" in each for each in wanted.warnings)


@pytest.mark.parametrize(
    "name", ["qwen3", "gptoss", "deepseek_r1_distill", "gemma3", "glm4_7", "olmo3_think", "llama3_1"]
)
def test_the_shortcut_for_repeated_forms_changes_nothing(name, monkeypatch):
    source, chance = real_templates.source(name), random.Random(0)
    quick, slow = (
        ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"}, any_of(real_templates.tokens(source)))
        for _ in range(2)
    )
    monkeypatch.setattr(slow, "_layout", lambda *_: None)
    texts = [
        "yes",
        " padded ",
        "two\n\nlines\n",
        "{0} {x}",
        "中文",
        "\nafter",
    ]
    for _ in range(60):
        messages = turns(*chance.choices(texts, k=chance.choice([3, 5])), first="system")[
            chance.randint(0, 1) :
        ]
        for message in messages[-1::-2]:
            if message["role"] == "assistant":
                message |= chance.choice([{}, {}, {"thinking": chance.choice(texts)}])
        messages = example({"messages": messages})
        assert quick.split(messages) == slow.split(messages)
        assert len({"".join(each.split(messages[:-1], True).examples[0]) for each in (quick, slow)}) == 1
    assert any(quick._layouts.values())


def long_chat(exchanges, draw):
    messages = [{"role": "system", "content": "Be brief."}]
    for at in range(exchanges):
        messages += turns(f"question {at}", f"answer {at}")
        if draw.random() < 0.1:
            messages[-1:-1] = [
                {"role": "assistant", "content": "", "tool_calls": [CALL]},
                {"role": "tool", "content": "6"},
            ]
        if draw.random() < 0.1 and at < exchanges - 1:
            messages[-1]["weight"] = 0
    return messages


@pytest.mark.parametrize("name", ["chatml", "moving", "qwen2_5", "qwen3", "llama3_1", "gptoss"])
@pytest.mark.parametrize("asks", [False, True])
def test_a_long_conversation_in_stretches_is_what_it_is_whole(model_of, monkeypatch, name, asks):
    tokenizer = load_tokenizer(Model(model_of(name)))
    messages = long_chat(12, random.Random(1))[: -1 if asks else None]
    whole = tokenizer.split(messages, False, asks)
    monkeypatch.setattr("mixtune.data.chat.template._STRETCH", 2)
    assert tokenizer.split(messages, False, asks) == whole


def test_the_work_on_a_conversation_grows_with_its_length_alone(model_of, monkeypatch):
    tokenizer, rendered, render = load_tokenizer(Model(model_of("qwen2_5"))), [], Dialect.render
    monkeypatch.setattr(
        Dialect,
        "render",
        lambda self, messages, *more: rendered.append(len(messages)) or render(self, messages, *more),
    )
    work = []
    for exchanges in (100, 400):
        rendered.clear()
        tokenizer.split(long_chat(exchanges, random.Random(0)), False)
        work.append(sum(rendered))
    assert work[1] < 5 * work[0]
