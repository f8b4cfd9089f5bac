"""The weights change during the run, as `sampler.stages` lists them."""

from mixtune.config.sampler import Sampler
from mixtune.mixing.samplers import Sources, Stage, listed, note_unused_size


def stages(sampler: Sampler, sources: Sources, notes: list[str]) -> list[Stage]:
    note_unused_size(sampler, notes)
    named = {name for stage in sampler.stages for name in stage.weights}
    if unnamed := [name for name in sources.trained if name not in named]:
        notes.append(f"No stage names {listed(unnamed)}, so the run never trains on that data.")
    return [Stage(sources.times_weights(stage.weights), stage.until) for stage in sampler.stages]
