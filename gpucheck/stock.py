"""The reference: stock transformers and torch's AdamW, on one example at a time. It uses nothing of mixtune.

No limit is a fixed number. Each follows from how far stock transformers itself strays in 16 bits, on the
same device, model and data.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tokenizers
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from gpucheck.shapes import CLASSES, END, FIRST_WORD, IGNORED, Example

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# How many times stock transformers' own rounding error is allowed.
SLACK = 3
_FP16_LOSS_SCALE = 1024.0
_BETA = 0.1
_ERROR_IN_8_BITS = 0.03  # Of AdamW's update: bitsandbytes' codes are up to so far apart.
# The objectives whose model is no causal one.
_READERS = {
    "masked": transformers.AutoModelForMaskedLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "classify": transformers.AutoModelForSequenceClassification,
}

Tensors = dict[str, torch.Tensor]
Loss = Callable[[Any], Iterator[torch.Tensor]]  # From a model to the parts of a step's loss.


def tokenizer(size: int, kind: str = "causal") -> Any:
    """Token 7 is the word `w7`, so that text and ids can be told from each other."""
    names = ["<unk>", "<end>", *(f"w{id}" for id in range(FIRST_WORD, size))]
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({name: id for id, name in enumerate(names)}, "<unk>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if kind in _READERS:
        words.post_processor = tokenizers.processors.TemplateProcessing(
            single="<end> $A <end>", special_tokens=[("<end>", END)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="<unk>", mask_token="<unk>", eos_token="<end>", pad_token="<end>"
    )


def save_byte_tokenizer(path: Path) -> None:
    """In place of the words, as a grammar needs to spell any text."""
    names = ["<unk>", "<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({name: id for id, name in enumerate(names)}, []))
    letters.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<end>").save_pretrained(path)


@torch.no_grad()
def random_model(architecture: dict[str, Any], device: str, dtype: torch.dtype, kind: str = "causal") -> Any:
    # Wide enough for attention to matter, so that a token which sees the wrong ones shows.
    spread = (architecture.get("d_model") or architecture["hidden_size"]) ** -0.5
    config = transformers.AutoConfig.for_model(
        **architecture, initializer_range=spread, bos_token_id=None, eos_token_id=END, pad_token_id=END
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = _READERS.get(kind, transformers.AutoModelForCausalLM).from_config(config, dtype=dtype)
    for value in model.parameters():
        if value.ndim == 1:  # A norm's weight of 1 would hide that it is left out.
            value += 0.1 * torch.randn_like(value)
    return model


def with_lora(model: Any) -> Any:
    import peft

    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    return peft.get_peft_model(model, settings)


@torch.no_grad()
def save_model(architecture: dict[str, Any], folder: Path, device: str, lora: bool, kind: str) -> str:
    model = random_model(architecture, device, torch.bfloat16, kind)
    words = tokenizer(architecture["vocab_size"], kind)
    if kind == "classify":  # mixtune keeps the weights of classes that it knows by name.
        model.config.id2label = dict(enumerate(CLASSES))
    model.save_pretrained(path := folder / "base", max_shard_size="4GB")
    words.save_pretrained(path)
    if lora:
        model = with_lora(model)
        for name, value in model.named_parameters():
            if "lora_B" in name:  # At its usual 0, A would get no gradient.
                value.normal_(std=0.02)
        model.peft_config["default"].base_model_name_or_path = str(path)
        model.save_pretrained(path := folder / "adapter", save_embedding_layers=False)
        words.save_pretrained(path)
    return str(path)


@torch.no_grad()
def round_base(path: Path, device: str, kind: str) -> None:
    """Give the base's linear layers the values that bitsandbytes would keep of them."""
    from bitsandbytes import functional

    model = transformers.AutoModelForCausalLM.from_pretrained(path.with_name("base"), dtype=torch.float32)
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            if kind == "int8":
                codes, scales, _ = functional.int8_vectorwise_quant(layer.weight.to(device).half())
                rounded = functional.int8_vectorwise_dequant(codes, scales)
            else:
                rounded = functional.dequantize_4bit(
                    *functional.quantize_4bit(layer.weight.to(device), quant_type=kind)
                )
            layer.weight.data = rounded.cpu()
    model.save_pretrained(path.with_name("base"))


def _load(path: Path, device: str, precision: str) -> Any:
    (name,) = transformers.AutoConfig.from_pretrained(path.with_name("base")).architectures
    model = getattr(transformers, name).from_pretrained(
        path.with_name("base"),
        dtype=DTYPES[precision],
        attn_implementation="eager",
        experts_implementation="eager",
    )
    if path.name == "adapter":
        import peft

        model = peft.PeftModel.from_pretrained(model, path, is_trainable=True).get_base_model()
    return model.to(device)


