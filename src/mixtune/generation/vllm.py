"""vLLM in this process. It is given token ids, and mixtune's own rules end its replies."""

import dataclasses
import importlib.util
import os
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mixtune import files
from mixtune.errors import UserError
from mixtune.generation.native.prompts import Prompt, Reply, Settings
from mixtune.launch.local import LOOPBACK

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
SHARE_IN_TRAINING = 0.3  # Of a GPU's memory, for its weights and its cache.
CPU_CACHE_BYTES = 2 << 30  # By itself it would take most of the host's memory.
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # Else each worker needs a NUMA node to itself.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}


def is_installed() -> bool:
    return importlib.util.find_spec("vllm") is not None


@dataclasses.dataclass
class Loaded:
    engine: Any
    adapter: Any


def load_model(
    name: str, precision: str, device: str, adapter: str | None, selftest: Any = None, **options: Any
) -> Loaded:
    """`options` go to `vllm.LLM`. It takes the GPUs that are visible."""
    os.environ.update(_ENVIRONMENT | dict(os.environ))
    from vllm import LLM
    from vllm.lora.request import LoRARequest

    on_cpu = device == "cpu"
    defaults: dict[str, Any] = {
        "dtype": _DTYPES.get(precision, "float32" if on_cpu else "auto"),
        "generation_config": "vllm",  # And not the model's, with a repetition penalty of its own.
        "language_model_only": True,  # Else a multimodal model needs its processor, and memory for images.
        "max_model_len": -1,  # As long as fits.
        "structured_outputs_config": {"backend": "guidance"},
        "use_tqdm_on_load": False,
    }
    if on_cpu:  # Compiling there takes minutes.
        defaults |= {"enforce_eager": True, "kv_cache_memory_bytes": CPU_CACHE_BYTES}
    if adapter:
        rank = files.read_json(Path(adapter, "adapter_config.json"))["r"]
        defaults |= {"enable_lora": True, "max_lora_rank": min(size for size in LORA_RANKS if size >= rank)}
    try:
        engine = LLM(name, **defaults | options).llm_engine
    except (TypeError, ValueError, NotImplementedError) as error:
        raise UserError(
            f"vLLM cannot load {name}: {error}\nChange its arguments under inference.vllm, or set "
            "inference.engine=native."
        ) from None
    loaded = Loaded(engine, adapter and LoRARequest("adapter", 1, adapter))
    if selftest:
        _verify(loaded, selftest)
    return loaded


def _verify(model: Loaded, test: Any) -> None:
    """vLLM silently skips adapter tensors whose names it does not know."""
    import safetensors.torch

    config, logprobs = model.engine.model_config, _logprobs(model, test)
    try:
        test.check(logprobs, config.dtype, bool(config.quantization))
    except ValueError as error:
        raise ValueError(f"under vLLM, {error} Or set inference.engine=native.") from None
    if model.adapter and logprobs.equal(_logprobs(Loaded(model.engine, None), test)):
        tensors = safetensors.torch.load_file(Path(model.adapter.lora_path, "adapter_model.safetensors"))
        if any(value.any() for name, value in tensors.items() if "lora_B" in name):
            raise ValueError(
                "vLLM ignores this adapter. Set inference.engine=native, or score the merged model."
            )


def _logprobs(model: Loaded, test: Any) -> Any:
    """The self-test tokens' log-probs. A token outside the top 20 gets the lowest of those."""
    import torch

    engine, logprobs = Engine(model, str, None, print), torch.tensor(test.logprobs)
    for at in range(min(len(test.input_ids), model.engine.model_config.max_model_len - 1)):
        engine._add(f"selftest/{at}", test.input_ids[: at + 1], max_tokens=1, temperature=0, logprobs=20)
    for output in (x for outputs in engine._steps() for x in outputs if x.finished):
        at, (rated,) = int(output.request_id.rpartition("/")[2]), output.outputs[0].logprobs
        least = min(x.logprob for x in rated.values())
        logprobs[at] = torch.tensor([rated[id].logprob if id in rated else least for id in test.tokens[at]])
    return logprobs


