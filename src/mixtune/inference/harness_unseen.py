"""A benchmark's scores on the questions that training did not have, in the harness's own terms."""

import statistics
from collections import defaultdict
from typing import Any

from mixtune.runs.seen import Training

Scores = dict[str, Any]  # By "metric,filter".


def question(task: Any, doc: Any) -> str:
    """Without solved examples. Some tasks ask only through their choices, and some only give a text."""
    text = task.doc_to_text(doc)
    if isinstance(text, int):
        return f"{task.doc_to_choice(doc)[text]} {task.doc_to_target(doc)}"
    return str(text).strip() or str(task.doc_to_target(doc))


def seen(training: Training, loaded: Any, samples: dict[str, list[Any]]) -> dict[str, set[int]] | None:
    """By task, the ids of its questions that training had."""
    docs = {(task, sample["doc_id"]): sample["doc"] for task, some in samples.items() for sample in some}
    found = training.seen(
        [{"role": "user", "content": question(loaded["tasks"][task], doc)}] for (task, _), doc in docs.items()
    )
    if found is None:
        return None
    ids: dict[str, set[int]] = {task: set() for task in samples}
    for task, id_ in map(list(docs).__getitem__, found):
        ids[task].add(id_)
    return ids


def scores(loaded: Any, samples: dict[str, list[Any]], ids: dict[str, set[int]]) -> dict[str, Scores]:
    """By task and by group, with the number of questions that were `seen`."""
    tasks = {
        name: _of_task(
            loaded["tasks"][name], [sample for sample in some if sample["doc_id"] not in ids[name]]
        )
        for name, some in samples.items()
    }
    left = {name: scored for name, scored in tasks.items() if scored["sample_len"]}
    groups = {}
    for name, group in loaded["groups"].items():
        members = {task.task_name for task in group.get_all_tasks()}
        scored = group.aggregate(left) if members & left.keys() else {}
        groups[name] = {**scored, "seen": sum(len(ids[member]) for member in members)}
    return {name: scored | {"seen": len(ids[name])} for name, scored in tasks.items()} | groups


def _of_task(task: Any, samples: list[Any]) -> Scores:
    from lm_eval.api.metrics import mean

    values = defaultdict(list)
    for sample in samples:
        for metric in sample["metrics"]:
            values[metric, sample["filter"]].append(sample[metric])
    scored: Scores = {"sample_len": len({sample["doc_id"] for sample in samples})}
    for (metric, filter), items in values.items():
        scored[f"{metric},{filter}"] = (aggregate := task.aggregation().get(metric, mean))(items)
        if aggregate is mean and len(items) > 1:
            scored[f"{metric}_stderr,{filter}"] = statistics.stdev(map(float, items)) / len(items) ** 0.5
    return scored
