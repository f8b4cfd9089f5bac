import itertools
import socket
import sys
import threading
import time
import urllib.request

import forked
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from transformers import AutoTokenizer

from mixtune.errors import JobFailed, UserError
from mixtune.inference.targets.server import client


def texts(scoring):
    return [record["text"] for record in scoring.records]


def test_transformers_serve_gives_what_stock_generate_does(scoring, model_with_start_token):
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    model, url = str(model_with_start_token), f"http://127.0.0.1:{port}"
    command = ["serve", model, "--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    with forked.popen([sys.executable, "-m", "transformers.cli.transformers", *command]) as process:
        try:
            while process.poll() is None:
                try:
                    urllib.request.urlopen(f"{url}/health").close()
                    break
                except OSError:
                    time.sleep(0.1)
            assert process.poll() is None
            for send in ("messages", "text"):
                scoring(kind="server", url=url, served_model=model, model=model, send=send, name=send)
                assert scoring.outputs(send) == scoring.stock(model)
        finally:
            process.kill()


def test_requests_run_side_by_side_and_come_back_in_order(scoring, endpoint):
    together = threading.Barrier(6, timeout=30)
    endpoint.script = lambda prompt, attempt: (together.wait() and None) or None
    scoring(**endpoint.settings, concurrency=6, retries=0)
    assert scoring.outputs() == texts(scoring)
    assert scoring.folder.summary()["inference"]["predictions"]["model"].startswith(
        "echo at http://127.0.0.1"
    )


@pytest.mark.parametrize(
    "trouble",
    [(429, {}), (500, {}), (503, b"<html>"), (200, b'{"choi'), (200, {"choices": []}), "hang up"],
    ids=str,
)
def test_passing_trouble_is_retried(scoring, endpoint, trouble):
    endpoint.script = lambda prompt, attempt: trouble if attempt <= 2 else None
    scoring(**endpoint.settings)
    assert scoring.outputs() == texts(scoring) and set(endpoint.attempts.values()) == {3}


def test_waits_grow_and_honour_retry_after(scoring, endpoint, monkeypatch):
    waits, sleep = [], client.asyncio.sleep
    monkeypatch.setattr(client.asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    answers = [(500, {})] * 3 + [(429, {}, [("Retry-After", "7")]), None]
    endpoint.script = lambda prompt, attempt: answers[attempt - 1]
    scoring.write(scoring.records[:1])
    scoring(**endpoint.settings)
    waits = [wait for wait in waits if wait]
    assert waits[0] <= waits[1] <= waits[2] < 1 and waits[3] == 7


def test_a_request_that_times_out_stays_owed_and_a_rerun_sends_only_it(scoring, endpoint):
    slow, release = texts(scoring)[6], threading.Event()
    endpoint.script = lambda prompt, attempt: "hang up" if prompt == slow and release.wait(30) else None
    with pytest.raises(JobFailed, match=r"(?s)1 of 12 records got no result.*'r6'.*inference.timeout"):
        scoring(**endpoint.settings, timeout=2, retries=0)
    release.set()
    endpoint.script = lambda prompt, attempt: None
    endpoint.models = ["another"]
    with pytest.raises(UserError, match="now serves 'another'"):
        scoring(**endpoint.settings)
    endpoint.models = ["echo"]
    scoring(**endpoint.settings)
    assert scoring.outputs() == texts(scoring) and len(endpoint.requests) == 13


def test_a_rejected_record_is_an_error_and_is_not_retried(scoring, endpoint):
    bad = texts(scoring)[6]
    endpoint.script = lambda prompt, attempt: (400, {"error": "too long"}) if prompt == bad else None
    for _ in range(2):
        with pytest.raises(JobFailed, match="1 of 12 records ended in an error"):
            scoring(**endpoint.settings)
    assert "too long" in scoring.lines()[6]["error"] and len(endpoint.requests) == 12
    endpoint.script = lambda prompt, attempt: None
    scoring(**endpoint.settings, retry_errors=True)
    assert scoring.outputs() == texts(scoring) and len(endpoint.requests) == 13


def test_a_server_that_is_down_ends_the_job_early(scoring, endpoint):
    scoring.write([{"key": index, "text": str(index), "label": 0} for index in range(500)])
    endpoint.script = lambda prompt, attempt: (502, {})
    with pytest.raises(JobFailed, match=r"(?s)500 of 500.*HTTP 502"):
        scoring(**endpoint.settings, retries=1, concurrency=4)
    assert len(endpoint.requests) < 30


def test_the_key_comes_from_the_environment_and_reaches_no_file(scoring, endpoint, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-another-host")
    endpoint.script = lambda prompt, attempt: (401, {})
    with pytest.raises(UserError, match="Set MIXTUNE_API_KEY"):
        scoring(**endpoint.settings, concurrency=1)
    monkeypatch.setenv("MIXTUNE_API_KEY", "a-dummy-key-for-tests")
    endpoint.script = lambda prompt, attempt: (400, {"error": "a-dummy-key-for-tests may not do that"})
    with pytest.raises(JobFailed):
        scoring(**endpoint.settings)
    assert [key for _, key in endpoint.requests[:2]] == [None, "Bearer a-dummy-key-for-tests"]
    assert not any(b"a-dummy-key" in path.read_bytes() for path in scoring.folder.path.rglob("*.*"))


def test_one_of_several_models_must_be_named(scoring, endpoint):
    endpoint.models = ["small", "large"]
    with pytest.raises(UserError, match=r"inference\.served_model.*small, large"):
        scoring(**endpoint.settings)
    scoring(**endpoint.settings, served_model="large", stop=["number"])
    assert {body["model"] for body, _ in endpoint.requests} == {"large"}
    assert scoring.outputs() == [text.partition("number")[0] for text in texts(scoring)]


@pytest.mark.parametrize("send", ["tokens", "text"])
def test_the_server_gets_trainings_tokens_with_one_start_token(
    scoring, endpoint, model_with_start_token, send
):
    scoring(**endpoint.settings, send=send, model=str(model_with_start_token), concurrency=1)
    tokenizer = AutoTokenizer.from_pretrained(model_with_start_token)
    prompts = [body["prompt"] for body, _ in endpoint.requests]
    got = tokenizer(prompts)["input_ids"] if send == "text" else prompts
    assert got == tokenizer.apply_chat_template(scoring.chats(), add_generation_prompt=True)["input_ids"]
    assert all(ids.count(0) == 1 for ids in got)


def numbered(scoring, count):
    scoring.write([{"key": index, "text": str(index), "label": 0} for index in range(count)])


def pending(scoring):
    return [line["id"] for line in scoring.lines() if line.get("owed")]


def test_records_that_always_fail_go_last_and_hold_up_no_other(scoring, endpoint):
    numbered(scoring, 300)
    poison = set(range(0, 300, 5))
    endpoint.script = lambda prompt, attempt: (
        (500, {}) if int(prompt) in poison or int(prompt) > 120 else None
    )
    with pytest.raises(JobFailed):
        scoring(**endpoint.settings, retries=0, concurrency=4)
    tried = set(map(int, endpoint.attempts))
    assert len(tried) < 160
    endpoint.requests.clear()
    endpoint.script = lambda prompt, attempt: (500, {}) if int(prompt) in poison else None
    with pytest.raises(JobFailed, match="60 of 300 records got no result"):
        scoring(**endpoint.settings, retries=0, concurrency=1)
    assert pending(scoring) == sorted(poison)
    again = [int(body["messages"][-1]["content"]) in tried for body, _ in endpoint.requests]
    assert again == sorted(again) and any(again)


@pytest.mark.parametrize("status", [400, 500])
def test_a_block_of_bad_records_is_not_taken_for_a_bad_server(scoring, endpoint, status):
    numbered(scoring, 200)
    endpoint.script = lambda prompt, attempt: (status, {"error": "no"}) if int(prompt) < 40 else None
    with pytest.raises(JobFailed, match="40 of 200 records"):
        scoring(**endpoint.settings, retries=0, concurrency=16)
    assert scoring.outputs() == [None] * 40 + texts(scoring)[40:]


def test_a_server_that_rejects_everything_ends_the_job_and_costs_no_record(scoring, endpoint, capsys):
    numbered(scoring, 200)
    endpoint.script = lambda prompt, attempt: (400, {"error": "no credit"}) if int(prompt) >= 5 else None
    with pytest.raises(JobFailed, match=r"(?s)195 of 200 records got no result.*no credit"):
        scoring(**endpoint.settings, concurrency=1)
    assert len(endpoint.requests) == 5 + 8 + 4 and "inference.extra_body" in capsys.readouterr().err
    assert scoring(**endpoint.settings, max_errors=195)["predictions/errors"] == 195


def test_a_server_that_only_throttles_gets_one_notice_at_once(scoring, endpoint, capsys, monkeypatch):
    printed, sleep = [], client.asyncio.sleep
    monkeypatch.setattr(
        client.asyncio,
        "sleep",
        lambda seconds: printed.append(seconds and capsys.readouterr().err) or sleep(0),
    )
    endpoint.script = lambda prompt, attempt: (429, {"error": "slow down"}, [("Retry-After", "120")])
    with pytest.raises(JobFailed):
        scoring(**endpoint.settings, retries=2)
    first, *later = [text for text in printed if text != 0]
    assert "HTTP 429" in first and "slow down" in first and "in 120.0 s" in first
    assert "HTTP 429" not in "".join(later)


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (lambda: b"[" * 100_000, "not an OpenAI answer"),
        (lambda: itertools.repeat(b" " * 65536), "limit of 8 MB"),
    ],
    ids=["deep", "endless"],
)
def test_a_reply_past_the_limits_leaves_its_record_owed(scoring, endpoint, reply, reason):
    endpoint.script = lambda prompt, attempt: (200, reply()) if prompt == texts(scoring)[6] else None
    with pytest.raises(JobFailed, match=f"(?s)1 of 12 records got no result.*{reason}"):
        scoring(**endpoint.settings, retries=1)
    assert pending(scoring) == ["r6"]


def as_openai_reasoning_model(body):
    def refuse(code, field, message):
        return 400, {
            "error": {"message": message, "type": "invalid_request_error", "param": field, "code": code}
        }

    for field in body.keys() - CompletionCreateParamsNonStreaming.__annotations__.keys():
        return refuse("unknown_parameter", field, f"Unknown parameter: '{field}'.")
    if "max_tokens" in body:
        message = "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
        return refuse("unsupported_parameter", "max_tokens", message)
    if body.get("temperature", 1) != 1:
        return refuse("unsupported_value", "temperature", "Only the default (1) value is supported.")


def test_openais_reasoning_models_get_a_body_that_they_take(scoring, endpoint):
    endpoint.check = as_openai_reasoning_model
    with pytest.raises(UserError, match=r"inference\.extra_body\.temperature=null"):
        scoring(**endpoint.settings, concurrency=1)
    assert len(endpoint.requests) == 2
    scoring(**endpoint.settings, extra_body={"temperature": None})
    assert scoring.outputs() == texts(scoring) and endpoint.requests[-1][0]["max_completion_tokens"] == 6
    with pytest.raises(UserError, match=r"inference\.extra_body: was"):
        scoring(**endpoint.settings)

    endpoint.requests.clear()
    extra = {"temperature": None, "max_completion_tokens": 900, "metadata": {"a": None}}
    scoring(**endpoint.settings, name="long", extra_body=extra)
    sent = [
        {name: body[name] for name in body.keys() - {"model", "messages"}} for body, _ in endpoint.requests
    ]
    assert sent == [{"max_completion_tokens": 900, "metadata": {"a": None}}] * 12


@pytest.mark.parametrize("served_model", [None, "echo"])
def test_vllm_is_left_no_setting_to_take_from_the_model(scoring, endpoint, served_model):
    endpoint.owner = "vllm"
    data = {"special_tokens": "control"}
    scoring(**endpoint.settings, served_model=served_model, send="tokens", temperature=0.5, data=data)
    neutral = {"repetition_penalty": 1, "temperature": 0.5, "top_p": 1, "top_k": -1, "min_p": 0}
    expected = neutral | {"skip_special_tokens": False, "stop_token_ids": [2]}
    assert all(body.items() >= expected.items() for body, _ in endpoint.requests)


def test_each_tool_result_names_its_call(scoring, endpoint):
    def calls(*named):
        return {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"arguments": {}, **call} for call in named],
        }

    def result(text, **fields):
        return {"role": "tool", "content": text, **fields}

    turns = [{"role": "user", "content": "go"}, calls({"name": "a"}, {"name": "b"})]
    turns += [result("b", name="b"), result("a"), calls({"name": "c", "id": "mine"}, {"name": "d"})]
    turns += [result("c"), result("d", tool_call_id="theirs"), calls({"name": "e"}), result("e")]
    scoring.write([{"key": 0, "label": 0, "messages": turns}])
    scoring(**endpoint.settings, data={"prompt": None})
    messages = endpoint.requests[0][0]["messages"]
    called = {
        call["id"]: call["function"]["name"] for turn in messages for call in turn.get("tool_calls", ())
    }
    assert {turn["tool_call_id"]: turn["content"] for turn in messages if turn["role"] == "tool"} == called
    assert len(called) == 5 and (called["mine"], called["theirs"]) == ("c", "d")


