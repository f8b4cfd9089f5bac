"""The keys of batch inference that every target shares. `mixtune/inference/targets/` has their own."""

import re
from dataclasses import dataclass
from typing import ClassVar

from mixtune.config import keys
from mixtune.config.keys import Affects, chosen_key, key
from mixtune.config.parts import Part
from mixtune.config.scoring import Scoring
from mixtune.config.sources import InferenceData
from mixtune.config.training import absolute_if_local
from mixtune.errors import UserError

# Also a file name and part of a metric's name.
_PLAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,79}")
# metrics.jsonl is training's, and so are the metrics under the others.
_TAKEN = ("metrics", "eval", "loss", "rows", "system")


@dataclass
class Inference(Part):
    package = "mixtune.inference.targets"

    is_on: ClassVar[bool] = True
    is_local: ClassVar[bool] = False  # Whether it runs on this machine: for free, and any kind of model.

    name: str = key("predictions", "Names the output file and the metrics, so a run can score several sets.")
    # A rerun compares the model's content instead.
    model: str | None = key(
        None,
        "A model, adapter, run, checkpoint or GGUF file; else this run's model/, else `model.name`.",
        affects=Affects.SETUP,
    )
    data: InferenceData = key(InferenceData(), "The records to score.")
    scoring: Scoring = key(Scoring(), "How outputs are compared with labels.", affects=Affects.SETUP)
    baseline: bool | None = chosen_key(
        "Under `task=run`, also score the model before training. Unset, a local inference does.",
        False,
        affects=Affects.SPEED,
    )

    max_new_tokens: int = chosen_key("The longest output.", 64, minimum=1)
    temperature: float = key(0.0, "0 is greedy; above it, tokens are sampled from `seed`.", minimum=0)
    top_p: float = key(1.0, "Sample from the likeliest tokens that make up this share.", above=0, maximum=1)
    samples: int = key(1, "Outputs for each record, for pass@k and a majority vote.", minimum=1, maximum=1024)
    # A rerun compares the file's content instead.
    json_schema: str | None = key(
        None, "A file with a JSON Schema that every output must fit.", path=True, affects=Affects.SETUP
    )
    stop: list[str] = key([], "The output ends before the first of these strings.")
    choices: list[str] | None = key(None, "Pick the likeliest of these answers instead of generating.")
    precision: str = key(
        "auto",
        "Of the weights; auto is fp32 on a CPU and for a small classifier, and else bf16 or fp16.",
        choices=("auto", "fp32", "bf16", "fp16"),
    )
    max_length: int | None = key(None, "Tokens of prompt and output together; else the model's.", minimum=2)
    on_too_long: str = key(
        "error", "A prompt that does not fit is an error, or loses its middle.", choices=("error", "truncate")
    )
    max_errors: int = key(
        0, "Records that may end in an error before the job fails.", minimum=0, affects=Affects.SPEED
    )
    retry_errors: bool = key(False, "Run the records that ended in an error again.", affects=Affects.SPEED)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model:
            self.model = absolute_if_local(self.model)

    def check(self, where: str) -> None:
        if not _PLAIN_NAME.fullmatch(self.name) or ".." in self.name:
            raise UserError(
                f"{where}.name names a file and metrics, so it cannot be {self.name!r}. "
                "Use up to 80 letters, digits, '_', '-' and single dots."
            )
        if self.name.lower() in _TAKEN:
            raise UserError(f"{where}.name cannot be '{self.name}', which training uses. Choose another.")
        if "" in self.stop:
            raise UserError(f"{where}.stop has an empty string, which would end every output. Remove it.")
        choices = self.choices
        if choices is not None and (len(choices) < 2 or len(set(choices)) < len(choices) or "" in choices):
            raise UserError(f"{where}.choices needs two or more different answers, not {choices}.")
        if self.max_length and not choices and self.max_length <= (self.max_new_tokens or 1):
            raise UserError(f"{where}.max_length leaves no room for a prompt: lower {where}.max_new_tokens.")
        self._check_generating(where)
        if self.scoring.judge.rubric and self.is_on:
            judge = self.for_judge()
            if not (judge.server_url or judge.model):
                raise UserError(f"{where}.scoring.judge needs a judge: set its `model`, or a server's `url`.")
            keys.check(judge, f"{where}.scoring.judge.inference")

    def for_judge(self) -> "Inference":
        """The inference that asks the judge. It runs where this one does, unless its keys say otherwise."""
        judge = self.scoring.judge
        kind = judge.inference.get("kind", "server" if judge.url else self.kind)
        values = {"kind": kind, "name": f"{self.name[:70]}_judge"}
        if kind == self.kind and judge.url in (None, self.server_url):
            shared = Inference.__dataclass_fields__.keys() - {"precision"} | {"send", "extra_body"}
            values |= {name: value for name, value in vars(self).items() if name not in shared}
        given = {"url": judge.url, "served_model" if kind == "server" else "model": judge.model}
        values |= {name: value for name, value in given.items() if value}
        return keys.build(Inference, values | judge.inference, "inference.scoring.judge.inference")

    @property
    def is_scored(self) -> bool:
        return bool(self.data.label) or any(scorer.scores_unlabelled for scorer in self.scoring.scorers())

    def _check_generating(self, where: str) -> None:
        for name in ("samples", "json_schema") if self.choices else ():
            if getattr(self, name) not in (1, None):
                raise UserError(f"{where}.choices generates nothing, so it cannot take {where}.{name}.")
        if self.samples > 1 and not self.temperature:
            raise UserError(f"{where}.samples would all be the same greedy output. Set {where}.temperature.")
        if self.json_schema and self.stop:
            raise UserError(f"{where}.stop could cut an output that must fit {where}.json_schema. Remove it.")
        if self.data.location and not self.data.label:
            for scorer in self.scoring.scorers():
                scorer.check_unlabelled(where)

    @property
    def baseline_name(self) -> str:
        """The name under which `baseline` scores the untrained model."""
        return f"{self.name}_before"

    @property
    def server_url(self) -> str | None:
        """Of a server that has its own model, with its own limit on length."""
        return None

    @property
    def needs_tokenizer(self) -> bool:
        return True

    @property
    def gives_likelihoods(self) -> bool:
        return True

    @property
    def asks_for_vllm(self) -> bool:
        return False

    @property
    def is_dry_run(self) -> bool:
        return False
