"""What each kind of container is sent, and how its answers are matched with records."""

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from mixtune.generation.native.prompts import FORMAT_VERSION, Prompt
from mixtune.inference.ledger import Result
from mixtune.inference.targets.openai_api import MALFORMED, generation, vllm_settings, with_extra
from mixtune.inference.targets.sagemaker import SageMakerInference
from mixtune.inference.work import Work

# For each record of a file, in order: its position, and what its answer must echo.
Sent = list[tuple[int, Any]]

_SPACE = re.compile(r"\s*")


class Request(NamedTuple):
    line: bytes
    sent: Sent


def _line(body: Any) -> bytes:
    # ASCII, so that no character of a prompt can be taken for the end of a line.
    return json.dumps(body, separators=(",", ":")).encode()


def requests(work: Work[SageMakerInference], prompts: list[Prompt], per_request: int) -> Iterator[Request]:
    container, extra = work.inference.container, work.inference.extra_body
    if container == "handler":
        settings = dataclasses.asdict(work.settings(remote=True))
        ordered = sorted(prompts, key=lambda prompt: len(prompt.tokens))
        for start in range(0, len(ordered), per_request):
            yield from _for_handler(ordered[start : start + per_request], settings)
    elif container == "vllm":
        for prompt in prompts:
            body = {"prompt": prompt.tokens, **generation(work, prompt.id, vllm=True)}
            yield Request(_line(with_extra(body, extra)), [(prompt.id, len(prompt.tokens))])
    else:
        for position, text in work.inputs.as_text(prompts).items():
            body = {"inputs": text, "parameters": _parameters(work, position)}
            yield Request(_line(with_extra(body, extra)), [(position, text)])


