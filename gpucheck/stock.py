"""The reference: stock transformers and torch's AdamW, on one example at a time. It uses nothing of mixtune.

No limit is a fixed number. Each follows from how far stock transformers itself strays in 16 bits, on the
same device, model and data.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from gpucheck.shapes import FIRST_WORD, Example

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# How many times stock transformers' own rounding error is allowed.
SLACK = 3
_FP16_LOSS_SCALE = 1024.0

Tensors = dict[str, torch.Tensor]


def tokenizer(size: int) -> Any:
    """Token 7 is the word `w7`, so that text and ids can be told from each other."""
    names = ["<unk>", "<end>", *(f"w{id}" for id in range(FIRST_WORD, size))]
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({name: id for id, name in enumerate(names)}, "<unk>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="<unk>", eos_token="<end>", pad_token="<end>"
    )


@torch.no_grad()
def random_model(architecture: dict[str, Any], device: str, dtype: torch.dtype) -> Any:
    # Wide enough for attention to matter, so that a token which sees the wrong ones shows.
    spread = architecture["hidden_size"] ** -0.5
    config = transformers.AutoConfig.for_model(
        **architecture, initializer_range=spread, bos_token_id=None, eos_token_id=1, pad_token_id=1
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for value in model.parameters():
        if value.ndim == 1:  # A norm's weight of 1 would hide that it is left out.
            value += 0.1 * torch.randn_like(value)
    return model


def with_lora(model: Any) -> Any:
    import peft

    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    return peft.get_peft_model(model, settings)


@torch.no_grad()
def save_model(architecture: dict[str, Any], folder: Path, device: str, lora: bool) -> str:
    model, words = random_model(architecture, device, torch.bfloat16), tokenizer(architecture["vocab_size"])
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


def _load(path: Path, device: str, precision: str) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        path.with_name("base"),
        dtype=DTYPES[precision],
        attn_implementation="eager",
        experts_implementation="eager",
    )
    if path.name == "adapter":
        import peft

        model = peft.PeftModel.from_pretrained(model, path, is_trainable=True).get_base_model()
    return model.to(device)


def _train(
    path: Path,
    examples: list[Example],
    device: str,
    precision: str,
    steps: int,
    lr: float,
    forget: int | None,
) -> dict[str, Tensors]:
    """Every step is on all `examples`. After step `forget`, the optimizer's state is lost."""
    model = _load(path, device, precision)
    trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
    master = {name: value.detach().float().clone() for name, value in trained.items()}
    optimizer = torch.optim.AdamW(master.values(), lr, weight_decay=0.0, foreach=False)
    targets = sum(label != -100 for example in examples for label in example["labels"][1:])
    scale, losses = _FP16_LOSS_SCALE if precision == "fp16" else 1.0, torch.zeros(steps)
    for step in range(steps):
        if step == forget:
            optimizer.state.clear()
        for value in master.values():
            value.grad = torch.zeros_like(value)
        for example in examples:
            inputs = {name: torch.tensor([values], device=device) for name, values in example.items()}
            loss = model(**inputs, num_items_in_batch=targets, use_cache=False).loss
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
    for file in (run / "checkpoints" / f"step-{len(losses):06d}").glob("*.safetensors"):
        for key, value in load_file(file).items():
            part, _, name = key.partition("/")
            state.setdefault(part, {})[name] = value
    return state


def _distance(found: Tensors, exact: Tensors, origin: Tensors | None = None) -> tuple[float, float]:
    """The relative error of all tensors together, and of the worst one. NaN stays NaN."""
    if found.keys() != exact.keys():
        raise ValueError(f"only one side trains {', '.join(sorted(found.keys() ^ exact.keys()))}")
    errors = torch.stack([(found[name] - value).norm() for name, value in exact.items()])
    sizes = torch.stack([(value - origin[name] if origin else value).norm() for name, value in exact.items()])
    return (errors.norm() / sizes.norm()).item(), (errors / sizes.clamp(min=1e-30)).max().item()


def _errors(found: dict[str, Tensors], exact: dict[str, Tensors], start: Tensors | None) -> dict[str, float]:
    errors = {"loss": _distance(found["loss"], exact["loss"])[0]}
    # After one step without clipping, AdamW's first moment is a tenth of the gradient.
    part, name = ("exp_avg_sq", "second moments") if start else ("exp_avg", "gradients")
    errors[name], errors[f"{name}, worst tensor"] = _distance(found[part], exact[part])
    if start:
        errors["change of the weights"] = _distance(found["weight"], exact["weight"], start)[0]
    return errors


def _joined(examples: list[Example]) -> list[Example]:
    """The rows of `shapes.pairs` as single examples, in which the second sees the first."""
    rows = zip(examples[::2], examples[1::2], strict=True)
    return [{name: first[name] + second[name] for name in first} for first, second in rows]


def compare_training(
    run: Path,
    losses: list[float],
    path: Path,
    examples: list[Example],
    device: str,
    precision: str,
    lr: float,
    stopped_at: int | None = None,
) -> list[dict[str, Any]]:
    """The fault is that examples see each other or, with `stopped_at`, that the optimizer starts afresh."""
    torch.set_float32_matmul_precision("highest")
    steps, start = len(losses), None
    if steps > 1:
        start = {name: value.detach() for name, value in _load(path, "cpu", "fp32").named_parameters()}
    exact = _train(path, examples, device, "fp32", steps, lr, None)
    ours = _errors(_checkpoint(run, losses), exact, start)
    noise = _errors(_train(path, examples, device, precision, steps, lr, None), exact, start)
    faulty = examples if stopped_at else _joined(examples)
    fault = _errors(_train(path, faulty, device, "fp32", steps, lr, stopped_at), exact, start)
    # The rounding errors of a mean may cancel by luck, so each limit has a floor.
    floor = max(torch.finfo(DTYPES[precision]).eps, 1e-4)
    limits = {name: SLACK * error + floor / (8 if name == "loss" else 1) for name, error in noise.items()}
    return [
        {"name": name, "error": ours[name], "stock": noise[name], "limit": limits[name], "fault": fault[name]}
        for name in ours
    ]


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
