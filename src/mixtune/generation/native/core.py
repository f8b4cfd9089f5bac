"""The engine: picks a path for each prompt, and survives running out of memory."""

import gc
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from transformers import AutoConfig

from mixtune.generation.native import cpu
from mixtune.generation.native.attention import Prefill
from mixtune.generation.native.decoding import Decode
from mixtune.generation.native.packed import Finished, Packed
from mixtune.generation.native.plain import Plain
from mixtune.generation.native.prompts import Prompt, Settings
from mixtune.models import adapters, hub_kernels, wrappers
from mixtune.models.attention import Unsupported, has_window
from mixtune.models.rope import rope_switch
from mixtune.models.selftest import Mismatch, SelfTest

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CPU_CACHE_BYTES = 2 << 30


def load_model(name: str, precision: str, device: str, adapter: str | None = None, **options: Any) -> Any:
    dtype = fastest(device) if precision == "auto" else DTYPES[precision]
    model = from_pretrained(None, name, dtype, device, adapter, **options)
    if precision == "auto" and (problem := _unrankable(model)):
        print(f"notice: {problem} It is loaded in fp32 instead.", file=sys.stderr)
        del model
        gc.collect()
        return load_model(name, "fp32", device, adapter, **options)
    return verified(model, name, adapter, options.get("revision"))


def verified(model: Any, name: str, adapter: str | None, revision: str | None) -> Any:
    """`model`, if it passes the self-test that it was exported with."""
    if test := SelfTest.read(adapter) if adapter else SelfTest.read(name, revision):
        test.check_model(model)
    return model


def from_pretrained(
    kind: Any, name: str, dtype: torch.dtype, device: str, adapter: str | None, **options: Any
) -> Any:
    """`kind` is an auto class, or None for a causal LM. An adapter is merged in.

    `options` are `revision` and `trust_remote_code`."""
    hub_kernels.allow(options.get("trust_remote_code", False))
    config = AutoConfig.from_pretrained(name, **options)
    quantization = getattr(config, "quantization_config", None) or {}
    if quantization.get("quant_method") in hub_kernels.WIDENED:
        quantization["dequantize"] = True
    for key, value in hub_kernels.OWN_IMPLEMENTATIONS.items():
        setattr(config, f"_{key}", value)
    options |= {"config": config, "use_kernels": False, "output_loading_info": True}
    kind = kind or wrappers.generating_class(config)
    model, report = kind.from_pretrained(name, dtype=dtype, device_map=device, **options)
    wrappers.drop_towers(model)
    missing = report["missing_keys"] & model.state_dict().keys()
    if adapter:
        wrapper = adapters.load(model, adapter)
        saved = getattr(wrapper.peft_config["default"], "modules_to_save", None) or ()
        missing = {key for key in missing if not any(f".{module}." in f".{key}" for module in saved)}
        model = adapters.merge(wrapper)
    if missing:  # transformers would go on with random ones.
        raise Mismatch(
            f"it lacks {len(missing)} of the weights of a {type(model).__name__}, such as {min(missing)}."
        )
    hub_kernels.keep_soft_cap(model)
    return model.eval()


def fastest(device: str) -> torch.dtype:
    if device == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


@torch.no_grad()
def _unrankable(model: Any) -> str | None:
    """Some models, such as the small Pythias, have logits too large for half precision to rank."""
    if model.dtype == torch.float32:
        return None
    tokens = torch.tensor([[1, 2, 3, 4]], device=model.device)
    largest = model(input_ids=tokens, use_cache=False).logits.amax(-1).abs().max().item()
    if largest * torch.finfo(model.dtype).eps <= 2:  # Not if it is NaN.
        return None
    return (
        f"this model's logits reach {largest:.0f}, so {model.dtype} cannot tell likely tokens "
        "from unlikely ones."
    )


