"""The target that runs the model on this machine, in one worker per GPU."""

import dataclasses
import os
import time
from pathlib import Path
from typing import Any

from mixtune import console, files, generation
from mixtune.config.training import Adapter, Model, is_gguf
from mixtune.errors import JobFailed, UserError
from mixtune.generation import vllm
from mixtune.imports import require_extra
from mixtune.inference import json_schema
from mixtune.inference.ledger import Result
from mixtune.inference.targets.local import LocalInference, gguf
from mixtune.inference.work import Work
from mixtune.launch import devices
from mixtune.launch.local import run_ranks
from mixtune.models.locate import READABLE, ModelInfo, changes_base, locate

# Prompts are sorted by length within this many.
_WINDOW = 4096
# Each save waits for the disk.
_SAVE_SECONDS = 0.5
_NOT_PLAIN_LORA = (
    "use_dora",
    "trainable_token_indices",
    "modules_to_save",
    "target_parameters",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
)


def check(inference: LocalInference, model: Model, trains: bool) -> None:
    if is_gguf(inference.model):
        gguf.check(inference)
    wanted, per_worker = inference.processes or 1, inference.tensor_parallel
    if wanted * per_worker > 1 and 0 < (gpus := devices.gpu_count()) < wanted * per_worker:
        needs = "one" if per_worker == 1 else f"inference.tensor_parallel={per_worker}"
        raise UserError(
            f"inference.processes is {wanted}, and each needs {needs} of the {gpus} visible GPUs."
        )
    if inference.asks_for_vllm:
        require_extra("vllm", "inference.engine=vllm")
        _check_vllm(inference)
    if (schema := json_schema.read(inference.json_schema)) is not None:
        if model.tokenizer._target_:
            raise UserError(
                "inference.json_schema needs a transformers tokenizer, not model.tokenizer._target_."
            )
        json_schema.Grammar(schema)


def _vllm_problem(inference: LocalInference, info: ModelInfo | None = None) -> str | None:
    """Why vLLM cannot do this job, as far as that shows without importing it."""
    if inference.batch_tokens:
        return "it sizes its cache in bytes, and not by inference.batch_tokens"
    if inference.temperature > 2:
        return "it takes no inference.temperature above 2"
    if info and info.adapter:
        adapter = files.read_json(Path(info.adapter, "adapter_config.json"))
        ends = any(name in str(adapter.get("target_modules")) for name in ("embed_tokens", "lm_head"))
        is_plain = adapter.get("peft_type") == "LORA" and not any(map(adapter.get, _NOT_PLAIN_LORA))
        is_plain = is_plain and not changes_base(info.adapter)
        if inference.choices:  # In 0.32 the adapter's wrapper of the head fails on a prompt's positions.
            return "it cannot rate inference.choices with an adapter. A run keeps the merged model in model/"
        if ends or not is_plain or adapter["r"] > vllm.LORA_RANKS[-1]:
            return "it takes only plain LoRA on the layers. A run keeps the merged model in model/"
    return None


def _check_vllm(inference: LocalInference, info: ModelInfo | None = None) -> None:
    if problem := _vllm_problem(inference, info):
        raise UserError(f"vLLM cannot do this inference: {problem}. Or set inference.engine=native.")


def _engine(work: Work[LocalInference]) -> str:
    inference = work.inference
    if inference.asks_for_vllm:
        _check_vllm(inference, work.info)
        return "vllm"
    may_choose = (inference.engine, work.engine) == ("auto", "native")
    if not (may_choose and vllm.is_installed() and devices.gpu_count()):
        return work.engine
    if problem := _vllm_problem(inference, work.info):
        console.notice(f"the native engine is used, and not vLLM: {problem}.")
        return "native"
    console.notice("vLLM is installed, so it is used. inference.engine=native would not use it.")
    return "vllm"


