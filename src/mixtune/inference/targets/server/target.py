"""The target that sends prompts to an OpenAI-compatible server."""

import asyncio
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from mixtune import console
from mixtune.config.training import Model
from mixtune.errors import UserError
from mixtune.inference.ledger import Chat, Result
from mixtune.inference.targets import openai_api
from mixtune.inference.targets.openai_api import Rejected, Unanswered
from mixtune.inference.targets.server import ServerInference
from mixtune.inference.targets.server.client import Client
from mixtune.inference.work import Work

_SAVE_SECONDS = 0.5
# Records in a row without an output, after which the fault may be the server's and not theirs.
_STREAK = 8
_LIMITS = {"max_tokens", "max_completion_tokens"}

Requests = Iterator[tuple[int, dict[str, Any]]]


def check(inference: ServerInference, model: Model, trains: bool) -> None:
    if trains:
        raise UserError(
            "inference=server scores whatever its URL serves, not the model that this run trains. Train with "
            "task=train, serve its model/, then run task=infer inference=server on the same hydra.run.dir."
        )


def run(work: Work[ServerInference]) -> None:
    asyncio.run(_run(work))


async def _run(work: Work[ServerInference]) -> None:
    client, ledger = Client(work.inference, work.api_key), work.ledger
    async with client.session:
        model, vllm = await client.model()
        if ledger.counts().outputs and ledger.get("served_model") != model:
            raise UserError(
                f"{client.url} served {ledger.get('served_model')!r} for the outputs so far, and now serves "
                f"{model!r}. Serve the first again, or set a new inference.name."
            )
        ledger.set("served_model", model)
        if not vllm and work.outputs.loses_reasoning_marks:
            console.notice(
                "this model marks its reasoning with special tokens, which most servers remove from the "
                "text. It would then be scored with the answer. If so, set inference.send=messages."
            )
        with work.progress() as refresh:
            await _Sender(work, client, model, vllm, refresh).send_all()


