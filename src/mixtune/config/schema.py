"""The whole config: one tree of dataclasses, where each default is stated once."""

import dataclasses
from typing import Any

from mixtune.config import keys
from mixtune.config.benchmark import Benchmark
from mixtune.config.experiments import Report, Search
from mixtune.config.export import Export
from mixtune.config.inference import Inference
from mixtune.config.keys import Section, key
from mixtune.config.objective import Objective, check_sources
from mixtune.config.optimizer import Optimizer
from mixtune.config.sampler import Sampler, check_weights
from mixtune.config.sources import Cache, Mixture, Tokenization
from mixtune.config.tracking import Tracking
from mixtune.config.training import Adapter, Backend, Launcher, Model, Train
from mixtune.errors import UserError, suggest

TASKS = ("run", "plan", "prepare", "train", "infer", "benchmark", "export", "search", "report", "cache")


@dataclasses.dataclass
class Config(Section):
    task: str = key("run", "Set by the `task` group.", choices=TASKS)
    seed: int = key(0, "Seeds the order of rows, new weights and dropout.", minimum=0, maximum=2**32 - 1)
    cache_dir: str = key("~/.cache/mixtune", "Where token shards are kept.", path=True)
    cache: Cache = key(Cache(), "The token cache.")
    objective: Objective = key(Objective(), "What is minimised.")
    mixture: Mixture = key(Mixture(), "The sources.")
    sampler: Sampler = key(Sampler(), "How often each source is drawn.")
    tokenization: Tokenization = key(Tokenization(), "How sources are tokenized.")
    model: Model = key(Model(), "The model and its tokenizer.")
    adapter: Adapter = key(Adapter(), "Which weights are trained.")
    optimizer: Optimizer = key(Optimizer(), "How they are updated.")
    train: Train = key(Train(), "The training loop.")
    backend: Backend = key(Backend(), "How the model is spread over devices.")
    launcher: Launcher = key(Launcher(), "Where the ranks start.")
    inference: Inference = key(Inference(), "Batch inference.")
    benchmark: Benchmark = key(Benchmark(), "Standard benchmarks.")
    export: Export = key(Export(), "Writing a model for serving.")
    tracking: Tracking = key(Tracking(), "MLflow.")
    report: Report = key(Report(), "Comparing runs.")
    search: Search = key(Search(), "The mixture search.")

    @property
    def only_scores(self) -> bool:
        return self.task in ("infer", "benchmark")

    @property
    def benchmarks(self) -> bool:
        return self.task == "benchmark" or (self.task == "run" and bool(self.benchmark.tasks))

    @property
    def selects_by_scores(self) -> bool:
        """Whether the step to keep, or to stop at, is chosen on records of `inference.data`."""
        return self.train.judges and self.train.select_by.startswith(f"{self.inference.name}/")

    def check(self, where: str) -> None:
        check_weights(self.sampler, self.mixture)
        check_sources(self.objective, self.mixture)
        if self.objective.kind == "masked" and (self.train.seq_len or 3) < 3:
            raise UserError("objective=masked needs train.seq_len=3 or more, as each end takes a token.")
        if self.objective.kind == "seq2seq" and (self.tracking.log_model or self.tracking.register_model):
            raise UserError(
                "MLflow logs a model as a pipeline, and transformers has none for objective=seq2seq. Unset "
                "tracking.log_model and tracking.register_model; the run folder has the model."
            )
        if self.optimizer.kind != "adamw" and self.backend.kind == "deepspeed":
            raise UserError(
                f"optimizer={self.optimizer.kind} needs whole matrices, and DeepSpeed flattens them. Use "
                "backend=fsdp or ddp."
            )
        if self.inference.name in self.objective.measures:
            raise UserError(f"inference.name cannot be '{self.inference.name}', which training uses.")
        if self.sampler.kind == "adaptive" and self.train.until and not self.train.steps:
            raise UserError(
                "sampler=adaptive needs the run's length before it chooses the shares, so it cannot take "
                "train.until. Set train.steps or train.epochs."
            )
        if self.task in ("run", "train", "plan", "search"):
            self._check_scoring()
            self._check_quantizing()
        if self.task != "export" and self.export != Export():
            raise UserError(
                f"export.* is read by task=export alone. Run task={self.task} without those keys, and then "
                "task=export with the same hydra.run.dir."
            )
        for name in self.train.eval_sources or ():
            if name not in self.mixture.sources:
                hint = suggest(name, self.mixture.sources)
                raise UserError(f"train.eval_sources: there is no source '{name}'. {hint}")

    def _check_quantizing(self) -> None:
        if self.model.quantize and self.adapter.kind != "lora":
            raise UserError(f"model.quantize={self.model.quantize} freezes the weights. Add adapter=lora.")
        if self.model.quantize and self.backend.kind == "deepspeed":
            raise UserError("DeepSpeed cannot hold the weights of model.quantize. Use backend=fsdp or ddp.")

    def _check_scoring(self) -> None:
        train, inference = self.train, self.inference
        if train.score_every and (inference.kind != "local" or inference.data.location is None):
            raise UserError(
                "train.score_every scores inference.data on the device that trains, so it needs "
                "inference=local, and inference.data.path, .hub or ._target_."
            )
        if train.select_by.startswith(f"{inference.name}/"):
            if not train.score_every:
                raise UserError(f"train.select_by={train.select_by} needs train.score_every, in steps.")
            if train.select_by == f"{inference.name}/judge" and inference.scoring.judge.rubric:
                raise UserError("train.select_by cannot be the judge's score, as it runs after the training.")
        elif not train.select_by.startswith("eval/"):
            raise UserError(
                f"train.select_by cannot be '{train.select_by}'. Give a metric that starts with eval/ or "
                f"{inference.name}/, such as eval/loss or {inference.name}/accuracy."
            )

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @staticmethod
    def from_dict(values: dict[str, Any]) -> "Config":
        """Rebuild a config that was already checked, as a child process does."""
        return keys.build(Config, values)
