"""`task=plan`: show what a run would train on and what it would need."""

import dataclasses

from mixtune import files
from mixtune.config.schema import Config
from mixtune.data.builder.identity import identify_tokenizer
from mixtune.data.prepared import PreparedSource
from mixtune.launch import devices
from mixtune.mixing.schedule import Schedule
from mixtune.planning import display
from mixtune.runs.folder import RunFolder


def run(config: Config, folder: RunFolder, sources: dict[str, PreparedSource], schedule: Schedule) -> None:
    display.show_stages(schedule)
    tokenizer, _ = identify_tokenizer(config.model, config.cache_dir)
    display.show_examples(sources, tokenizer, config.objective.examples)
    # These import torch, for which the tables above need not wait.
    from mixtune.models.load import Spec
    from mixtune.planning import resources
    from mixtune.training.sizing.activations import Blueprint

    model = Blueprint.of(Spec.of(config, sources), tokenizer, config.optimizer.kind)
    if config.train.kernels == "stock":  # The others all keep the same tensors.
        model.paths = dataclasses.replace(model.paths, kernels="stock")
    budget = resources.budget_for(model, config.train, config.backend, devices.gpu_count())
    needs = resources.estimate(budget, sources, schedule.steps)
    files.write_json(folder.plan_file, files.read_json(folder.plan_file) | needs)
    display.show_resources(needs)