def test_no_content_at_the_limit_is_an_unfinished_output(scoring, endpoint):
    choice = {"message": {"content": None}, "finish_reason": "length"}
    endpoint.script = lambda prompt, attempt: (200, {"choices": [choice]})
    assert scoring(**endpoint.settings)["predictions/errors"] == 0
    assert all(line["output"] == "" and line["unfinished"] for line in scoring.lines())


def test_a_key_goes_through_the_proxy_and_wins_over_netrc(scoring, endpoint, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password other\n")
    for name in ("no_proxy", "NO_PROXY", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", endpoint.settings["url"])
    monkeypatch.setenv("MIXTUNE_API_KEY", "a-dummy-key-for-tests")
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        scoring(kind="server", url=f"http://127.0.0.1:{refusing.getsockname()[1]}", retries=0)
    assert [key for _, key in endpoint.requests] == ["Bearer a-dummy-key-for-tests"] * 12


def test_template_variables_reach_the_server_and_belong_to_the_job(scoring, endpoint):
    model = {"name": "unused/default", "chat_template_args": {"enable_thinking": False}}
    scoring(**endpoint.settings, top={"model": model})
    assert all(body["chat_template_kwargs"] == {"enable_thinking": False} for body, _ in endpoint.requests)
    with pytest.raises(UserError, match=r"model\.chat_template_args\.enable_thinking: was False"):
        scoring(**endpoint.settings)


@pytest.mark.parametrize(
    "message",
    [
        {"content": "\n\nPositive", "reasoning_content": "\nNegative?\n"},
        {"content": "Positive", "reasoning": "Negative?", "reasoning_content": None},
        {"content": "<think>\nNegative?\n</think>\n\nPositive"},
        {"content": "Negative?\n</think>\n\nPositive"},
        {"content": "[THINK]Negative?[/THINK]Positive"},
    ],
    ids=str,
)
def test_reasoning_is_a_field_of_its_own_however_a_server_sends_it(scoring, endpoint, message):
    endpoint.script = lambda prompt, attempt: (200, {"choices": [{"message": message}]})
    assert scoring(**endpoint.settings)["predictions/accuracy"] == 0.5
    assert {(line["reasoning"], line["output"]) for line in scoring.lines()} == {("Negative?", "Positive")}


def test_a_stop_string_does_not_end_a_servers_reasoning(scoring, endpoint):
    def reply(body):
        text = "<think>\nNegative?\n</think>\n\nPositive\nNegative"
        text = text.partition(body["stop"][0])[0] if "stop" in body else text
        return 200, {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}

    endpoint.check = reply
    scoring(**endpoint.settings, stop=["\n"], concurrency=1)
    assert scoring.outputs() == ["Positive"] * 12 and len(endpoint.requests) == 13


def test_a_server_that_ignores_the_schema_is_found_out(scoring, endpoint):
    with pytest.raises(JobFailed, match="may not enforce schemas"):
        scoring(**endpoint.settings, json_schema=scoring.schema({"type": "object"}))
    assert not any(scoring.outputs())
    body, _ = endpoint.requests[0]
    assert body["response_format"]["json_schema"]["schema"] == {"type": "object"}


def test_each_sample_has_a_seed_of_its_own(scoring, endpoint):
    scoring(**endpoint.settings, samples=3, temperature=0.7)
    assert [line["outputs"] for line in scoring.lines()] == [[text] * 3 for text in texts(scoring)]
    assert len({body["seed"] for body, _ in endpoint.requests}) == 36
