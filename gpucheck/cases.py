"""The cases. A new one is a function under `@case()`, whose docstring's first line goes into the report."""

from collections.abc import Callable
from typing import Any

from gpucheck import shapes
from gpucheck.bench import Bench, Skipped
from gpucheck.procedures import (
    check_8_bits,
    check_decoding,
    check_json,
    check_objective,
    check_rewards,
    check_selection,
    check_training,
    measure,
)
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
def resume_sharded(bench: Bench) -> None:
    """The same under FSDP on all GPUs, each of which saves and reads its own part."""
    check_training(bench, _qwen(bench), stop_after=3, backend="fsdp", ranks=max(1, len(bench.gpus)))


@case()
def lora(bench: Bench) -> None:
    """LoRA's gradients, on 2 layers of Llama-3.2-1B."""
    check_training(bench, bench.architecture("Llama-3.2-1B", num_hidden_layers=2), lora=True)


@case()
def qlora_nf4(bench: Bench) -> None:
    """QLoRA's gradients in 4 bits, on 2 layers of Llama-3.2-1B."""
    bench.need("bitsandbytes")
    check_training(bench, bench.architecture("Llama-3.2-1B", num_hidden_layers=2), lora=True, quantize="nf4")


@case()
def qlora_int8_fsdp(bench: Bench) -> None:
    """The same in 8 bits, under FSDP on one rank."""
    bench.need("bitsandbytes")
    bench.need("torch", "2.13")
    model = bench.architecture("Llama-3.2-1B", num_hidden_layers=2)
    check_training(bench, model, lora=True, quantize="int8", backend="fsdp")


@case()
def adamw_8bit(bench: Bench) -> None:
    """Three steps of AdamW with 8-bit moments, on 4 layers of Qwen3-0.6B."""
    bench.need("bitsandbytes")
    check_8_bits(bench, _qwen(bench) | ({"intermediate_size": 256} if bench.toy else {}))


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


@case()
def soft_cap(bench: Bench) -> None:
    """Attention whose scores are capped, on 2 layers of Gemma-2-2B with 32,000 words and a shorter window."""
    cut = {"num_hidden_layers": 2, "vocab_size": 32000, "sliding_window": 256, "attn_logit_softcapping": 2.0}
    check_training(bench, bench.architecture("Gemma-2-2B", **cut))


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
def shared_rows(bench: Bench) -> None:
    """Two GPUs that share each row, with a sliding window and one key head: 2 layers of Gemma-3-270M."""
    bench.all_ranks()
    cut = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    model = bench.architecture("Gemma-3-270M", **cut)
    check_training(bench, model, "backend.context_parallel=2", backend="fsdp", ranks=2)


@case(alone=True, seconds=240)
def slurm(bench: Bench) -> None:
    """FSDP in a job of this machine's Slurm, on one GPU of its default partition."""
    if "slurm" not in bench.named:
        raise Skipped("it submits a job, so it runs only when named")
    job = ["launcher=slurm", "launcher.time=4", "launcher.save_seconds=1", "launcher.max_requeues=0"]
    check_training(bench, _qwen(bench), *job, *["launcher.gpus=1"] * bool(bench.gpus), backend="fsdp")


@case()
def ddp_all(bench: Bench) -> None:
    """DDP on all GPUs."""
    check_training(bench, _qwen(bench), backend="ddp", ranks=bench.all_ranks())


@case()
def dpo(bench: Bench) -> None:
    """DPO, with its references, on 4 layers of Qwen3-0.6B."""
    check_objective(bench, _qwen(bench), "dpo")


@case()
def kto(bench: Bench) -> None:
    """KTO, with its references, on 4 layers of Qwen3-0.6B."""
    check_objective(bench, _qwen(bench), "kto")


@case()
def grpo(bench: Bench) -> None:
    """GRPO's sampling and gradients at a temperature, with a KL term, on 4 layers of Qwen3-0.6B."""
    check_rewards(bench, _qwen(bench), "backend=single")


