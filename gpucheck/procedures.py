"""What cases are made of: train or decode and compare, or train and time."""

import json
import os
import random
import re
import shutil
from pathlib import Path
from typing import Any

from gpucheck import processes, records, shapes
from gpucheck.bench import Bench, Skipped
from gpucheck.processes import Failed

_LR = 1e-4
# The length of a run that is ended from outside.
_ENDLESS = 1000
# So that the optimizer's state shows the gradient itself.
_PLAIN_STEPS = [f"train.lr={_LR}", "train.schedule=constant", "train.warmup=0", "train.max_grad_norm=0"]


def _training(bench: Bench, model: Path, examples: list[Any], length: int, rows: int) -> list[str]:
    data = bench.write("data.jsonl", examples)
    source = ["mixture=file", f"mixture.sources.data.path={data}", "mixture.sources.data.holdout=0"]
    return [
        "task=train",
        f"model.name={model}",
        *source,
        f"train.seq_len={length}",
        f"train.batch_size={rows}",
    ]


def _precision(bench: Bench, asked: str | None) -> str:
    if asked == "bf16" != bench.precision:
        raise Skipped("this GPU has no bf16")
    return asked or bench.precision


def _until(bench: Bench, command: list[str], step: int) -> list[dict[str, Any]]:
    """Stop the run once it has passed `step`, as a scheduler would. Returns its metrics."""
    bench.wait_for_step(process := bench.start(*command), step)
    process.terminate()
    bench.finish(process, status=130)
    return bench.steps()


def check_training(
    bench: Bench,
    architecture: dict[str, Any],
    *overrides: str,
    precision: str | None = None,
    backend: str = "single",
    ranks: int = 1,
    lora: bool = False,
    stop_after: int | None = None,
    quantize: str | None = None,
) -> None:
    """Compare one step's loss and gradients with stock transformers'.

    With `stop_after`, the run is stopped after about that many steps, and continued for as many again.
    """
    precision = _precision(bench, precision)
    length, rows = (128 if bench.toy else 1024), max(2 if stop_after else 4, ranks)
    steps = _ENDLESS if stop_after else 1
    model, examples = bench.model(architecture, lora), shapes.pairs(rows, length, architecture)
    command = _training(bench, model, examples, length, rows)
    command += [
        f"train.steps={steps}",
        *_PLAIN_STEPS,
        "train.micro_batch_size=2",
        f"train.precision={precision}",
    ]
    command += [f"backend={backend}", *[f"backend.processes={ranks}"] * (backend != "single")]
    command += ["adapter=lora"] * lora + [f"model.quantize={quantize}"] * bool(quantize) + list(overrides)
    stopped_at = None
    if stop_after:
        stopped_at = len(before := _until(bench, command, stop_after))
        steps = len(after := _until(bench, command, stopped_at + stop_after))
        if after[:stopped_at] != before:
            raise Failed("the run started again, and did not continue")
    else:
        bench.mixtune(*command)
    setup = bench.setup()
    wanted = {"backend": backend, "world_size": ranks, "precision": precision}
    if (found := {name: setup[name] for name in wanted}) != wanted:
        raise Failed(f"the run had {found}, not {wanted}")
    if [step["tokens"] for step in bench.steps()] != [rows * length] * steps:
        raise Failed("the steps did not each train on all the examples")
    losses = [step["loss"] for step in bench.steps()]
    if quantize:
        processes.call("gpucheck.stock:round_base", model, bench.device, quantize)
    faulty = examples if stop_after else shapes.joined(examples)
    arguments = (bench.run, losses, model, examples, faulty, bench.device, precision, _LR, stopped_at)
    fault = "the optimizer's state is lost" if stop_after else "packed examples see each other"
    bench.compare(processes.call("gpucheck.stock:compare_training", *arguments), fault)