def run(work: Work[LocalInference]) -> None:
    if work.local_model is None:
        gguf.run(work)
        return
    per_worker = work.inference.tensor_parallel
    processes = work.inference.processes or max(1, devices.gpu_count() // per_worker)
    processes = min(processes, work.ledger.counts().pending)
    job = dataclasses.replace(work, chosen_engine=_engine(work))
    run_ranks(f"{__name__}:worker", job, processes, gpus_each=per_worker)


def spec_of(work: Work[Any]) -> Any:
    """For loading the model as training would, a tensor at a time."""
    from mixtune.models.load import Spec

    info = work.info
    model = Model(info.name, info.revision, trust_remote_code=work.model.trust_remote_code)
    return Spec(model, Adapter(), 0, 1)


def selftest_of(work: Work[Any], make: bool) -> Any:
    """The model's stored self-test. If it has none, `make` computes one with this machine's libraries."""
    from mixtune.export.check import sample_ids
    from mixtune.models import load as models
    from mixtune.models.selftest import SelfTest, logits_of

    info = work.info
    test = SelfTest.read(info.adapter) if info.adapter else SelfTest.read(info.weights, info.commit)
    if test or not make or info.stored_as not in READABLE:
        return test
    ids = sample_ids(work.tokenizer, spec := spec_of(work))
    return SelfTest.of(ids, logits_of(models.load(spec, 0)[0], ids))


def _vllm_options(work: Work[LocalInference]) -> dict[str, Any]:
    inference, info = work.inference, work.info
    options: dict[str, Any] = {"tensor_parallel_size": inference.tensor_parallel}
    # What an adapter from elsewhere should give is found out with peft.
    options["selftest"] = selftest_of(work, make=bool(info.adapter))
    if inference.max_length:
        options["max_model_len"] = inference.max_length
    # Only a schema needs the adapter's own tokenizer, and vLLM logs errors as it reads one.
    needs_own = inference.json_schema or not locate(info.weights, info.commit, "the base").has_tokenizer
    if not (inference.json_schema or info.has_towers):
        options["skip_tokenizer_init"] = True
    elif name := work.model.tokenizer.name or (needs_own and info.has_tokenizer and info.adapter):
        options |= {"tokenizer": name, "tokenizer_revision": "main"}
    return options | inference.vllm


def load(work: Work[LocalInference], device: str, engine: str) -> Any:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    info = work.info
    try:
        return generation.find(engine).load_model(
            info.weights,
            work.inference.precision,
            device,
            info.adapter,
            revision=info.commit,
            trust_remote_code=work.model.trust_remote_code,
            **(_vllm_options(work) if engine == "vllm" else {}),
        )
    except torch.OutOfMemoryError:
        raise JobFailed(
            f"{info.name} does not fit on one GPU. Set inference.precision=bf16, or spread it over "
            "several with inference.engine=vllm and inference.tensor_parallel."
        ) from None
    except UserError:
        raise
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the model {info.name}: {error}") from None


def worker(job: Work) -> None:
    import torch

    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    work, engine, device = job, job.chosen_engine or job.engine, "cpu"
    if engine == "vllm":
        # It starts a group of its own on the GPUs that it sees, and CUDA must not be started before.
        if gpus := os.environ.get("CUDA_VISIBLE_DEVICES"):
            count, device = work.inference.tensor_parallel, "cuda"
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus.split(",")[rank * count :][:count])
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            os.environ.pop(name, None)
    elif torch.cuda.is_available():
        device = f"cuda:{rank}"
        torch.cuda.set_device(device)
    work.settings()  # A tokenizer that cannot load should say so before the weights take their time.
    model = load(work, device, engine)
    if engine == "native" and device == "cpu":
        tune_allocator(model)
    answer(work, model, rank, ranks)


def tune_allocator(model: Any) -> None:
    from mixtune.models import allocator

    layers = getattr(model.config.get_text_config(), "num_hidden_layers", 1)
    allocator.tune(model.device, 4 * model.num_parameters(exclude_embeddings=True) // layers)


def answer(work: Work[LocalInference], model: Any, rank: int = 0, ranks: int = 1, shown: bool = True) -> None:
    """Save a result for each pending record that falls to this rank."""
    settings = work.settings()
    module = generation.find(work.chosen_engine or work.engine)
    runner = module.create(model, work.outputs.answer, work.inference.batch_tokens, console.notice)
    unsaved: dict[int, Result] = {}

    def save() -> float:
        work.ledger.save(unsaved)
        unsaved.clear()
        refresh()
        return time.monotonic()

    with work.progress(shown=shown and rank == 0) as refresh:
        saved_at = 0.0
        try:
            for chats in work.ledger.pending(_WINDOW, rank, ranks):
                for finished in runner.run(work.inputs.encode(chats), settings):
                    unsaved.update({prompt.id: work.result(reply) for prompt, reply in finished})
                    if time.monotonic() - saved_at > _SAVE_SECONDS:
                        saved_at = save()
        finally:
            save()