@dataclasses.dataclass
class Engine:
    model: Loaded
    decode: Callable[[list[int]], str]
    batch_tokens: int | None
    notice: Callable[[str], None]

    def run(self, prompts: Sequence[Prompt], settings: Settings) -> Iterator[list[tuple[Prompt, Reply]]]:
        from mixtune.generation.native.core import unusable

        config = self.model.engine.model_config
        vocabulary, limit = config.get_vocab_size(), config.max_model_len
        usable = []
        for prompt in prompts:
            reason = unusable(prompt, vocabulary)
            if len(prompt.tokens) + prompt.room(settings.max_new_tokens) > limit:
                reason = f"the prompt and its output pass the {limit} tokens that vLLM has room for."
            if reason:
                yield [(prompt, {"error": reason})]
            else:
                usable.append(prompt)
        if usable:
            yield from self._score(usable) if usable[0].choices else self._generate(usable, settings)

    def _add(self, name: str, tokens: list[int], **settings: Any) -> None:
        from vllm import SamplingParams
        from vllm.exceptions import VLLMClientError

        try:
            parameters = SamplingParams(detokenize=False, **settings)
            prompt = {"prompt_token_ids": tokens}
            self.model.engine.add_request(name, prompt, parameters, lora_request=self.model.adapter)
        except VLLMClientError as error:
            raise UserError(f"vLLM refuses this inference: {error}") from None

    def _steps(self) -> Iterator[list[Any]]:
        while self.model.engine.has_unfinished_requests():
            yield self.model.engine.step()

    def _generate(self, prompts: list[Prompt], settings: Settings) -> Iterator[list[tuple[Prompt, Reply]]]:
        from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

        from mixtune.generation.native.decoding import Draft

        plain = dataclasses.replace(settings, grammar=None)
        drafts = {str(prompt.id): Draft(prompt, plain, self.decode) for prompt in prompts}
        for name, draft in drafts.items():
            seed = random.Random(f"{settings.seed}/{name}").getrandbits(31) if settings.temperature else None
            self._add(
                name,
                draft.prompt.tokens,
                max_tokens=settings.max_new_tokens,
                temperature=settings.temperature,
                top_p=settings.top_p,
                seed=seed,
                logprobs=0 if settings.logprobs else None,
                stop_token_ids=settings.stop_ids,
                ignore_eos=not settings.grammar,  # A grammar ends in the tokenizer's end token.
                structured_outputs=settings.grammar and StructuredOutputsParams(json=settings.grammar.schema),
                output_kind=RequestOutputKind.DELTA,
            )
        for outputs in self._steps():
            finished = []
            for output in outputs:
                draft, (new,) = drafts[output.request_id], output.outputs
                for at, token in enumerate(new.token_ids):
                    if not draft.reply:
                        draft.add(token, new.logprobs[at][token].logprob if settings.logprobs else 0.0)
                if output.finished and not draft.reply:
                    if new.finish_reason == "stop":
                        draft.reply = {"tokens": draft.tokens[:-1], "finish": "stop"}
                    else:
                        draft.reply = {"error": f"vLLM gave up on it ({new.finish_reason})."}
                if draft.reply:
                    finished.append((draft.prompt, draft.reply))
                    if not output.finished:  # At a stop string, which counts only after any reasoning.
                        self.model.engine.abort_request([output.request_id])
            yield finished

    def _score(self, prompts: list[Prompt]) -> Iterator[list[tuple[Prompt, Reply]]]:
        from mixtune.generation.native.decoding import scored

        asked, totals = {}, dict[int, dict[int, float]]()
        for prompt in prompts:
            for index, choice in enumerate(prompt.choices):
                asked[name := f"{prompt.id}/{index}"] = prompt, index
                self._add(name, prompt.tokens + choice, max_tokens=1, temperature=0, prompt_logprobs=0)
        for outputs in self._steps():
            for output in (x for x in outputs if x.finished):
                prompt, index = asked[output.request_id]
                rated = zip(prompt.choices[index], output.prompt_logprobs[len(prompt.tokens) :], strict=True)
                scores = totals.setdefault(prompt.id, {})
                scores[index] = sum(x[token].logprob for token, x in rated)
                if len(scores) == len(prompt.choices):
                    yield [(prompt, scored([scores[at] for at in sorted(scores)]))]


create = Engine