class Engine:
    """`batch_tokens` bounds the tokens whose keys and values are held at once; else memory decides."""

    def __init__(
        self,
        model: Any,
        decode: Decode | None = None,
        batch_tokens: int | None = None,
        notice: Callable[[str], None] = print,
    ) -> None:
        self.model = model
        self._decode = decode
        self._notice = notice
        config = model.config.get_text_config()
        stateful = getattr(model, "_is_stateful", False)
        rope_limit = rope_switch(config)
        masks = "attention_mask" in inspect.signature(model.forward).parameters
        self._plain = Plain(model, masks and not stateful and not rope_limit, rope_limit)
        self._packed = Packed(model)
        # Up to this length a chunk hides nothing, and rotary frequencies do not depend on the batch.
        limits = [getattr(config, "attention_chunk_size", None), rope_limit]
        self.fast_length: float = min(filter(None, limits), default=float("inf"))
        self._said_plain = False
        try:
            if stateful:
                raise Unsupported("it has recurrent state")
            token_bytes = self._probe(config)
        except Exception as error:  # Any model's code may fail in its own way on a packed row.
            reason = error if isinstance(error, Unsupported) else f"a trial raised {error!r:.200}"
            notice(f"{config.model_type} is run on the plain, slower path: {reason}.")
            self.fast_length, self._said_plain = 0, True
            token_bytes = 2 * model.dtype.itemsize * getattr(config, "hidden_size", 4096)
            token_bytes *= getattr(config, "num_hidden_layers", 32)
        if problem := _unrankable(model):
            notice(f"{problem} Set inference.precision=fp32.")
        on_gpu = model.device.type == "cuda"
        memory = torch.cuda.mem_get_info(model.device)[0] * 0.6 if on_gpu else _CPU_CACHE_BYTES
        self.batch_tokens = batch_tokens or max(1, int(memory // token_bytes))

    @torch.inference_mode()
    def _probe(self, config: Any) -> int:
        """Show that the fast path gives this model's own logits. Returns the bytes cached per token."""
        model = self.model
        for name in ("position_ids", "logits_to_keep"):
            if name not in inspect.signature(model.forward).parameters:
                raise Unsupported(f"it takes no {name}")
        kinds = set(getattr(config, "layer_types", None) or ())
        if kinds := kinds - {"full_attention", "sliding_attention", "chunked_attention"}:
            raise Unsupported(f"it has {', '.join(sorted(kinds))} layers")
        vocabulary = model.get_input_embeddings().weight.shape[0]
        tokens = [(7919 * index + 301) % vocabulary for index in range(7)]
        prefix = self._packed.prefix(tokens[:2])
        if len(prefix) < config.num_hidden_layers:
            raise Unsupported("its layers do not use transformers' attention interface")
        # The second sequence must see the prefix, and nothing of the first.
        prefill = Prefill(prefix, [2, 2], model.device)
        with cpu.transposed_linears(self._packed.linears):
            ours = prefill.run(model, tokens[3:], [2, 3, 2, 3], [2, 3]).float()
        # Then the window exists only in the mask that the model would make.
        if has_window(config) and not prefill.windowed:
            self.fast_length = min(self.fast_length, config.sliding_window)
        alone = torch.tensor([tokens[:2] + tokens[5:]], device=model.device)
        theirs = model(input_ids=alone, use_cache=False).logits[0, 2:].float()
        tolerance = 1e-3 if model.dtype == torch.float32 else 0.15
        if not (ours - theirs).norm() <= tolerance * theirs.norm():
            raise Unsupported("packed sequences gave other logits than single ones")
        return sum(states[:, 0].numel() * states.element_size() for layer in prefix for states in layer)

    def follow(self, model: Any) -> None:
        """Call it when the model's weights have changed. The keys and values that were kept are stale."""
        self._packed.prefix([])

    @torch.inference_mode()
    def run(self, prompts: Sequence[Prompt], settings: Settings) -> Iterator[Finished]:
        """Every prompt with its reply, once, as they finish. Ids must be unique."""
        vocabulary = self.model.get_input_embeddings().weight.shape[0]
        groups: dict[tuple[bool, bool], list[Prompt]] = {}
        for prompt in prompts:
            if problem := unusable(prompt, vocabulary):
                yield [(prompt, {"error": problem})]
            else:
                fast = len(prompt.tokens) + prompt.room(settings.max_new_tokens) <= self.fast_length
                groups.setdefault((fast, bool(prompt.choices)), []).append(prompt)
        for (fast, _), group in groups.items():
            if not fast and not self._said_plain:
                self._said_plain = True
                self._notice(
                    f"prompts that may pass the model's window of {self.fast_length} tokens are run on "
                    "the plain, slower path."
                )
            yield from self._within_memory(self._packed if fast else self._plain, group, settings)

    def _within_memory(
        self, path: Packed | Plain, prompts: list[Prompt], settings: Settings
    ) -> Iterator[Finished]:
        pending = {prompt.id: prompt for prompt in prompts}

        def size(prompt: Prompt) -> int:
            return len(prompt.tokens) + prompt.room(settings.max_new_tokens)

        def attempt(prompts: list[Prompt]) -> Iterator[Finished]:
            if prompts[0].choices:
                batches = path.score(prompts, self.batch_tokens)
            else:
                batches = path.generate(prompts, settings, self._decode, self.batch_tokens)
            try:
                for finished in batches:
                    for prompt, _ in finished:
                        del pending[prompt.id]
                    yield finished
                return
            except RuntimeError as error:
                if not out_of_memory(error):
                    raise
            # Only here, with the traceback gone, can the failed batch's tensors be freed.
            gc.collect()
            if self.model.device.type == "cuda":
                torch.cuda.empty_cache()

        yield from attempt(prompts)
        while pending:
            # If the longest cannot run even alone, the batch was not to blame and keeps its size.
            longest = max(pending.values(), key=size)
            yield from attempt([longest])
            if pending.pop(longest.id, None):
                yield [(longest, {"error": f"out of memory on this prompt of {len(longest.tokens)} tokens."})]
            elif pending:
                held = sum(sorted(map(size, pending.values()))[-self._packed.max_rows :])
                self.batch_tokens = max(1, min(self.batch_tokens, held) // 2)
                self._notice(f"out of memory; going on with inference.batch_tokens={self.batch_tokens}.")
            if pending:
                yield from attempt(list(pending.values()))


def unusable(prompt: Prompt, vocabulary: int) -> str | None:
    tokens = [*prompt.tokens, *itertools.chain(*prompt.choices)]
    if not prompt.tokens or not all(prompt.choices):
        return "the prompt or a choice has no tokens."
    if min(tokens) < 0 or max(tokens) >= vocabulary:
        return f"a token is outside the model's vocabulary of {vocabulary}."
    return None


def out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


create = Engine
