"""Prompts go to an OpenAI-compatible server."""

from dataclasses import dataclass
from typing import Any

from mixtune.config.keys import key
from mixtune.errors import UserError
from mixtune.inference.targets import RemoteInference, check_extra_body, check_url, extra_body_key, no_choices


@dataclass
class ServerInference(RemoteInference):
    ignores = ("precision",)

    url: str | None = key(None, "Base URL of an OpenAI-compatible server.")
    served_model: str | None = key(None, "The model's name there; else its only one.")
    send: str | None = key(
        None,
        "The form of a prompt; else messages, or text for `data.raw`.",
        choices=("messages", "text", "tokens"),
    )
    extra_body: dict[str, Any] = extra_body_key()

    def check(self, where: str) -> None:
        super().check(where)
        check_url(self.url, f"{where}.url")
        check_extra_body(self.extra_body, where)
        if self.url is None:
            raise UserError(f"inference=server needs {where}.url, such as http://localhost:8000/v1.")
        if self.choices:
            raise no_choices(where, "inference=server", "inference=local or inference=sagemaker")
        if self.data.raw and self.send == "messages":
            raise UserError(f"{where}.data.raw prompts are not messages. Set {where}.send=text or tokens.")
        if self.sent_as == "messages" and (self.max_length or self.on_too_long == "truncate"):
            raise UserError(
                f"{where}.max_length and {where}.on_too_long=truncate count tokens, and messages are "
                f"tokenized by the server. Set {where}.send=text or tokens."
            )

    @property
    def sent_as(self) -> str:
        return self.send or ("text" if self.data.raw else "messages")

    @property
    def server_url(self) -> str | None:
        return self.url

    @property
    def needs_tokenizer(self) -> bool:
        return self.sent_as != "messages"

    @property
    def gives_likelihoods(self) -> bool:
        return False