class _Sender:
    def __init__(
        self,
        work: Work[ServerInference],
        client: Client,
        model: str,
        vllm: bool,
        refresh: Callable[[str], None],
    ) -> None:
        self._work, self._ledger, self._inference = work, work.ledger, work.inference
        self._client, self._model, self._vllm = client, model, vllm
        self._refresh = refresh
        self._results: dict[int, Result] = {}
        self._failures: dict[int, str] = {}
        # The records that got no output since the last one did: why, and whether the server rejected them.
        self._streak: dict[int, tuple[str, bool]] = {}
        self._answered = 0
        self._changes: dict[str, Any] = {}  # To the body, which this server turned out to need.

    async def send_all(self) -> None:
        """Records that failed before go last, so that they cannot stand in the way of the others."""
        failed_before = self._ledger.failed()
        tried: set[int] = set()
        untried = self._requests(self._ledger.pending(256, failed=False))
        untried = (request for request in untried if request[0] not in tried)
        patience = _STREAK
        while await self._send(untried, patience):
            patience *= 2
            if not self._is_failing():
                continue
            # Bad records often lie together, so a few from elsewhere tell them from a bad server.
            sample = self._ledger.sample_untried(min(max(self._client.concurrency, 4), 16))
            tried.update(sample)
            answered = self._answered
            await self._send(self._requests([sample]), retry=False)
            if sample and self._answered == answered:
                self._give_up()
                return
            # They had one try only.
            failed_before |= self._ledger.failed().intersection(sample)
        again = self._ledger.pending(256, failed=True)
        batches = ({at: chat for at, chat in chats.items() if at in failed_before} for chats in again)
        await self._send(self._requests(batches))

    def _is_failing(self) -> bool:
        if len(self._streak) < _STREAK:
            return False
        allowed = self._inference.max_errors * self._inference.samples
        only_rejected = all(rejected for _, rejected in self._streak.values())
        return not only_rejected or self._ledger.counts().errors > allowed

    def _give_up(self) -> None:
        """What a failing server rejected is no fault of the records, so they stay pending."""
        self._ledger.owe_again({position: reason for position, (reason, _) in self._streak.items()})
        last, rejected = list(self._streak.values())[-1]
        advice = (
            "If it refuses a field of the request, change that with inference.extra_body. If the records are "
            "at fault, raise inference.max_errors."
            if rejected
            else "Run the command again once it is back."
        )
        console.notice(
            f"stopping early, as {self._client.url} gave no output for {len(self._streak)} records in a row "
            f"({last}). {advice}"
        )

    def _requests(self, batches: Iterable[Mapping[int, Chat]]) -> Requests:
        for chats in batches:
            yield from openai_api.prompts(self._work, chats, self._vllm)

    async def _send(self, requests: Requests, patience: int | None = None, retry: bool = True) -> bool:
        """Send them side by side. True if it paused, after `patience` records in a row without an output."""
        paused = False

        async def send() -> None:
            nonlocal paused
            while not paused and (request := next(requests, None)):
                position, prompt = request
                try:
                    self._results[position] = await self._ask(position, prompt, retry)
                    self._answered += 1
                    self._streak.clear()
                except Rejected as error:
                    self._results[position] = {"error": str(error)}
                    self._streak[position] = str(error), True
                except Unanswered as error:
                    self._failures[position] = str(error)
                    self._streak[position] = str(error), False
                paused = paused or (patience is not None and len(self._streak) >= patience)

        senders = {asyncio.create_task(send()) for _ in range(self._client.concurrency)}
        try:
            while not all(sender.done() for sender in senders):
                ended, _ = await asyncio.wait(
                    senders, timeout=_SAVE_SECONDS, return_when=asyncio.FIRST_EXCEPTION
                )
                self._save()
                for sender in ended:
                    sender.result()
        finally:
            for sender in senders:
                sender.cancel()
            try:
                self._save()
            finally:
                await asyncio.gather(*senders, return_exceptions=True)
        return paused

    async def _ask(self, position: int, prompt: dict[str, Any], retry: bool) -> Result:
        inference = self._inference
        ours = {"model": self._model, **prompt, **openai_api.generation(self._work, position, self._vllm)}
        body = openai_api.with_extra(ours, self._changes | inference.extra_body)
        path = "/chat/completions" if "messages" in body else "/completions"
        read = functools.partial(openai_api.read_result, self._work)
        try:
            result = await self._client.ask(path, body, read, retry)
        except Rejected as error:
            can_rename = "max_tokens" in body and not _LIMITS & inference.extra_body.keys()
            if can_rename and "max_completion_tokens" in str(error) and "not supported" in str(error):
                self._change("max_completion_tokens", inference.max_new_tokens, "is sent for max_tokens")
                return await self._ask(position, prompt, retry)
            if error.field in body and error.field not in ("messages", "prompt", "tools"):
                raise UserError(
                    f"{self._client.url} does not take the request's {error.field}: {error}\n"
                    f"Leave it out with inference.extra_body.{error.field}=null, or give it a value there."
                ) from None
            raise
        # An empty answer may be the first sign of a model that reasons.
        sent_our_stop = "stop" in body and "stop" not in inference.extra_body
        if sent_our_stop and "unfinished" not in result and not result["output"].strip():
            self._change("stop", None, "is now applied here, as it may have ended a reply before its answer")
            return await self._ask(position, prompt, retry)
        return result

    def _change(self, field: str, value: Any, why: str) -> None:
        if field not in self._changes:
            console.notice(f"{self._client.url}: {field} {why}.")
        self._changes[field] = value

    def _save(self) -> None:
        self._ledger.save(self._results)
        self._ledger.note_failures(self._failures)
        self._results.clear()
        self._failures.clear()
        waiting = self._client.waiting
        self._refresh(f"{waiting} waiting to be tried again" if waiting else "")