def check_8_bits(bench: Bench, architecture: dict[str, Any]) -> None:
    """Compare the weights after a few steps of `optimizer=adamw_8bit` with those of torch's AdamW."""
    length, lr = 128 if bench.toy else 1024, 10 * _LR
    model, examples = bench.model(architecture), shapes.pairs(2, length, architecture)
    command = [
        *_training(bench, model, examples, length, 2),
        *_PLAIN_STEPS[1:],
        f"train.lr={lr}",
        "train.steps=3",
    ]
    bench.mixtune(*command, f"train.precision={bench.precision}", "optimizer=adamw_8bit", "backend=single")
    bench.setup()
    losses = [step["loss"] for step in bench.steps()]
    arguments = (bench.run, losses, model, examples, bench.device, bench.precision, lr)
    bench.compare(
        processes.call("gpucheck.stock:compare_8_bits", *arguments), "the optimizer's state is lost"
    )


def check_objective(bench: Bench, architecture: dict[str, Any], kind: str) -> None:
    """As `check_training`, for another objective and one row that holds all the examples."""
    model, made = (
        bench.model(architecture, kind=kind),
        records.make(kind, 6, 16 if bench.toy else 256, architecture),
    )
    if kind == "masked":
        texts = [each.examples[0]["input_ids"] for each in made]
        hidden = processes.call("gpucheck.records:masks", texts, architecture["vocab_size"])
        made = list(map(records.with_masks, made, hidden))
    examples = [one for each in made for one in each.examples]
    faulty = [one for each in made for one in each.faulty]
    tokens = sum(len(each["input_ids"]) + len(each["labels"]) * (kind == "seq2seq") for each in examples)
    command = _training(bench, model, [each.record for each in made], tokens, 1)
    command += [f"objective={kind}", "seed=0", "train.steps=1", f"train.precision={bench.precision}"]
    bench.mixtune(*command, *_PLAIN_STEPS, "backend=single")
    bench.setup()
    (step,) = bench.steps()
    if step["tokens"] != tokens:
        raise Failed("the step did not train on all the examples")
    arguments = (bench.run, [step["loss"]], model, examples, faulty, bench.device, bench.precision, _LR)
    comparisons = processes.call("gpucheck.stock:compare_training", *arguments, kind=kind)
    bench.compare(comparisons, "packed examples see each other")


