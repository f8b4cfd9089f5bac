"""The target that runs the model on this machine, in one worker per GPU."""

import os
import time
from typing import Any

from mixtune import console
from mixtune.config.inference import Inference
from mixtune.config.training import Model
from mixtune.errors import JobFailed, UserError
from mixtune.inference import engines
from mixtune.inference.ledger import Result
from mixtune.inference.work import Work
from mixtune.launch import devices
from mixtune.launch.local import run_ranks

# Prompts are sorted by length within this many.
_WINDOW = 4096
# Each save waits for the disk.
_SAVE_SECONDS = 0.5


def check(inference: Inference, model: Model, trains: bool) -> None:
    wanted = inference.processes
    if wanted and 0 < (gpus := devices.gpu_count()) < wanted:
        raise UserError(f"inference.processes is {wanted}, and each needs one of the {gpus} visible GPUs.")


def run(work: Work) -> None:
    processes = work.inference.processes or max(1, devices.gpu_count())
    run_ranks(f"{__name__}:worker", work.to_dict(), min(processes, work.ledger.counts().owed))


def load(work: Work, device: str, engine: str) -> Any:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    info = work.info
    try:
        return engines.find(engine).load_model(
            info.weights,
            work.inference.precision,
            device,
            info.adapter,
            revision=info.commit,
            trust_remote_code=work.model.trust_remote_code,
        )
    except torch.OutOfMemoryError:
        raise JobFailed(
            f"{info.name} does not fit on one GPU. Set inference.precision=bf16, or serve it over several "
            "GPUs and use inference=server."
        ) from None
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the model {info.name}: {error}") from None


def worker(payload: dict[str, Any]) -> None:
    import torch

    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = "cpu"
    if torch.cuda.is_available():
        device = f"cuda:{rank}"
        torch.cuda.set_device(device)
    work = Work.from_dict(payload)
    work.settings()  # A tokenizer that cannot load should say so before the weights take their time.
    answer(work, load(work, device, work.engine), rank, ranks)


def answer(work: Work, model: Any, rank: int = 0, ranks: int = 1) -> None:
    """Save a result for each owed record that falls to this rank."""
    settings = work.settings()
    engine = engines.find(work.engine).create(
        model, work.outputs.answer, work.inference.batch_tokens, console.notice
    )
    unsaved: dict[int, Result] = {}

    def save() -> float:
        work.ledger.save(unsaved)
        unsaved.clear()
        refresh()
        return time.monotonic()

    with work.progress(shown=rank == 0) as refresh:
        saved_at = 0.0
        try:
            for chats in work.ledger.owed(_WINDOW, rank, ranks):
                for finished in engine.run(work.inputs.encode(chats), settings):
                    unsaved.update({prompt.id: work.result(reply) for prompt, reply in finished})
                    if time.monotonic() - saved_at > _SAVE_SECONDS:
                        saved_at = save()
        finally:
            save()
