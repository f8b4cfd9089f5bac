"""HTTP to an OpenAI-compatible server: the key, retries, limits, and what each status means."""

import asyncio
import contextlib
import email.utils
import json
import os
import random
import time
from collections.abc import Callable
from typing import Any

import aiohttp

from mixtune import console
from mixtune.errors import JobFailed, UserError, suggest
from mixtune.inference.targets.openai_api import (
    LARGEST_REPLY,
    MALFORMED,
    Rejected,
    Unanswered,
    unsupported_field,
)
from mixtune.inference.targets.server import ServerInference
from mixtune.redaction import redact

_CONCURRENCY = 32
_RETRIES = 6
_FIRST_WAIT, _MAX_WAIT = 0.5, 120.0
_BAD_RECORD = (400, 413, 422)


class Client:
    def __init__(self, inference: ServerInference, api_key: str) -> None:
        """`api_key` names the environment variable that holds the key."""
        self._inference, self._api_key = inference, api_key
        self.concurrency = inference.concurrency or _CONCURRENCY
        url = (inference.url or "").rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self.url = url if url.count("/") > 2 else f"{url}/v1"
        self.waiting = 0  # Requests that are between two tries.
        self._told: set[str] = set()
        key = os.environ.get(api_key, "").strip()

        # As a header of the session, the key would clash with an entry in .netrc.
        async def authorize(request: aiohttp.ClientRequest, send: Any) -> aiohttp.ClientResponse:
            request.headers["Authorization"] = f"Bearer {key}"
            return await send(request)

        self.session = aiohttp.ClientSession(
            middlewares=[authorize] if key else [],
            timeout=aiohttp.ClientTimeout(total=inference.timeout),
            connector=aiohttp.TCPConnector(limit=self.concurrency),
            trust_env=True,  # Proxies.
        )

    async def _fetch(self, url: str, body: Any, **options: Any) -> tuple[aiohttp.ClientResponse, bytes]:
        method, content = "GET" if body is None else "POST", bytearray()
        try:
            request = self.session.request(method, url, json=body, allow_redirects=False, **options)
            async with request as response:
                async for block in response.content.iter_any():
                    content += block
                    if len(content) > LARGEST_REPLY:
                        raise Unanswered(
                            f"the answer passes the limit of {LARGEST_REPLY >> 20} MB", wait=None
                        )
        except TimeoutError:
            raise Unanswered(f"no answer within inference.timeout={self._inference.timeout} s") from None
        except aiohttp.ClientError as error:
            raise Unanswered(f"the connection failed: {redact(str(error) or repr(error))}") from None
        return response, bytes(content)

    async def _once(self, path: str, body: Any, read: Callable[[Any], Any], **options: Any) -> Any:
        url = self.url + path
        response, content = await self._fetch(url, body, **options)
        text, status = content.decode(errors="replace"), response.status
        if status == 200:
            with contextlib.suppress(*MALFORMED):
                return read(json.loads(text))
        said = f"HTTP {status}: {' '.join(redact(text[:10_000]).split())[:300]}"
        if status == 200:
            raise Unanswered(f"not an OpenAI answer: {said}")
        if status in (408, 429) or status >= 500:
            raise Unanswered(said, _retry_after(response.headers.get("Retry-After", "0")))
        if status in _BAD_RECORD and body is not None:
            raise Rejected(said, unsupported_field(content))
        fix = "Check inference.url, and set inference.served_model."
        fix = f"Set {self._api_key}." if status in (401, 403) else fix
        raise UserError(f"{url} answered {said}\n" + fix)

    async def ask(self, path: str, body: Any, read: Callable[[Any], Any], retry: bool = True) -> Any:
        """What `read` makes of the answer's JSON."""
        retries = _RETRIES if self._inference.retries is None else self._inference.retries
        for attempt in range(retries if retry else 0):
            try:
                return await self._once(path, body, read)
            except Unanswered as error:
                if error.wait is None:
                    raise
                # Jitter keeps requests that failed together from returning together.
                wait = max(error.wait, _FIRST_WAIT * 2 ** min(attempt, 10) * random.uniform(0.5, 1))
                wait = min(wait, _MAX_WAIT)
                self._tell(str(error), wait, retries)
            self.waiting += 1
            await asyncio.sleep(wait)
            self.waiting -= 1
        return await self._once(path, body, read)

    def _tell(self, reason: str, wait: float, retries: int) -> None:
        """Give one notice per kind of failure, so that the user knows why the progress bar stalls."""
        if (kind := reason.partition(":")[0]) not in self._told:
            self._told.add(kind)
            hint = " A lower inference.concurrency may help." if kind == "HTTP 429" else ""
            console.notice(
                f"{self.url}: {reason}\nTrying again in {wait:.1f} s, up to {retries} times a request.{hint}"
            )

    async def model(self) -> tuple[str, bool]:
        """The name of the model to ask for, and whether vLLM serves it."""

        def owners(answer: Any) -> dict[str, Any]:
            return {model["id"]: model.get("owned_by") for model in answer["data"]}

        if name := self._inference.served_model:
            served = {}
            # A server need not list its models. If it is down, the first record says so.
            with contextlib.suppress(Unanswered, UserError):
                served = await self._once("/models", None, owners, timeout=aiohttp.ClientTimeout(total=10))
            return name, "vllm" in served.values()
        try:
            served = await self.ask("/models", None, owners)
        except Unanswered as error:
            raise JobFailed(f"cannot list the models at {self.url}: {error}. Is the server up?") from None
        if len(served) != 1:
            hint = suggest("", list(served)[:20])
            raise UserError(f"{self.url} has {len(served)} models: set inference.served_model. {hint}")
        return next(iter(served)), "vllm" in served.values()


def _retry_after(header: str) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        if header.isdigit():
            return float(header)
        return email.utils.parsedate_to_datetime(header).timestamp() - time.time()
    return 0.0
