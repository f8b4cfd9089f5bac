"""Keys of batch inference."""

import re
from dataclasses import dataclass, fields
from typing import Any
from urllib.parse import urlsplit

from mixtune.config import keys
from mixtune.config.keys import Section, chosen_key, key
from mixtune.config.scoring import Scoring
from mixtune.config.sources import InferenceData
from mixtune.config.training import absolute_if_local
from mixtune.errors import UserError

# Also a file name and part of a metric's name.
_PLAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,79}")
# metrics.jsonl is training's, and so are the metrics under the others.
_TAKEN = ("metrics", "eval", "loss", "rows", "system")

_VLLM_CONFLICTS = {
    "model": "inference.model",
    "revision": "model.revision",
    "dtype": "inference.precision",
    "trust_remote_code": "model.trust_remote_code",
    "tensor_parallel_size": "inference.tensor_parallel",
    "data_parallel_size": "inference.processes",
}
_LOCAL, _SERVER, _SAGEMAKER = ("local",), ("server",), ("sagemaker",)
_REMOTE = _SERVER + _SAGEMAKER
# Fields of a request on which reading its answer depends, and the one value that each may be given.
_OWN_FIELDS = {"stream": False, "echo": False, "n": 1} | dict.fromkeys(("messages", "prompt", "inputs"), ...)


