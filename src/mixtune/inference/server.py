"""The target that sends prompts to an OpenAI-compatible server."""

import asyncio
import contextlib
import email.utils
import json
import os
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import aiohttp

from mixtune.config.schema import Config
from mixtune.errors import JobFailed, UserError, suggest
from mixtune.inference.ledger import Result
from mixtune.inference.work import Work
from mixtune.redaction import redact

# Not OPENAI_API_KEY, which would then go to whatever URL is given.
API_KEY = "MIXTUNE_API_KEY"
_CONCURRENCY = 32
_RETRIES = 6
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 120.0
_SAVE_SECONDS = 0.5
_BAD_RECORD = (400, 413, 422)


class _Unanswered(Exception):
    """No usable answer this time. Asking again may help."""

    wait = 0.0


class _Rejected(Exception):
    """The server will never take this request."""


def check(config: Config) -> None:
    if config.task != "infer":
        raise UserError(
            "inference=server scores whatever its URL serves, not the model that this run trains. Train with "
            "task=train, serve its model/, then run task=infer inference=server on the same hydra.run.dir."
        )


def run(work: Work) -> None:
    asyncio.run(_run(work))


def completion(work: Work, position: int) -> dict[str, Any]:
    """The generation settings of one record, in OpenAI's words."""
    inference = work.config.inference
    body: dict[str, Any] = {"max_tokens": inference.max_new_tokens, "temperature": inference.temperature}
    if inference.temperature:
        body |= {"top_p": inference.top_p, "seed": work.seed(position)}
    # Some servers take only four. The output is cut at all of them afterwards.
    return body | ({"stop": inference.stop[:4]} if inference.stop else {})


def _chat_body(chat: Any) -> dict[str, Any]:
    """OpenAI has tool schemas beside the messages, and a call's arguments as text."""
    tools = chat[0].pop("tools", None)
    for turn in chat:
        for index, call in enumerate(turn.get("tool_calls", ())):
            call.setdefault("id", f"call_{index}")
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {"messages": chat, "tools": tools} if tools else {"messages": chat}


def _prompts(work: Work) -> Iterator[tuple[int, dict[str, Any]]]:
    sent_as = work.config.inference.sent_as
    for chats in work.ledger.owed(256):
        if sent_as == "messages":
            yield from ((position, _chat_body(chat)) for position, chat in chats.items())
        elif sent_as == "tokens":
            yield from ((prompt.id, {"prompt": prompt.tokens}) for prompt in work.encode(chats))
        else:
            yield from (
                (position, {"prompt": text}) for position, text in work.as_text(work.encode(chats)).items()
            )


class _Client:
    def __init__(self, work: Work, session: aiohttp.ClientSession) -> None:
        self._work = work
        self._session = session
        self._inference = work.config.inference
        url = (self._inference.url or "").rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self.url = url if url.count("/") > 2 else f"{url}/v1"

    async def _once(self, path: str, body: Any) -> Any:
        url = self.url + path
        try:
            method = "GET" if body is None else "POST"
            async with self._session.request(method, url, json=body, allow_redirects=False) as response:
                text = (await response.read()).decode(errors="replace")
        except TimeoutError:
            raise _Unanswered(f"no answer within inference.timeout={self._inference.timeout} s") from None
        except aiohttp.ClientError as error:
            raise _Unanswered(str(error) or repr(error)) from None
        said = f"HTTP {response.status}: {' '.join(redact(text).split())[:300]}"
        if response.status in (408, 429) or response.status >= 500:
            unanswered = _Unanswered(said)
            unanswered.wait = _retry_after(response.headers.get("Retry-After", "0"))
            raise unanswered
        if response.status in _BAD_RECORD and body is not None:
            raise _Rejected(said)
        if response.status != 200:
            fix = "Check inference.url, and set inference.served_model."
            raise UserError(
                f"{url} answered {said}\n" + (f"Set {API_KEY}." if response.status in (401, 403) else fix)
            )
        try:
            return self._read(json.loads(text), body)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise _Unanswered(f"not an OpenAI answer: {said}") from None

    def _read(self, answer: Any, body: Any) -> Any:
        if body is None:
            return [model["id"] for model in answer["data"]]
        (choice,) = answer["choices"]
        text = choice["message"].get("content") if "messages" in body else choice["text"]
        finish = choice.get("finish_reason")
        if finish in ("abort", "error"):
            raise _Unanswered(f"the server gave up on it (finish_reason: {finish})")
        if not text and (calls := choice.get("message", {}).get("tool_calls")):
            text = "\n".join(json.dumps(call["function"], ensure_ascii=False) for call in calls)
        if text is None or finish == "content_filter":
            raise _Rejected(f"the server gave no text (finish_reason: {finish})")
        return self._work.text_result(text, finish)

    async def ask(self, path: str, body: Any = None) -> Any:
        for attempt in range(_RETRIES if self._inference.retries is None else self._inference.retries):
            try:
                return await self._once(path, body)
            except _Unanswered as error:
                # Jitter keeps requests that failed together from returning together.
                wait = max(error.wait, _FIRST_WAIT * 2 ** min(attempt, 10) * random.uniform(0.5, 1))
                await asyncio.sleep(min(wait, _LONGEST_WAIT))
        return await self._once(path, body)

    async def model(self) -> str:
        if self._inference.served_model:
            return self._inference.served_model
        try:
            served = await self.ask("/models")
        except _Unanswered as error:
            raise JobFailed(f"cannot list the models at {self.url}: {error}. Is the server up?") from None
        if len(served) != 1:
            raise UserError(
                f"{self.url} has {len(served)} models: set inference.served_model. {suggest('', served[:20])}"
            )
        return served[0]