def _summed(model: Any, example: Example) -> torch.Tensor:
    """The loss of all its labels."""
    inputs = {name: torch.tensor([values], device=model.device) for name, values in example.items()}
    return model(**inputs).loss.float() * (inputs["labels"] != IGNORED).sum()


def _mean_loss(examples: list[Example]) -> Loss:
    labels = sum(label != IGNORED for example in examples for label in example["labels"])
    return lambda model: (_summed(model, example) / labels for example in examples)


def _preference_loss(kind: str, first: Any, sides: list[Example]) -> Loss:
    """The sides alternate, chosen and rejected. `first` is the reference model."""
    with torch.no_grad():
        before = torch.stack([_summed(first, side) for side in sides]).view(-1, 2)

    def parts(model: Any) -> Iterator[torch.Tensor]:
        for at, earlier in enumerate(before):
            good, bad = _BETA * (earlier - torch.stack([_summed(model, sides[2 * at + i]) for i in (0, 1)]))
            # KTO's estimate of the divergence is 0 in the first step.
            loss = -F.logsigmoid(good - bad) if kind == "dpo" else (F.sigmoid(-good) + F.sigmoid(bad)) / 2
            yield loss / len(before)

    return parts


def _policy_loss(kind: str, first: Any, replies: list[Any]) -> Loss:
    """Each token's advantage, times its probability over that under `first`, which sampled it."""

    def logprobs(model: Any, each: Any) -> torch.Tensor:
        ids = torch.tensor(each["prompt"] + each["reply"], device=model.device)
        logits = model(ids[None]).logits[0, len(each["prompt"]) - 1 : -1].float() / each["temperature"]
        return -F.cross_entropy(logits, ids[len(each["prompt"]) :], reduction="none")

    with torch.no_grad():
        sampled = [logprobs(first, each) for each in replies]
    tokens = sum(map(len, sampled))
    return lambda model: (
        -each["advantage"] * (logprobs(model, each) - before).exp().sum() / tokens
        for each, before in zip(replies, sampled, strict=True)
    )


def _train(
    path: Path,
    parts: Loss,
    device: str,
    precision: str,
    steps: int,
    lr: float,
    forget: int | None,
) -> dict[str, Tensors]:
    """Every step is on all the `parts`. After step `forget`, the optimizer's state is lost."""
    model = _load(path, device, precision)
    trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
    master = {name: value.detach().float().clone() for name, value in trained.items()}
    optimizer = torch.optim.AdamW(master.values(), lr, weight_decay=0.0, foreach=False)
    scale, losses = _FP16_LOSS_SCALE if precision == "fp16" else 1.0, torch.zeros(steps)
    for step in range(steps):
        if step == forget:
            optimizer.state.clear()
        for value in master.values():
            value.grad = torch.zeros_like(value)
        for loss in parts(model):
            (loss * scale).backward()
            losses[step] += loss.item()
            for name, value in trained.items():
                if value.grad is not None:
                    master[name].grad += value.grad.float() / scale
                    value.grad = None
        optimizer.step()
        for name, value in trained.items():
            value.data.copy_(master[name])
    state = {"loss": {str(step): loss for step, loss in enumerate(losses)}}
    for part in ("exp_avg", "exp_avg_sq"):
        state[part] = {name: optimizer.state[value][part].cpu() for name, value in master.items()}
    return state | {"weight": {name: value.cpu() for name, value in master.items()}}


def _checkpoint(run: Path, losses: list[float]) -> dict[str, Tensors]:
    state = {"loss": {str(step): torch.tensor(loss) for step, loss in enumerate(losses)}}
    # The files are in the order of the ranks, and so of the rows that FSDP gave them.
    for file in sorted((run / "checkpoints" / f"step-{len(losses):06d}").glob("*.safetensors")):
        for key, value in load_file(file).items():
            part, _, name = key.partition("/")
            before = state.setdefault(part, {}).get(name)
            state[part][name] = value if before is None else torch.cat([before, value])
    return state


def _distance(found: Tensors, exact: Tensors, origin: Tensors | None = None) -> tuple[float, float]:
    """The relative error of all tensors together, and of the worst one. NaN stays NaN."""
    if found.keys() != exact.keys():
        raise ValueError(f"only one side trains {', '.join(sorted(found.keys() ^ exact.keys()))}")
    errors = torch.stack([(found[name] - value).norm() for name, value in exact.items()])
    sizes = torch.stack([(value - origin[name] if origin else value).norm() for name, value in exact.items()])
    # Some gradients, such as that of a key's bias, are 0 but for rounding.
    worst = (errors / sizes)[~(sizes < 1e-6 * sizes.max())]
    return (errors.norm() / sizes.norm()).item(), worst.max().item()


