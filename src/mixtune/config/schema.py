"""The whole config: one tree of dataclasses, where each default is stated once."""

import dataclasses
from typing import Any

from mixtune.config import keys, migrations
from mixtune.config.inference import Inference
from mixtune.config.keys import Affects, Section, key, section_key
from mixtune.config.objective import ObjectiveConfig
from mixtune.config.optimizer import Optimizer
from mixtune.config.parts import Part
from mixtune.config.ranks import BackendConfig, Launcher
from mixtune.config.sampler import Sampler
from mixtune.config.sources import BASE, Cache, Mixture, Tokenization
from mixtune.config.tasks import Audit, Benchmark, Chat, Export, Report, Search
from mixtune.config.tracking import Tracking
from mixtune.config.training import Adapter, Model, Train
from mixtune.errors import UserError, suggest

TASKS = (
    "run",
    "plan",
    "prepare",
    "audit",
    "train",
    "infer",
    "benchmark",
    "export",
    "chat",
    "search",
    "report",
    "cache",
)


@dataclasses.dataclass
class Config(Section):
    task: str = key("run", "Set by the `task` group.", choices=TASKS, affects=Affects.SETUP)
    seed: int = key(0, "Seeds the order of rows, new weights and dropout.", minimum=0, maximum=2**32 - 1)
    cache_dir: str = key(
        "~/.cache/mixtune", "Where token shards are kept.", path=True, affects=Affects.NOTHING
    )
    cache: Cache = key(Cache(), "The token cache.", affects=Affects.SPEED)
    objective: ObjectiveConfig = section_key(ObjectiveConfig.of, "What is minimised.")
    mixture: Mixture = key(Mixture(), "The sources.")
    sampler: Sampler = section_key(Sampler.of, "How often each source is drawn.")
    tokenization: Tokenization = key(Tokenization(), "How sources are tokenized.", affects=Affects.SPEED)
    model: Model = key(Model(), "The model and its tokenizer.")
    adapter: Adapter = key(Adapter(), "Which weights are trained.")
    optimizer: Optimizer = key(Optimizer(), "How they are updated.")
    train: Train = key(Train(), "The training loop.")
    backend: BackendConfig = section_key(BackendConfig.of, "How the model is spread.", affects=Affects.SETUP)
    launcher: Launcher = section_key(Launcher.of, "Where the ranks start.", affects=Affects.SPEED)
    inference: Inference = section_key(Inference.of, "Batch inference.", affects=Affects.OUTPUTS)
    benchmark: Benchmark = key(Benchmark(), "Standard benchmarks.", affects=Affects.OUTPUTS)
    audit: Audit = key(Audit(), "Checking the data.", affects=Affects.NOTHING)
    export: Export = key(Export(), "Writing a model for serving.", affects=Affects.NOTHING)
    chat: Chat = key(Chat(), "Talking to a model.", affects=Affects.NOTHING)
    tracking: Tracking = key(Tracking(), "MLflow, TensorBoard and W&B.", affects=Affects.NOTHING)
    report: Report = key(Report(), "Comparing runs.", affects=Affects.NOTHING)
    search: Search = key(
        Search(), "The comparison of `sampler=adaptive` with the rules.", affects=Affects.NOTHING
    )

    @property
    def only_scores(self) -> bool:
        return self.task in ("infer", "benchmark")

    @property
    def trains_or_plans(self) -> bool:
        return self.task in ("run", "train", "plan", "search")

    @property
    def benchmarks(self) -> bool:
        return self.task == "benchmark" or (self.task == "run" and bool(self.benchmark.tasks))

    @property
    def selects_by_scores(self) -> bool:
        """Whether the step to keep or stop at, or the shares, are chosen on records of `inference.data`."""
        # With no scoring on the way, the metric only asks for the half that `sampler=adaptive` reports.
        decides = self.train.tracks_best_step or self.sampler.calibrates or not self.train.score_every
        return decides and self.train.select_by.startswith(f"{self.inference.name}/")

    @property
    def aims_at_scores(self) -> bool:
        return self.sampler.calibrates and self.selects_by_scores

    @property
    def caches_initial_outputs(self) -> bool:
        """Whether the loss needs what the model computed before its first step."""
        return self.objective.needs_reference or any(x.teacher == BASE for x in self.mixture.sources.values())

    def check(self, where: str) -> None:
        for section in vars(self).values():
            if isinstance(section, Part):
                section.check_config(self)
        if self.inference.name in self.objective.measures:
            raise UserError(f"inference.name cannot be '{self.inference.name}', which training uses.")
        if self.trains_or_plans:
            self._check_scoring()
            if self.model.quantize and self.adapter.kind != "lora":
                raise UserError(
                    f"model.quantize={self.model.quantize} freezes the weights. Add adapter=lora."
                )
        if self.task != "export" and self.export != Export():
            raise UserError(
                f"export.* is read by task=export alone. Run task={self.task} without those keys, and then "
                "task=export with the same hydra.run.dir."
            )
        for name in self.train.eval_sources or ():
            if name not in self.mixture.sources:
                hint = suggest(name, self.mixture.sources)
                raise UserError(f"train.eval_sources: there is no source '{name}'. {hint}")

    def _check_scoring(self) -> None:
        train, inference = self.train, self.inference
        if train.score_every and (not inference.is_local or inference.data.location is None):
            raise UserError(
                "train.score_every scores inference.data on the device that trains, so it needs "
                "inference=local, and inference.data.path, .hub or ._target_."
            )
        if train.select_by.startswith(f"{inference.name}/"):
            needs_none = self.sampler.calibrates or train.select == "last"
            if not train.score_every and (train.tracks_best_step or not needs_none):
                raise UserError(f"train.select_by={train.select_by} needs train.score_every, in steps.")
            if inference.data.location is None:
                raise UserError(f"train.select_by={train.select_by} needs records. Set inference.data.path.")
            is_judged = train.select_by == f"{inference.name}/judge" and inference.scoring.judge.rubric
            if is_judged and train.score_every:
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
        """Rebuild a config that was already checked, whichever release stored it."""
        return keys.build(Config, migrations.migrate_config(values))