@dataclass
class Inference(Section):
    kind: str = key(
        "local", "Set by the `inference` group.", choices=("local", "server", "sagemaker", "none")
    )
    name: str = key("predictions", "Names the output file and the metrics, so a run can score several sets.")
    # Free because a rerun compares the model's content instead.
    model: str | None = key(
        None,
        "A model, adapter, run or checkpoint to score; else this run's model/, else `model.name`.",
        free=True,
    )
    data: InferenceData = key(InferenceData(), "The records to score.")
    scoring: Scoring = key(Scoring(), "How outputs are compared with labels.", free=True)
    baseline: bool | None = chosen_key(
        "Under `task=run`, also score the model before training. Unset, a local inference does.",
        False,
        free=True,
    )

    max_new_tokens: int = chosen_key("The longest output.", 64, minimum=1)
    temperature: float = key(0.0, "0 is greedy; above it, tokens are sampled from `seed`.", minimum=0)
    top_p: float = key(1.0, "Sample from the likeliest tokens that make up this share.", above=0, maximum=1)
    samples: int = key(1, "Outputs for each record, for pass@k and a majority vote.", minimum=1, maximum=1024)
    # Free because a rerun compares the file's content instead.
    json_schema: str | None = key(
        None, "A file with a JSON Schema that every output must fit.", path=True, free=True
    )
    stop: list[str] = key([], "The output ends before the first of these strings.")
    choices: list[str] | None = key(None, "Pick the likeliest of these answers instead of generating.")
    precision: str = key(
        "auto",
        "Of the weights; auto is fp32 on a CPU, and bf16 or else fp16 on a GPU.",
        choices=("auto", "fp32", "bf16", "fp16"),
        used_by=_LOCAL + _SAGEMAKER,
    )
    max_length: int | None = key(None, "Tokens of prompt and output together; else the model's.", minimum=2)
    on_too_long: str = key(
        "error", "A prompt that does not fit is an error, or loses its middle.", choices=("error", "truncate")
    )
    max_errors: int = key(0, "Records that may end in an error before the job fails.", minimum=0, free=True)
    retry_errors: bool = key(False, "Run the records that ended in an error again.", free=True)

    engine: str = key(
        "auto",
        "`auto` is vLLM on a GPU where it is installed and can do the job.",
        choices=("auto", "native", "vllm"),
        used_by=_LOCAL,
        free=True,
    )
    tensor_parallel: int = key(
        1, "GPUs over which vLLM spreads one model.", minimum=1, used_by=_LOCAL, free=True
    )
    vllm: dict[str, Any] = key({}, "Further arguments of `vllm.LLM`.", used_by=_LOCAL, free=True)
    processes: int | None = key(
        None, "Workers; else as many as the GPUs allow.", minimum=1, used_by=_LOCAL, free=True
    )
    batch_tokens: int | None = key(
        None, "Tokens that one worker holds at once; else what fits.", minimum=1, used_by=_LOCAL, free=True
    )

    concurrency: int | None = key(
        None, "Requests in flight, per instance; else what suits it.", minimum=1, used_by=_REMOTE, free=True
    )
    timeout: int = key(600, "Seconds that one request may take.", minimum=1, used_by=_REMOTE, free=True)
    retries: int | None = key(
        None,
        "Further tries: else 6 per server request, 2 SageMaker jobs.",
        minimum=0,
        used_by=_REMOTE,
        free=True,
    )

    url: str | None = key(None, "Base URL of an OpenAI-compatible server.", used_by=_SERVER)
    served_model: str | None = key(None, "The model's name there; else its only one.", used_by=_SERVER)
    send: str | None = key(
        None,
        "The form of a prompt; else messages, or text for `data.raw`.",
        choices=("messages", "text", "tokens"),
        used_by=_SERVER,
    )
    extra_body: dict[str, Any] = key({}, "Fields to lay over each request to a server; null removes one.")

    s3_uri: str | None = key(None, "S3 prefix for the model and the data.", used_by=_SAGEMAKER, free=True)
    role: str | None = key(None, "ARN of the job's execution role.", used_by=_SAGEMAKER, free=True)
    region: str | None = key(None, "The AWS region; else your profile's.", used_by=_SAGEMAKER, free=True)
    instance_type: str = key("ml.g5.xlarge", "The machines of the job.", used_by=_SAGEMAKER, free=True)
    instance_count: int = key(1, "How many of them.", minimum=1, maximum=100, used_by=_SAGEMAKER, free=True)
    container: str = key(
        "handler",
        "mixtune's handler in the Hugging Face PyTorch image, or a stock server.",
        choices=("handler", "vllm", "lmi", "tgi"),
        used_by=_SAGEMAKER,
    )
    image: str | None = key(None, "The image's URI; else AWS's own.", used_by=_SAGEMAKER, free=True)
    ami_version: str | None = key(
        None, "`TransformAmiVersion`; else the newest driver on a GPU.", used_by=_SAGEMAKER, free=True
    )
    environment: dict[str, str] = key(
        {}, "Further variables of the container.", used_by=_SAGEMAKER, free=True
    )
    records_per_request: int = key(64, "With `container=handler`.", minimum=1, used_by=_SAGEMAKER, free=True)
    poll_seconds: float = key(15.0, "Between looks at the job.", above=0, used_by=_SAGEMAKER, free=True)
    keep_files: bool = key(False, "Leave inputs and outputs on S3.", used_by=_SAGEMAKER, free=True)
    dry_run: bool = key(False, "Print the requests and send nothing.", used_by=_SAGEMAKER, free=True)
    endpoint_url: str | None = key(
        None, "Send AWS calls here instead, such as to the stand-in.", used_by=_SAGEMAKER, free=True
    )

    def __post_init__(self) -> None:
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
        for name in ("url", "endpoint_url"):
            if getattr(self, name) is not None and not _is_http(getattr(self, name)):
                raise UserError(
                    f"{where}.{name} must look like http://host:8000, not {getattr(self, name)!r}."
                )
        self._check_generating(where)
        self._check_engine(where)
        if self.extra_body and self.kind != "none":
            self._check_extra_body(where)
        if self.kind == "server":
            self._check_server(where)
        if self.kind == "sagemaker":
            self._check_sagemaker(where)
        if self.scoring.judge.rubric and self.kind != "none":
            judge = self.for_judge()
            if judge.kind != "server" and not judge.model:
                raise UserError(f"{where}.scoring.judge needs a judge: set its `model`, or a server's `url`.")
            keys.check(judge, f"{where}.scoring.judge.inference")

    def for_judge(self) -> "Inference":
        """The inference that asks the judge. It runs where this one does, unless its keys say otherwise."""
        judge = self.scoring.judge
        kind = judge.inference.get("kind", "server" if judge.url else self.kind)
        values = {"kind": kind, "name": f"{self.name[:70]}_judge"}
        if kind == self.kind and judge.url in (None, self.url):
            of_target = (field.name for field in fields(self) if kind in keys.rules(field).used_by)
            values |= {name: getattr(self, name) for name in of_target if name != "send"}
        given = {"url": judge.url, "served_model" if kind == "server" else "model": judge.model}
        values |= {name: value for name, value in given.items() if value}
        return keys.build(Inference, values | judge.inference, "inference.scoring.judge.inference")

    @property
    def is_scored(self) -> bool:
        return bool(self.data.label or self.scoring._target_ or self.scoring.judge.rubric)

    def _check_generating(self, where: str) -> None:
        for name in ("samples", "json_schema") if self.choices else ():
            if getattr(self, name) not in (1, None):
                raise UserError(f"{where}.choices generates nothing, so it cannot take {where}.{name}.")
        if self.samples > 1 and not self.temperature:
            raise UserError(f"{where}.samples would all be the same greedy output. Set {where}.temperature.")
        if self.json_schema and self.stop:
            raise UserError(f"{where}.stop could cut an output that must fit {where}.json_schema. Remove it.")
        if self.json_schema and self.kind == "sagemaker" and self.container not in ("vllm", "tgi"):
            raise UserError(f"{where}.json_schema needs {where}.container=vllm or tgi on SageMaker.")
        if self.scoring.text and self.data.location and not self.data.label:
            raise UserError(f"{where}.scoring.text compares with a label. Set {where}.data.label.")

    def _check_engine(self, where: str) -> None:
        if self.engine == "native" and self.asks_for_vllm:
            raise UserError(f"{where}.tensor_parallel and {where}.vllm are vLLM's. Set {where}.engine=vllm.")
        for name in self.vllm.keys() & _VLLM_CONFLICTS:
            raise UserError(f"{where}.vllm.{name} conflicts with mixtune's own. Set {_VLLM_CONFLICTS[name]}.")

    @property
    def asks_for_vllm(self) -> bool:
        return self.engine == "vllm" or self.tensor_parallel > 1 or bool(self.vllm)

    def _check_extra_body(self, where: str) -> None:
        if self.kind == "local" or (self.kind == "sagemaker" and self.container == "handler"):
            target = "inference=local" if self.kind == "local" else f"{where}.container=handler"
            raise UserError(
                f"{where}.extra_body changes the requests to a server, and {target} runs none. Remove it, or "
                f"use inference=server, or inference=sagemaker with {where}.container=vllm, lmi or tgi."
            )
        for name, value in self.extra_body.items():
            if name in _OWN_FIELDS and value != _OWN_FIELDS[name]:
                raise UserError(
                    f"{where}.extra_body cannot set {name}, as each request must get one whole answer to "
                    "one record's prompt. Remove it."
                )

    def _check_server(self, where: str) -> None:
        if self.url is None:
            raise UserError(f"inference=server needs {where}.url, such as http://localhost:8000/v1.")
        if self.choices:
            raise UserError(_no_choices(where, "inference=server", "inference=local or inference=sagemaker"))
        if self.data.raw and self.send == "messages":
            raise UserError(f"{where}.data.raw prompts are not messages. Set {where}.send=text or tokens.")
        if self.sent_as == "messages" and (self.max_length or self.on_too_long == "truncate"):
            raise UserError(
                f"{where}.max_length and {where}.on_too_long=truncate count tokens, and messages are "
                f"tokenized by the server. Set {where}.send=text or tokens."
            )

    def _check_sagemaker(self, where: str) -> None:
        if not re.fullmatch(r"s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/.{0,700})?", self.s3_uri or ""):
            raise UserError(f"inference=sagemaker needs {where}.s3_uri, in the form s3://bucket/prefix.")
        if not re.fullmatch(r"arn:aws[a-z-]*:iam::\d{12}:role/[\w+=,.@/-]+", self.role or ""):
            raise UserError(
                f"inference=sagemaker needs {where}.role, in the form arn:aws:iam::123456789012:role/NAME."
            )
        if self.choices and self.container != "handler":
            raise UserError(_no_choices(where, f"container={self.container}", f"{where}.container=handler"))

    @property
    def baseline_name(self) -> str:
        """The name under which `baseline` scores the untrained model."""
        return f"{self.name}_before"

    @property
    def sent_as(self) -> str:
        return self.send or ("text" if self.data.raw else "messages")


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _no_choices(where: str, target: str, instead: str) -> str:
    return (
        f"{where}.choices needs the likelihood of each answer, which {target} cannot give. "
        f"Use {instead}, or generate and list the answers in {where}.scoring.classes."
    )