@case()
def masked(bench: Bench) -> None:
    """Masked language modelling, on 4 layers of BERT-base."""
    check_objective(bench, bench.architecture("BERT-base", num_hidden_layers=4), "masked")


@case()
def seq2seq(bench: Bench) -> None:
    """An encoder and a decoder, each 2 layers of T5-base."""
    check_objective(bench, bench.architecture("T5-base", num_layers=2), "seq2seq")


@case()
def classify(bench: Bench) -> None:
    """Classification, on 4 layers of BERT-base."""
    check_objective(bench, bench.architecture("BERT-base", num_hidden_layers=4), "classify")


@case()
def best_step(bench: Bench) -> None:
    """Muon under FSDP, scored as it trains, exports the step that scored best."""
    check_selection(bench, _qwen(bench), "optimizer=muon", "backend=fsdp")


@case()
def decode_bf16(bench: Bench) -> None:
    """Greedy decoding under a shared prefix in bf16, on all GPUs."""
    check_decoding(bench, _qwen(bench), precision="bf16")


@case()
def decode_fp16(bench: Bench) -> None:
    """Greedy decoding under a shared prefix in fp16, on all GPUs."""
    check_decoding(bench, _qwen(bench), precision="fp16")


@case()
def decode_json(bench: Bench) -> None:
    """Samples under a JSON Schema."""
    check_json(bench, _qwen(bench), "native")


def _for_vllm(bench: Bench) -> dict[str, Any]:
    """It has no kernel for a toy's narrow heads."""
    return _qwen(bench) | {"head_dim": 128}


@case(alone=True, seconds=240)
def vllm(bench: Bench) -> None:
    """Greedy decoding by vLLM in bf16."""
    check_decoding(bench, _for_vllm(bench), "inference.processes=1", precision="bf16", engine="vllm")


@case(alone=True, seconds=240)
def grpo_vllm(bench: Bench) -> None:
    """GRPO under FSDP on all GPUs, each with a vLLM that samples."""
    bench.need("vllm")
    ranks = f"backend.processes={max(1, len(bench.gpus))}"
    check_rewards(bench, _for_vllm(bench), "objective.engine=vllm", "backend=fsdp", ranks)


@case(alone=True, seconds=240)
def vllm_json(bench: Bench) -> None:
    """Samples under a JSON Schema, by a vLLM on each GPU."""
    check_json(bench, _for_vllm(bench), "vllm")


@case(alone=True, seconds=240)
def vllm_parallel(bench: Bench) -> None:
    """Greedy decoding by one vLLM on two GPUs."""
    bench.all_ranks()
    overrides = ["inference.processes=1", "inference.tensor_parallel=2"]
    check_decoding(bench, _for_vllm(bench), *overrides, precision="bf16", engine="vllm")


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


@case(alone=True, seconds=240)
def speed_qlora(bench: Bench) -> None:
    """Llama-3-8B with QLoRA, 2 rows of 2,048 a micro-batch. torchtune reports 2,413 on one RTX 4090."""
    bench.need("bitsandbytes")
    bench.need_memory(22)
    model, ours = bench.architecture("Llama-3-8B"), ["backend=single", "train.micro_batch_size=2"]
    ours += ["model.quantize=nf4", "train.activation_checkpointing=true"]
    measure(bench, model, shapes.documents, *ours, length=2048, rows=2, steps=(2, 4), lora=True)


@case(alone=True)
def speed_all(bench: Bench) -> None:
    """Qwen3-1.7B in full under FSDP on all GPUs: 4 rows of 4,096 tokens a step on each."""
    bench.need_memory(30)
    ranks, model = bench.all_ranks(), bench.architecture("Qwen3-1.7B")
    ours = ["backend=fsdp", f"backend.processes={ranks}"]
    measure(bench, model, shapes.documents, *ours, length=4096, rows=4 * ranks, steps=(3, 6))