def _for_handler(prompts: list[Prompt], settings: dict[str, Any]) -> Iterator[Request]:
    sent = [{"id": prompt.id, "tokens": prompt.tokens, "choices": prompt.choices} for prompt in prompts]
    body = {"format_version": FORMAT_VERSION, "settings": settings, "prompts": sent}
    line = _line(body)
    if len(line) < 1_000_000 or len(prompts) == 1:
        yield Request(line, [(prompt.id, None) for prompt in prompts])
    else:
        yield from _for_handler(prompts[: len(prompts) // 2], settings)
        yield from _for_handler(prompts[len(prompts) // 2 :], settings)


def _parameters(work: Work[SageMakerInference], position: int) -> dict[str, Any]:
    """TGI's, which refuses a temperature of 0 and a top_p of 1. LMI takes them, and vLLM's too."""
    inference = work.inference
    parameters: dict[str, Any] = {
        "max_new_tokens": inference.max_new_tokens,
        "do_sample": inference.temperature > 0,
        "details": True,
        "return_full_text": True,  # The echo shows which prompt an answer belongs to.
    }
    if inference.temperature:
        parameters |= {"temperature": inference.temperature, "seed": work.seed_for(position)}
        if inference.top_p < 1 or inference.container == "lmi":
            parameters["top_p"] = inference.top_p
    if work.outputs.early_stops:
        parameters["stop"] = work.outputs.early_stops[:4]
    if work.outputs.schema is not None:
        parameters["grammar"] = {"type": "json", "value": work.outputs.schema}
    return parameters | (vllm_settings(work) if inference.container == "lmi" else {})


def read(work: Work[SageMakerInference], body: bytes, sent: Sent) -> tuple[dict[int, Result], dict[int, str]]:
    """The results in one output file, and for each other record of its input why there is none."""
    if work.inference.container == "handler":
        return _read_handler(work, body, {position for position, _ in sent})
    try:
        return _read_stock(work, body.decode(), sent), {}
    except MALFORMED as error:
        reason = f"its output file was not used: {error if type(error) is ValueError else repr(error)}"
        return {}, {position: reason for position, _ in sent}


def _read_handler(
    work: Work[SageMakerInference], body: bytes, sent: set[int]
) -> tuple[dict[int, Result], dict[int, str]]:
    results: dict[int, Result] = {}
    failures: dict[int, str] = {}
    missing = "its output file has no answer for it"
    for line in filter(bytes.strip, body.split(b"\n")):
        try:
            for reply in json.loads(line)["replies"]:
                if reply["id"] in sent and "failure" in reply:
                    failures[reply["id"]] = f"the handler failed on it: {reply['failure']}"
                elif reply["id"] in sent:
                    results.setdefault(reply["id"], work.result(reply))
        except MALFORMED:
            missing = f"its output file has a line that is not the handler's answer: {line[:200]!r}"
    return results, {position: failures.get(position, missing) for position in sent - results.keys()}


def _documents(text: str) -> Iterator[Any]:
    """JSON values one after another. LMI spreads one over several lines."""
    decoder, index = json.JSONDecoder(), 0
    while (index := _SPACE.match(text, index).end()) < len(text):  # type: ignore[union-attr]
        document, index = decoder.raw_decode(text, index)
        yield document


def _read_stock(work: Work[SageMakerInference], text: str, sent: Sent) -> dict[int, Result]:
    """A stock server echoes no id. Only order ties answers to records, so any doubt voids the file."""
    answers = list(_documents(text))
    if len(answers) != len(sent):
        raise ValueError(f"it has {len(answers)} answer(s) for {len(sent)} request(s)")
    echoes = [echo for _, echo in sent]
    is_vllm = work.inference.container == "vllm"
    outputs = _read_vllm(answers, echoes) if is_vllm else _read_tgi(work, answers, echoes)
    pairs = zip(sent, outputs, strict=True)
    return {position: work.outputs.from_text(*output) for (position, _), output in pairs}


def _read_vllm(answers: list[Any], lengths: list[int]) -> list[tuple[str, str | None]]:
    if len({answer["id"] for answer in answers}) < len(answers):
        raise ValueError("an answer appears twice")
    if [answer["usage"]["prompt_tokens"] for answer in answers] != lengths:
        raise ValueError("its answers count other prompt tokens than were sent, so they may be out of order")
    return [(answer["choices"][0]["text"], answer["choices"][0].get("finish_reason")) for answer in answers]


def _read_tgi(
    work: Work[SageMakerInference], answers: list[Any], prompts: list[str]
) -> list[tuple[str, str | None]]:
    answers = [answer[0] if isinstance(answer, list) else answer for answer in answers]
    texts = [answer["generated_text"] for answer in answers]
    finishes = [_finish(work, answer.get("details") or {}) for answer in answers]
    if "error" in finishes:
        raise ValueError("the server gave up on a request")
    # A server that ignores `return_full_text` echoes nothing, which leaves only the count.
    if any(text.startswith(tuple(prompts)) for text in texts):
        if not all(map(str.startswith, texts, prompts)):
            raise ValueError("its answers echo other prompts than were sent, so they are out of order")
        texts = list(map(str.removeprefix, texts, prompts))
    if work.inference.container == "tgi" and work.outputs.needs_special_tokens:
        # TGI's text never has them.
        written = ([token["id"] for token in answer["details"]["tokens"]] for answer in answers)
        texts = [work.tokenizer.decode([id for id in ids if id not in work.stop_ids]) for ids in written]
    return list(zip(texts, finishes, strict=True))


def _finish(work: Work[SageMakerInference], details: dict[str, Any]) -> str | None:
    """LMI gives vLLM's stop_reason: a stop string or id, or null for both the end token and the limit."""
    inference, reason = work.inference, details.get("finish_reason")
    if inference.container == "lmi" and reason in inference.stop:
        return "stop"
    if reason is not None:
        return reason
    limit = (inference.extra_body.get("parameters") or {}).get("max_new_tokens") or inference.max_new_tokens
    ended = any(token["id"] in work.stop_ids for token in (details.get("tokens") or [])[-1:])
    return "length" if details.get("generated_tokens", 0) >= limit and not ended else "stop"
