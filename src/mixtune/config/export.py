"""Keys of `task=export`."""

import re
from dataclasses import dataclass

from mixtune.config.keys import Section, key
from mixtune.config.training import absolute_if_local
from mixtune.errors import UserError


@dataclass
class Export(Section):
    model: str | None = key(None, "A run, checkpoint, model or adapter; else this run.")
    format: str = key("hf", "Hugging Face's, or llama.cpp's and Ollama's.", choices=("hf", "gguf"))
    dtype: str = key("bf16", "Of the weights; q8_0 is for gguf.", choices=("bf16", "fp16", "fp32", "q8_0"))
    path: str | None = key(None, "A folder, or for gguf a file; else in export/.", path=True)
    hub: str | None = key(None, "A repository to push it to, such as `you/router`.")
    private: bool = key(True, "Whether that repository is private.")

    def __post_init__(self) -> None:
        if self.model:
            self.model = absolute_if_local(self.model)

    def check(self, where: str) -> None:
        if self.dtype == "q8_0" and self.format != "gguf":
            raise UserError(f"{where}.dtype=q8_0 needs {where}.format=gguf.")
        if self.path and "://" in self.path:
            raise UserError(f"{where}.path must be on this machine. To upload, set {where}.hub.")
        if self.path and self.path.endswith(".gguf") != (self.format == "gguf"):
            raise UserError(f"{where}.path must end in .gguf under {where}.format=gguf, and only then.")
        if self.hub is not None and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.hub, re.ASCII):
            raise UserError(f"{where}.hub must be an owner and a name, such as you/router, not {self.hub!r}.")
