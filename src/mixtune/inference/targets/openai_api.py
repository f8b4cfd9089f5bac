"""OpenAI's request bodies and answers, as compatible servers speak them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from mixtune.config import keys
from mixtune.inference.ledger import Chat, Result
from mixtune.inference.work import Work

# Bytes of one answer. A hundred thousand tokens of text take less than a tenth of it.
LARGEST_REPLY = 8 * 2**20
# What reading JSON of the wrong shape can raise.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


class Unanswered(Exception):
    """No usable answer this time. Asking again may help, after `wait` seconds; None if not in this job."""

    def __init__(self, reason: str, wait: float | None = 0.0) -> None:
        super().__init__(reason)
        self.wait = wait


class Rejected(Exception):
    """The server will never take this request. `field` is the one that it says it does not support."""

    def __init__(self, reason: str, field: str | None = None) -> None:
        super().__init__(reason)
        self.field = field


def generation(work: Work[Any], position: int, vllm: bool) -> dict[str, Any]:
    """The generation settings of one record."""
    inference = work.inference
    body: dict[str, Any] = {"max_tokens": inference.max_new_tokens, "temperature": inference.temperature}
    if inference.temperature:
        body |= {"top_p": inference.top_p, "seed": work.seed_for(position)}
    if work.outputs.early_stops:
        # Some servers take only four. The output is cut at all of them afterwards.
        body["stop"] = work.outputs.early_stops[:4]
    if (schema := work.outputs.schema) is not None:
        if vllm or inference.sent_as == "messages":
            named = {"name": "output", "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        else:  # OpenAI's completions take none. This is llama.cpp's field.
            body["json_schema"] = schema
    return body | (vllm_settings(work) if vllm else {})


def vllm_settings(work: Work[Any]) -> dict[str, Any]:
    """Make vLLM decode as the local engine does. Other servers refuse these fields."""
    # vLLM takes each one that a request leaves out from the model's generation_config.json.
    body: dict[str, Any] = {"repetition_penalty": 1.0, "top_k": -1, "min_p": 0.0}
    if work.outputs.needs_special_tokens:
        body |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    return body | ({"stop_token_ids": work.stop_ids} if work.local_model else {})


def with_extra(body: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    """`body` under `inference.extra_body`, where null removes a field."""
    if extra.get("max_completion_tokens") is not None:
        extra = {"max_tokens": None} | extra
    return _without_nulls(keys.merge(body, extra), extra)


def _without_nulls(body: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    # Only among our own settings: a null deep inside a schema is a value.
    kept = {name: value for name, value in body.items() if extra.get(name, True) is not None}
    if isinstance(extra.get("parameters"), dict):
        kept["parameters"] = _without_nulls(kept["parameters"], extra["parameters"])
    return kept


def prompts(work: Work[Any], chats: Mapping[int, Chat], vllm: bool) -> Iterator[tuple[int, dict[str, Any]]]:
    """The part of each record's body that holds its prompt."""
    sent_as, variables = work.inference.sent_as, work.model.chat_template_args
    if sent_as == "messages":
        template = {"chat_template_kwargs": variables} if variables else {}
        yield from ((position, _messages(chat, vllm) | template) for position, chat in chats.items())
    elif sent_as == "tokens":
        yield from ((prompt.id, {"prompt": prompt.tokens}) for prompt in work.inputs.encode(chats))
    elif work.local_model is None:  # Rendered prompts, for a GGUF file.
        yield from ((position, {"prompt": text}) for position, text in chats.items())
    else:
        texts = work.inputs.as_text(work.inputs.encode(chats))
        yield from ((position, {"prompt": text}) for position, text in texts.items())


def _messages(chat: Any, vllm: bool) -> dict[str, Any]:
    """OpenAI has tool schemas beside the messages, arguments as text, and ids that tie results to calls."""
    tools = chat[0].pop("tools", None)
    waiting: list[dict[str, Any]] = []
    calls = []
    for turn in chat:
        if turn["role"] == "assistant":
            waiting = list(turn.get("tool_calls", ()))
            for call in waiting:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
                calls.append(call)
            if vllm and "reasoning_content" in turn:
                turn["reasoning"] = turn["reasoning_content"]  # Its versions read one name or the other.
        elif turn["role"] == "tool" and waiting:
            call = _answered_call(turn, waiting)
            waiting = [other for other in waiting if other is not call]
            # Mistral's templates take only ids of nine letters and digits.
            made_up = f"call{len(calls) - len(waiting):05d}"
            turn.setdefault("tool_call_id", call.setdefault("id", turn.get("tool_call_id", made_up)))
    for index, call in enumerate(calls):
        call.setdefault("id", f"open{index:05d}")
    return {"messages": chat, "tools": tools} if tools else {"messages": chat}


def _answered_call(result: dict[str, Any], calls: list[dict[str, Any]]) -> dict[str, Any]:
    """By its id, else by its function's name, else the first."""
    by_id = (call for call in calls if "id" in call and call["id"] == result.get("tool_call_id"))
    by_name = (call for call in calls if call["function"]["name"] == result.get("name"))
    return next(by_id, None) or next(by_name, calls[0])


def read_result(work: Work[Any], answer: Any) -> Result:
    (choice,) = answer["choices"]
    finish, message = choice.get("finish_reason"), choice.get("message")
    if finish in ("abort", "error"):
        raise Unanswered(f"the server gave up on it (finish_reason: {finish})")
    text, reasoning = choice["text"] if message is None else message.get("content"), None
    if message is not None:
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        if not text and (calls := message.get("tool_calls")):
            text = "\n".join(json.dumps(call["function"], ensure_ascii=False) for call in calls)
    # A model that spends all its tokens on reasoning has no content yet.
    if text is None and (finish == "length" or reasoning):
        text = ""
    if text is None or finish == "content_filter":
        raise Rejected(f"the server gave no text (finish_reason: {finish})")
    if "error" in (result := work.outputs.from_text(text, finish, reasoning)):
        raise Rejected(f"{result['error']} The server may not enforce schemas.")
    return result


def unsupported_field(error: bytes) -> str | None:
    """The field that an error of OpenAI's names as one that the model does not take."""
    try:
        details = json.loads(error)["error"]
        if details["code"] in ("unsupported_parameter", "unsupported_value", "unknown_parameter"):
            return details["param"] if details["param"].isidentifier() else None
    except MALFORMED:
        pass
    return None
