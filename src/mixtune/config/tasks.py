"""Keys of the tasks other than training and inference."""

import re
from dataclasses import dataclass

from mixtune.config.keys import Affects, Section, chosen_key, key
from mixtune.config.sources import parse_template
from mixtune.config.training import absolute_if_local, known_goal, require_goal
from mixtune.errors import UserError

_FLOATS = ("bf16", "fp16", "fp32")
QUANTIZED = ("q6_k", "q5_k_m", "q4_k_m", "q4_k_s", "q4_0", "iq4_xs", "iq4_nl", "q3_k_m")  # By llama-quantize.


@dataclass
class Audit(Section):
    sample: int | None = key(
        1000, "Examples of each source that the model reads; 0 for none, null for all.", minimum=0
    )


@dataclass
class Chat(Section):
    compare: bool = key(False, "Also show the answers of the model that the first training began from.")
    system: str | None = key(None, "The system message; else the one that all trained sources have.")
    prompt: str | None = key(
        None, "A template whose one `{field}` is your line; else the one that all trained sources have."
    )
    raw: bool = key(False, "Have the model continue each line, without a chat template.")

    def check(self, where: str) -> None:
        if self.prompt is not None and len(set(parse_template(self.prompt, f"{where}.prompt")[1::2])) != 1:
            raise UserError(f"{where}.prompt needs one field for your line, as in 'Question: {{line}}'.")
        if self.raw and self.system:
            raise UserError(f"{where}.raw uses no chat template, so it takes no {where}.system.")


@dataclass
class Report(Section):
    runs: list[str] = key(
        [], "Run or sweep folders, or globs; else `hydra.run.dir`, else outputs/.", path=True
    )
    metric: str = key("eval/loss", "The metric that ranks runs and that a sweeper optimises.")
    goal: str | None = key(None, "Which end is best; else as the metric's name says.", choices=("min", "max"))

    @property
    def minimise(self) -> bool:
        return (self.goal or known_goal(self.metric)) == "min"

    def check(self, where: str) -> None:
        require_goal(self.metric, self.goal, f"{where}.goal")


@dataclass
class Search(Section):
    seeds: int | None = key(None, "Seeds for each mixture; else one.", minimum=1, maximum=100)


@dataclass
class Benchmark(Section):
    tasks: list[str] = key([], "Tasks, groups or tags of lm-evaluation-harness. `task=run` scores them too.")
    include_path: str | None = key(None, "A folder with tasks of your own.", path=True)
    limit: int | None = key(None, "Only the first so many records of each task.", minimum=1)
    num_fewshot: int | None = key(None, "Solved examples before each question; else the task's.", minimum=0)
    chat: bool | None = chosen_key(
        "Put the questions in a chat template. Unset, if the model has one.", False
    )
    batch_size: int = key(8, "Requests in one forward pass.", minimum=1, affects=Affects.SPEED)
    run_unsafe_code: bool = key(False, "Allow tasks that run what the model writes.", affects=Affects.SPEED)


@dataclass
class Export(Section):
    model: str | None = key(None, "A run, checkpoint, model or adapter; else this run.")
    format: str = key("hf", "Hugging Face's, or llama.cpp's and Ollama's.", choices=("hf", "gguf"))
    dtype: str = key(
        "bf16",
        "Of the weights; all but the first three are for gguf.",
        choices=(*_FLOATS, "q8_0", *QUANTIZED),
    )
    path: str | None = key(None, "A folder, or for gguf a file; else in export/.", path=True)
    hub: str | None = key(None, "A repository to push it to, such as `you/router`.")
    private: bool = key(True, "Whether that repository is private.")

    def __post_init__(self) -> None:
        if self.model:
            self.model = absolute_if_local(self.model)

    def check(self, where: str) -> None:
        if self.dtype not in _FLOATS and self.format != "gguf":
            raise UserError(f"{where}.dtype={self.dtype} needs {where}.format=gguf.")
        if self.path and "://" in self.path:
            raise UserError(f"{where}.path must be on this machine. To upload, set {where}.hub.")
        if self.path and self.path.endswith(".gguf") != (self.format == "gguf"):
            raise UserError(f"{where}.path must end in .gguf under {where}.format=gguf, and only then.")
        if self.hub is not None and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.hub, re.ASCII):
            raise UserError(f"{where}.hub must be an owner and a name, such as you/router, not {self.hub!r}.")
