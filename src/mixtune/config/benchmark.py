"""Keys of standard benchmarks."""

from dataclasses import dataclass

from mixtune.config.keys import Affects, Section, chosen_key, key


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