def check_rewards(bench: Bench, architecture: dict[str, Any], *overrides: str) -> None:
    """Compare one step's gradients with stock transformers' on the replies that were sampled."""
    model, draw, (length, new) = (
        bench.model(architecture),
        random.Random(0),
        (16, 6) if bench.toy else (128, 32),
    )
    prompts = [shapes.words(draw, draw.randint(length // 2, length), architecture) for _ in range(4)]
    command = _training(
        bench, model, [{"prompt": records.text(x), "ids": x} for x in prompts], length + new, 4
    )
    (template := bench.folder / "template.jinja").write_text(records.BARE_TEMPLATE)
    reward, log = "mixture.sources.data.reward", bench.folder / "groups.jsonl"
    command += [f"{reward}._target_=gpucheck.records.reward", f"{reward}.args.log={log}", "objective=grpo"]
    command += [f"objective.max_new_tokens={new}", "objective.temperature=0.7", "objective.kl=0.1"]
    command += [f"model.chat_template={template}", "train.steps=1", f"train.precision={bench.precision}"]
    bench.mixtune(*command, *_PLAIN_STEPS, *overrides)
    bench.setup()
    replies = [reply for line in log.read_text().splitlines() for reply in json.loads(line)]
    sides = ([reply | {"temperature": temperature} for reply in replies] for temperature in (0.7, 1.0))
    arguments = (bench.run, [0.0], model, *sides, bench.device, bench.precision, _LR)
    comparisons = processes.call("gpucheck.stock:compare_training", *arguments, kind="grpo")
    # A group's advantages add up to 0, and so the loss says nothing.
    bench.compare([each for each in comparisons if each["name"] != "loss"], "the temperature is left out")


def check_selection(bench: Bench, architecture: dict[str, Any], *overrides: str) -> None:
    """Learn one reply by heart, and score it every four steps and again from model/."""
    prompt, reply = (shapes.words(random.Random(seed), 8, architecture) for seed in (0, 1))
    example = {
        "input_ids": [*prompt, *reply, shapes.END],
        "labels": [shapes.IGNORED] * 8 + [*reply, shapes.END],
    }
    command = _training(bench, bench.model(architecture), [example] * 8, 17, 8)[1:]
    command += [
        "train.steps=40",
        f"train.lr={2e-2 if bench.toy else 2e-3}",
        "train.schedule=constant",
        "train.score_every=4",
        "train.select=best",
    ]
    command += ["train.select_by=predictions/accuracy", "train.patience=3", *overrides]
    data = bench.write("prompts.jsonl", [{"text": records.text(prompt), "label": records.text(reply)}] * 2)
    bench.mixtune(*command, *_scoring(data), "inference.data.label=label", "inference.max_new_tokens=10")
    summary, steps = json.loads((bench.run / "summary.json").read_bytes()), bench.steps()
    first = min((step["step"] for step in steps if step.get("predictions/accuracy")), default=0)
    if (summary["selected_step"], len(steps)) != (first, first + 12):
        raise Failed(
            f"step {summary['selected_step']} of {len(steps)} was chosen, and the first right one is {first}"
        )
    missed = {
        "name": "replies missed",
        "error": 1 - summary["metrics"]["predictions/accuracy"],
        "stock": None,
        "limit": 0,
    }
    untrained = json.loads((bench.run / "metrics.jsonl").read_text().partition("\n")[0])
    bench.compare(
        [missed | {"fault": 1 - untrained["predictions/accuracy"]}], "the untrained model is exported"
    )


def _scoring(data: Path) -> list[str]:
    plain = [
        "inference.data.prompt={text}",
        "inference.data.raw=true",
        "inference.data.special_tokens=control",
    ]
    return [f"inference.data.path={data}", *plain]


def _engine(bench: Bench, engine: str) -> list[str]:
    if engine == "vllm":
        bench.need("vllm")
    return [f"inference.engine={engine}", *["inference.max_length=1024"] * (engine == "vllm")]


def check_json(bench: Bench, architecture: dict[str, Any], engine: str) -> None:
    """Sample from a random model under a schema, and without it as the fault."""
    for library in ("llguidance", "jsonschema"):
        bench.need(library)
    command, model = _engine(bench, engine), bench.model(architecture)
    processes.call("gpucheck.stock:save_byte_tokenizer", model)
    digits = {"type": "array", "items": {"enum": list(range(10))}, "minItems": 3, "maxItems": 3}
    schema, data = bench.write("schema.json", [digits]), bench.write("prompts.jsonl", [{"text": "Hi"}] * 4)
    command += ["task=infer", f"model.name={model}", *_scoring(data), "inference.max_new_tokens=16"]
    command += ["inference.samples=4", "inference.temperature=1"]
    bench.mixtune(*command, f"inference.json_schema={schema}")
    bench.mixtune(*command, "inference.name=free", *["inference.engine=native"] * (engine != "native"))

    def misfits(name: str) -> float:
        lines = map(json.loads, (bench.run / f"{name}.jsonl").read_bytes().splitlines())
        return sum(not re.fullmatch(r"\[\d, \d, \d\]", each) for line in lines for each in line["outputs"])

    found = {"name": "outputs that do not fit", "error": misfits("predictions"), "fault": misfits("free")}
    bench.compare([found | {"stock": 0, "limit": 0}], "the schema is not enforced")


def check_decoding(
    bench: Bench, architecture: dict[str, Any], *overrides: str, precision: str, engine: str = "native"
) -> None:
    """Decode uneven prompts with a shared prefix, and have stock transformers judge every token."""
    precision = _precision(bench, precision)
    count, length, new = (6, 24, 8) if bench.toy else (24, 256, 32)
    # Fewer than all at once, so that prompts join a batch that is under way.
    few = f"batch_tokens={count * length // 2}" if engine == "native" else f"vllm.max_num_seqs={count // 3}"
    settings = [*_engine(bench, engine), f"inference.{few}", *overrides]
    model, draw = bench.model(architecture), random.Random(0)
    prefix = shapes.words(draw, length, architecture)
    prompts = [prefix + shapes.words(draw, draw.randint(1, length), architecture) for _ in range(count)]
    data = bench.write("prompts.jsonl", [{"text": records.text(ids)} for ids in prompts])
    bench.mixtune(
        *["task=infer", f"model.name={model}", f"inference.precision={precision}"],
        *[*_scoring(data), f"inference.max_new_tokens={new}", *settings],
    )
    lines = (bench.run / "predictions.jsonl").read_text().splitlines()
    replies = [_ids(json.loads(line)) for line in lines]
    arguments = (model, prompts, replies, len(prefix), bench.device, precision)
    bench.compare(processes.call("gpucheck.stock:compare_decoding", *arguments), "the prefix is not seen")


def _ids(prediction: dict[str, Any]) -> list[int]:
    words = prediction["output"].split() + ["<end>"] * (not prediction.get("unfinished"))
    return [int(word[1:]) if word.startswith("w") else ["<unk>", "<end>"].index(word) for word in words]


def measure(
    bench: Bench,
    architecture: dict[str, Any],
    data: Any,
    *overrides: str,
    length: int,
    rows: int,
    steps: tuple[int, int],
    peer_batch: int | None = None,
    lora: bool = False,
) -> None:
    """Time `steps` (to warm up, then measured) of `rows` rows, on `shapes.chats` or `shapes.documents`.

    With `peer_batch`, the examples in one of their micro-batches, the peers are timed too.
    """
    if bench.toy:
        length, rows, steps = 64, min(rows, 4), (1, 2)
    warm_up, total = steps[0], sum(steps)
    examples = data(total * rows * length, length, architecture)
    command = _training(bench, bench.model(architecture), examples, length, rows)
    command += [f"train.precision={bench.precision}", *["adapter=lora"] * lora, *overrides]
    # It is ended early, as saving a large model would take longer than all the steps.
    process = bench.start(*command, f"train.steps={_ENDLESS}")
    failure = None
    try:
        bench.wait_for_step(process, total)
        processes.kill(process)
        bench.speed("mixtune", **_figures(bench.steps()[warm_up:total], bench.setup()))
    except Failed as error:
        failure = error
    shutil.rmtree(bench.folder / "base")
    if peer_batch:
        accumulation = max(1, round(len(examples) / total / peer_batch))
        settings = {"per_device_train_batch_size": peer_batch, "gradient_accumulation_steps": accumulation}
        job = (architecture, examples, bench.device, bench.precision, lora, warm_up)
        _measure_peers(bench, job, settings | {"max_steps": total})
    if failure:
        raise failure


def _figures(steps: list[dict[str, Any]], setup: dict[str, Any]) -> dict[str, Any]:
    seconds = sum(step["tokens"] / step["tokens_per_second"] for step in steps)
    peak, estimate = max(step["peak_memory_gb"] for step in steps), setup["estimated_memory_gb"]
    ranks = f"{setup['backend']} on {setup['world_size']}"
    return {
        "tokens_per_second": sum(step["tokens"] for step in steps) / seconds / setup["world_size"],
        "peak_memory_gb": peak,
        "estimated_memory_gb": estimate,
        "estimate_error": estimate / peak - 1,
        "note": f"{ranks}, {setup['micro_batch_tokens']:,} tokens a micro-batch",
    }


def _measure_peers(bench: Bench, job: tuple[Any, ...], settings: dict[str, Any]) -> None:
    """A peer that fails is reported, and is no failure of mixtune's."""
    # The Trainer would spread over all GPUs. The allocator's setting is one that mixtune gives itself.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    liger = bool(bench.gpus) and "liger-kernel" in bench.versions
    peers: dict[str, tuple[str, dict[str, Any]]] = {}
    if "trl" in bench.versions:
        peers["TRL with Liger" if liger else "TRL"] = ("trl", {"use_liger_kernel": liger})
    else:
        bench.speed("TRL", note="not installed")
    peers["Trainer"] = ("trainer", {})
    for name, (peer, own) in peers.items():
        for recompute in (False, True):
            options = settings | own | {"gradient_checkpointing": recompute}
            try:
                figures = processes.call("gpucheck.peers:measure", peer, *job, **options)
                figures["note"] = "with activation checkpointing, as it ran out of memory" * recompute
            except Failed as error:
                figures = {"note": f"failed: {error}"[:300]}
                if "OutOfMemoryError" in str(error):
                    continue
            break
        bench.speed(name, **figures)