def _retry_after(header: str) -> float:
    with contextlib.suppress(ValueError):
        return (
            float(header)
            if header.isdigit()
            else email.utils.parsedate_to_datetime(header).timestamp() - time.time()
        )
    return 0.0


async def _run(work: Work) -> None:
    inference, ledger = work.config.inference, work.ledger
    concurrency = inference.concurrency or _CONCURRENCY
    key = os.environ.get(API_KEY, "").strip()
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=aiohttp.ClientTimeout(total=inference.timeout),
        connector=aiohttp.TCPConnector(limit=concurrency),
        trust_env=not key,  # Proxies. A .netrc entry would clash with the key.
    ) as session:
        client = _Client(work, session)
        model = await client.model()
        if ledger.counts().outputs and ledger.get("served_model") != model:
            raise UserError(
                f"{client.url} served {ledger.get('served_model')!r} for the outputs so far, and now serves "
                f"{model!r}. Serve the first again, or set a new inference.name."
            )
        ledger.set("served_model", model)
        with work.progress() as refresh:
            await _send_all(work, client, model, concurrency, refresh)


async def _send_all(
    work: Work, client: _Client, model: str, concurrency: int, refresh: Callable[[], None]
) -> None:
    path = "/chat/completions" if work.config.inference.sent_as == "messages" else "/completions"
    prompts = _prompts(work)
    results: dict[int, Result] = {}
    failures: dict[int, str] = {}
    unanswered_in_a_row = 0

    async def send() -> None:
        nonlocal unanswered_in_a_row
        for position, prompt in prompts:
            body = {"model": model, **prompt, **completion(work, position)}
            try:
                results[position] = await client.ask(path, body)
                unanswered_in_a_row = 0
            except _Rejected as error:
                results[position] = {"error": str(error)}
            except _Unanswered as error:
                failures[position] = str(error)
                unanswered_in_a_row += 1
                # The server is down, and the rest would only wait out their retries too.
                if unanswered_in_a_row >= max(concurrency, 8):
                    return

    def save() -> None:
        work.ledger.save(results)
        work.ledger.note_failures(failures)
        results.clear()
        failures.clear()
        refresh()

    senders = {asyncio.create_task(send()) for _ in range(concurrency)}
    try:
        while not all(sender.done() for sender in senders):
            ended, _ = await asyncio.wait(senders, timeout=_SAVE_SECONDS, return_when=asyncio.FIRST_EXCEPTION)
            save()
            for sender in ended:
                sender.result()
    finally:
        save()
        for sender in senders:
            sender.cancel()
        await asyncio.gather(*senders, return_exceptions=True)
