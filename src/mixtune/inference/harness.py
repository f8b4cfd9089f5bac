"""lm-evaluation-harness, in a process of its own, on a model that mixtune loads."""

import dataclasses
import difflib
import json
import logging
from pathlib import Path
from typing import Any

from mixtune import console, files, generation
from mixtune.config.tasks import Benchmark
from mixtune.config.training import UNSEEN, Model
from mixtune.data.chat.jinja import PLAIN_TEMPLATE
from mixtune.data.tokenizer import load_tokenizer
from mixtune.errors import JobFailed, UserError, suggest
from mixtune.inference import harness_unseen
from mixtune.models import families
from mixtune.models.locate import ModelInfo
from mixtune.runs import benchmarks
from mixtune.runs.seen import Training


def _manager(benchmark: Benchmark) -> Any:
    from lm_eval.tasks import TaskManager

    class Manager(TaskManager):
        def load(self, tasks: Any) -> Any:
            self.loaded = super().load(tasks)  # The harness keeps them to itself.
            return self.loaded

    if benchmark.include_path:  # Its own tasks are thousands of files, which take seconds to list.
        custom = Manager(include_path=benchmark.include_path, include_defaults=False)
        if set(benchmark.tasks) <= set(custom.all_subtasks):
            return custom
    manager = Manager(include_path=benchmark.include_path)
    for name in benchmark.tasks:
        if name not in manager.all_tasks:
            close = difflib.get_close_matches(name, manager.all_tasks)
            hint = suggest(name, close) or "`lm_eval ls tasks` lists them."
            raise UserError(f"benchmark.tasks: there is no task '{name}'. {hint}")
    return manager


@dataclasses.dataclass
class BenchmarkJob:
    benchmark: Benchmark
    model: Model
    info: ModelInfo
    precision: str
    trained_on_chats: bool
    folder: Path
    training: Training | None


def check(job: Benchmark) -> None:
    _manager(job)


def questions(job: Benchmark) -> dict[str, list[str]]:
    """By task, those that it would be scored on."""
    try:
        tasks = _manager(job).load(job.tasks)["tasks"]
        return {
            name: [harness_unseen.question(task, doc) for _, doc in task.doc_iterator(limit=job.limit)]
            for name, task in tasks.items()
        }
    except UserError:
        raise
    except Exception as error:
        raise JobFailed(f"lm-evaluation-harness failed: {type(error).__name__}: {error}") from None


def run(job: BenchmarkJob) -> dict[str, Any]:
    """Write each task's records into the job's folder. Returns the entries of `benchmarks.record`."""
    import lm_eval
    import torch
    import transformers
    from lm_eval.models.huggingface import HFLM

    benchmark, model = job.benchmark, job.model
    info, manager = job.info, _manager(benchmark)
    transformers.logging.disable_progress_bar()
    logging.getLogger("lm_eval.models.huggingface").setLevel(logging.ERROR)  # It warns of a ready model.
    tokenizer = load_tokenizer(model, info.name if info.has_tokenizer else info.weights).hf
    chat = benchmark.chat
    if chat is None:  # mixtune gives a model that has no template a plain one.
        chat = not str(tokenizer.chat_template).endswith(PLAIN_TEMPLATE) or job.trained_on_chats
        chat = chat and info.family != families.ENCODER_DECODER
    console.say(
        f"benchmark: the questions are {'in the chat template' if chat else 'plain text'} (benchmark.chat)."
    )
    engine = generation.find("encoder_decoder" if info.family == families.ENCODER_DECODER else "native")
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    options: dict[str, Any] = {"revision": info.commit, "trust_remote_code": model.trust_remote_code}
    loaded = engine.load_model(info.weights, job.precision, device, info.adapter, **options)
    runner = HFLM(
        loaded,
        tokenizer=tokenizer,
        batch_size=benchmark.batch_size,
        chat_template_args=model.chat_template_args,
    )
    try:
        results = lm_eval.simple_evaluate(
            runner,
            tasks=benchmark.tasks,
            task_manager=manager,
            limit=benchmark.limit,
            num_fewshot=benchmark.num_fewshot,
            apply_chat_template=chat,
            confirm_run_unsafe_code=benchmark.run_unsafe_code,
        )
    except torch.OutOfMemoryError:
        raise JobFailed("the benchmark ran out of memory. Lower benchmark.batch_size.") from None
    except Exception as error:  # A task is code and data of its own, and may fail in any way.
        hint = " Set benchmark.run_unsafe_code=true if you accept that." if "unsafe" in str(error) else ""
        raise JobFailed(f"lm-evaluation-harness failed: {type(error).__name__}: {error}{hint}") from None
    seen = harness_unseen.seen(job.training, manager.loaded, results["samples"]) if job.training else None
    unseen = harness_unseen.scores(manager.loaded, results["samples"], seen) if seen else {}
    for task, samples in results["samples"].items():
        lines = (json.dumps(line) + "\n" for line in _records(samples, seen[task] if seen else set()))
        files.write_text(benchmarks.records_file(job.folder, task), "".join(lines))
    return {
        task: {
            "scores": _named(unseen.get(task, {}), UNSEEN) | _named(scores),
            "records": results["n-samples"].get(task, {}).get("effective"),
            "num_fewshot": results["n-shot"].get(task),
            "version": str(results["versions"].get(task)),
            "chat": chat,
            "harness": lm_eval.__version__,
        }
        for task, scores in results["results"].items()
    }


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (hasattr(value, "dtype") and not value.ndim)


def _named(scores: dict[str, Any], ending: str = "") -> dict[str, float]:
    numbers = {key: float(value) for key, value in scores.items() if "," in key and _is_number(value)}
    counts = {"seen": scores["seen"]} if "seen" in scores else {}
    return counts | {_name(*key.partition(",")[::2], ending): value for key, value in numbers.items()}


def _name(metric: str, filter: str, ending: str = "") -> str:
    """`exact_match_stderr,strict-match` is `exact_match_strict-match_stderr`."""
    bare = metric.removesuffix("_stderr")
    return bare + ("" if filter == "none" else f"_{filter}") + ending + metric[len(bare) :]


def _records(samples: list[dict[str, Any]], seen: set[int]) -> list[dict[str, Any]]:
    """One for each question, of which the harness has one for each filter."""
    records: dict[int, dict[str, Any]] = {}
    for sample in samples:
        first = {"id": sample["doc_id"], "hash": sample["doc_hash"], "scores": {}}
        first |= {"seen": True} if sample["doc_id"] in seen else {}
        if isinstance(output := sample["resps"][0][0], str):
            first["output"] = output
        scores = records.setdefault(sample["doc_id"], first)["scores"]
        for metric in sample["metrics"]:
            if _is_number(sample[metric]):
                scores[_name(metric, sample["filter"])] = float(sample[metric])
    return list(records.values())