def _errors(found: dict[str, Tensors], exact: dict[str, Tensors], start: Tensors | None) -> dict[str, float]:
    errors = {"loss": _distance(found["loss"], exact["loss"])[0]}
    # After one step without clipping, AdamW's first moment is a tenth of the gradient.
    part, name = ("exp_avg_sq", "second moments") if start else ("exp_avg", "gradients")
    errors[name], errors[f"{name}, worst tensor"] = _distance(found[part], exact[part])
    if start:
        errors["change of the weights"] = _distance(found["weight"], exact["weight"], start)[0]
    return errors


def compare_training(
    run: Path,
    losses: list[float],
    path: Path,
    examples: list[Example],
    faulty: list[Example],
    device: str,
    precision: str,
    lr: float,
    stopped_at: int | None = None,
    kind: str = "causal",
) -> list[dict[str, Any]]:
    """The fault is to train on `faulty` and, with `stopped_at`, to start the optimizer afresh there."""
    torch.set_float32_matmul_precision("highest")
    steps, start = len(losses), None
    if steps > 1:
        start = {name: value.detach() for name, value in _load(path, "cpu", "fp32").named_parameters()}
    with_first = {"dpo": _preference_loss, "kto": _preference_loss, "grpo": _policy_loss}.get(kind)
    right, wrong = (
        with_first(kind, _load(path, device, "fp32"), each) if with_first else _mean_loss(each)
        for each in (examples, faulty)
    )
    exact = _train(path, right, device, "fp32", steps, lr, None)
    ours = _errors(_checkpoint(run, losses), exact, start)
    noise = _errors(_train(path, right, device, precision, steps, lr, None), exact, start)
    fault = _errors(_train(path, wrong, device, "fp32", steps, lr, stopped_at), exact, start)
    # The rounding errors of a mean may cancel by luck, so each limit has a floor.
    floor = max(torch.finfo(DTYPES[precision]).eps, 1e-4)
    limits = {name: SLACK * error + floor / (8 if name == "loss" else 1) for name, error in noise.items()}
    return [
        {"name": name, "error": ours[name], "stock": noise[name], "limit": limits[name], "fault": fault[name]}
        for name in ours
    ]


def compare_8_bits(
    run: Path,
    losses: list[float],
    path: Path,
    examples: list[Example],
    device: str,
    precision: str,
    lr: float,
) -> list[dict[str, Any]]:
    """How far the weights are from exact AdamW's. The fault is to lose the state before the last step."""
    start = {name: value.detach() for name, value in _load(path, "cpu", "fp32").named_parameters()}
    steps, parts = len(losses), _mean_loss(examples)
    exact = _train(path, parts, device, "fp32", steps, lr, None)["weight"]
    states = [
        _checkpoint(run, losses),
        _train(path, parts, device, precision, steps, lr, None),
        _train(path, parts, device, "fp32", steps, lr, steps - 1),
    ]
    error, noise, fault = (_distance(each["weight"], exact, start)[0] for each in states)
    limit = noise + _ERROR_IN_8_BITS
    return [{"name": "change of the weights", "error": error, "stock": noise, "limit": limit, "fault": fault}]


def _logits(model: Any, prompts: list[list[int]], replies: list[list[int]]) -> Iterator[torch.Tensor]:
    """For each reply, the logits from which its tokens were chosen."""
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = torch.tensor([prompt + reply[:-1]], device=model.device)
        yield model(input_ids=ids, logits_to_keep=len(reply), use_cache=False).logits[0].float()


@torch.no_grad()
def compare_decoding(
    path: Path, prompts: list[list[int]], replies: list[list[int]], prefix: int, device: str, precision: str
) -> list[dict[str, Any]]:
    """Rounding may swap near ties, so a token need only be nearly the likeliest, given those before it."""
    torch.set_float32_matmul_precision("highest")

    def shortfall(logits: list[torch.Tensor], chosen: list[torch.Tensor]) -> float:
        gaps = [
            each.amax(-1) - each.gather(-1, ids[:, None])[:, 0]
            for each, ids in zip(logits, chosen, strict=True)
        ]
        return torch.cat(gaps).max().item()

    model = _load(path, device, "fp32")
    exact = list(_logits(model, prompts, replies))
    rounded = list(_logits(_load(path, device, precision), prompts, replies))
    blind = [each.argmax(-1) for each in _logits(model, [prompt[prefix:] for prompt in prompts], replies)]
    noise = (
        torch.cat([(low - high).abs().amax(-1) for low, high in zip(rounded, exact, strict=True)])
        .max()
        .item()
    )
    return [
        {
            "name": "logit below the best",
            "error": shortfall(exact, [torch.tensor(reply, device=device) for reply in replies]),
            "stock": shortfall(exact, [each.argmax(-1) for each in rounded]),
            "limit": SLACK * noise,
            "fault": shortfall(exact, blind),
        }
    ]
