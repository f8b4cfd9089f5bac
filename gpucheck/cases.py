"""The cases. A new one is a function under `@case()`, whose docstring's first line goes into the report."""

from collections.abc import Callable
from typing import Any

from gpucheck import shapes
from gpucheck.bench import Bench, Skipped
from gpucheck.procedures import check_decoding, check_training, measure
from gpucheck.runner import Case

CASES: list[Case] = []


def case(**options: Any) -> Callable[[Callable[[Bench], None]], None]:
    """`options` are the fields of `Case`."""
    return lambda function: CASES.append(Case(function, **options))


def _qwen(bench: Bench) -> dict[str, Any]:
    return bench.architecture("Qwen3-0.6B", num_hidden_layers=4)


@case()
def bf16(bench: Bench) -> None:
    """Packed loss and gradients in bf16, on 4 layers of Qwen3-0.6B."""
    check_training(bench, _qwen(bench), precision="bf16")


@case()
def fp16(bench: Bench) -> None:
    """Packed loss and gradients in fp16, on 4 layers of Qwen3-0.6B."""
    check_training(bench, _qwen(bench), precision="fp16")


@case()
def resume(bench: Bench) -> None:
    """A run that is stopped by SIGTERM and continued goes as an unbroken one does."""
    check_training(bench, _qwen(bench), stop_after=3)


@case()
def lora(bench: Bench) -> None:
    """LoRA's gradients, on 2 layers of Llama-3.2-1B."""
    check_training(bench, bench.architecture("Llama-3.2-1B", num_hidden_layers=2), lora=True)


@case()
def experts(bench: Bench) -> None:
    """A mixture of experts: 2 layers of Qwen3-30B-A3B, cut to 16 experts and 32,000 words."""
    cut = {"num_hidden_layers": 2, "num_experts": 16, "vocab_size": 32000}
    check_training(bench, bench.architecture("Qwen3-30B-A3B", **cut))


@case()
def window(bench: Bench) -> None:
    """A sliding window, wide heads and activation checkpointing, on 2 layers of Gemma-3-270M."""
    cut = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    check_training(bench, bench.architecture("Gemma-3-270M", **cut), "train.activation_checkpointing=true")


@case(seconds=240)
def compiled(bench: Bench) -> None:
    """train.compile=true, on 4 layers of Qwen3-0.6B."""
    if bench.toy and not bench.gpus:
        raise Skipped("on a CPU, compiling takes as long as all the other cases")
    check_training(bench, _qwen(bench), "train.compile=true")


@case()
def fsdp_one(bench: Bench) -> None:
    """FSDP on one rank."""
    check_training(bench, _qwen(bench), backend="fsdp")


@case()
def fsdp_all(bench: Bench) -> None:
    """FSDP on all GPUs."""
    check_training(bench, _qwen(bench), backend="fsdp", ranks=bench.all_ranks())


@case()
def ddp_all(bench: Bench) -> None:
    """DDP on all GPUs."""
    check_training(bench, _qwen(bench), backend="ddp", ranks=bench.all_ranks())


@case()
def decode_bf16(bench: Bench) -> None:
    """Greedy decoding under a shared prefix in bf16, on all GPUs."""
    check_decoding(bench, _qwen(bench), precision="bf16")


@case()
def decode_fp16(bench: Bench) -> None:
    """Greedy decoding under a shared prefix in fp16, on all GPUs."""
    check_decoding(bench, _qwen(bench), precision="fp16")


@case(alone=True)
def speed_full(bench: Bench) -> None:
    """Qwen3-0.6B in full on one GPU: uneven chats, 16 rows of 2,048 tokens a step."""
    bench.need_memory(20)
    model = bench.architecture("Qwen3-0.6B")
    measure(bench, model, shapes.chats, "backend=single", length=2048, rows=16, steps=(3, 8), peer_batch=16)


@case(alone=True, seconds=330)
def speed_lora(bench: Bench) -> None:
    """Llama-3-8B with LoRA, 2 rows of 4,096 a micro-batch. NeMo Automodel reports 12,473 on one H100."""
    bench.need_memory(70)
    model, ours = bench.architecture("Llama-3-8B"), ["backend=single", "train.micro_batch_size=2"]
    measure(bench, model, shapes.documents, *ours, length=4096, rows=4, steps=(2, 4), peer_batch=2, lora=True)


@case(alone=True)
def speed_all(bench: Bench) -> None:
    """Qwen3-1.7B in full under FSDP on all GPUs: 4 rows of 4,096 tokens a step on each."""
    bench.need_memory(30)
    ranks, model = bench.all_ranks(), bench.architecture("Qwen3-1.7B")
    ours = ["backend=fsdp", f"backend.processes={ranks}"]
    measure(bench, model, shapes.documents, *ours, length=4096, rows=4 * ranks, steps=(3, 6))
