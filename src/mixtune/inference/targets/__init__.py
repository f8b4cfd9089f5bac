"""A target is where prompts are answered. Each is a folder here, and has a YAML file in conf/inference/.

<name>/__init__.py   a subclass of `Inference`: its keys, and what it can do
<name>/target.py     `check(inference, model, trains)` refuses what cannot work, before any training.
                     `run(work)` saves results for `work.ledger.pending(...)`. Any other record stays pending
"""

from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from mixtune.config.inference import Inference
from mixtune.config.keys import Affects, key
from mixtune.errors import UserError

# Fields of a request on which reading its answer depends, and the one value that each may be given.
_RESERVED_FIELDS = {"stream": False, "echo": False, "n": 1} | dict.fromkeys(
    ("messages", "prompt", "inputs"), ...
)


@dataclass
class RemoteInference(Inference):
    concurrency: int | None = key(
        None, "Requests in flight, per instance; else what suits it.", minimum=1, affects=Affects.SPEED
    )
    timeout: int = key(600, "Seconds that one request may take.", minimum=1, affects=Affects.SPEED)
    retries: int | None = key(
        None, "Further tries: else 6 per server request, 2 SageMaker jobs.", minimum=0, affects=Affects.SPEED
    )


def extra_body_key() -> Any:
    return key({}, "Fields to lay over each request to a server; null removes one.")


def check_extra_body(fields: dict[str, Any], where: str) -> None:
    for name, value in fields.items():
        if name in _RESERVED_FIELDS and value != _RESERVED_FIELDS[name]:
            raise UserError(
                f"{where}.extra_body cannot set {name}, as each request must get one whole answer to "
                "one record's prompt. Remove it."
            )


def no_server(where: str, target: str) -> UserError:
    return UserError(
        f"{where}.extra_body changes the requests to a server, and {target} runs none. Remove it, or "
        f"use inference=server, or inference=sagemaker with {where}.container=vllm, lmi or tgi."
    )


def check_url(url: str | None, dotted: str) -> None:
    if url is not None and not _is_http(url):
        raise UserError(f"{dotted} must look like http://host:8000, not {url!r}.")


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def no_choices(where: str, target: str, instead: str) -> UserError:
    return UserError(
        f"{where}.choices needs the likelihood of each answer, which {target} cannot give. "
        f"Use {instead}, or generate and list the answers in {where}.scoring.classes."
    )
