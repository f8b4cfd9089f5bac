"""Sample replies from the model that is being trained."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mixtune.config.objective import SamplingConfig
from mixtune.errors import JobFailed
from mixtune.generation.native.prompts import Prompt, Settings
from mixtune.objectives.transforms import Generate, Reply
from mixtune.training.backends.base import Backend
from mixtune.training.live import LiveModel


class Generator:
    def __init__(self, live: LiveModel, backend: Backend, stop_ids: list[int]) -> None:
        self._live, self._backend, setup = live, backend, backend.objective.setup
        assert isinstance(setup.settings, SamplingConfig)
        self._keys = keys = setup.settings
        self._settings = Settings(
            keys.max_new_tokens, stop_ids, temperature=keys.temperature, seed=setup.seed, logprobs=True
        )
        self._engine: Any = None

    @contextmanager
    def generating(self) -> Iterator[Generate]:
        """Entering is a collective. Each rank then has whole weights, as replies end at different times."""
        with self._live.whole(self._backend, self._backend.objective.compute_dtype) as model:
            self._engine = self._engine or self._start(model)
            self._engine.follow(model)
            yield self._generate

    def _start(self, model: Any) -> Any:
        torch.cuda.empty_cache()  # An engine sizes its cache by the memory that is free.
        if self._keys.engine == "vllm":
            from mixtune.generation.vllm_live import LiveEngine

            return LiveEngine(model, self._backend.objective.setup.seq_len, self._keys.vllm)
        from mixtune.generation.native.core import Engine

        return Engine(model, notice=lambda text: self._backend.world.notice(_for_training(text)))

    def _generate(self, prompts: dict[int, list[int]]) -> dict[int, Reply]:
        replies = {}
        for finished in self._engine.run([Prompt(*pair) for pair in prompts.items()], self._settings):
            for prompt, reply in finished:
                if "error" in reply:
                    raise JobFailed(f"a reply could not be sampled: {_for_training(reply['error'])}")
                end = [] if reply["stop_token"] is None else [reply["stop_token"]]
                replies[prompt.id] = Reply(reply["tokens"] + end, reply["logprobs"], not end)
        return replies


def _for_training(message: str) -> str:
    return message.replace("inference.precision", "train.precision").replace("inference.batch_", "batch_")
