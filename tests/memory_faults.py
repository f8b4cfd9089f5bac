"""The real command, with ranks that raise torch.OutOfMemoryError at chosen places."""

import gc
import json
import os
from pathlib import Path

import torch

from mixtune import cli
from mixtune.models import load
from mixtune.tasks import ranks, train
from mixtune.training.evaluate import Evaluator
from mixtune.training.job import TrainingJob
from mixtune.training.loop import Loop
from mixtune.training.stepper import Stepper


def command():
    train._RANK_MAIN = f"{__name__}:rank_main"
    cli.main()


def live_bytes():
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    return sum(each.nbytes for each in tensors if not each.is_meta)


def rank_main(job: TrainingJob):
    """A fault is `[step, rank, micro-batch, place]`, and strikes once. Each rank reports what it saw."""
    plan, me = json.loads(os.environ["FAULTS"]), int(os.environ["RANK"])
    report = {"struck": 0, "sizes": {}, "collectives": {}}
    armed, now = [], {}

    def strike(*places):
        for fault in armed:
            if fault[2] == now["micro_batch"] and fault[3] in places and now["real"]:
                armed.remove(fault)
                report["struck"] += 1
                raise torch.OutOfMemoryError("CUDA out of memory.")

    def count(module, inputs):
        now["micro_batch"] += 1
        now["real"] = not inputs[0].idle

    def in_backward(place):
        def hook(module, inputs, output):
            if output.requires_grad:
                output.register_hook(lambda _: strike(place))

        return hook

    def run(self, *given):
        objective = self.stepper.objective
        first, last = load.layers(objective.model)
        objective.register_forward_pre_hook(count)
        last.mlp.register_forward_pre_hook(lambda *_: strike("forward" if last.training else "evaluation"))
        last.mlp.register_forward_hook(in_backward("backward, first"))
        first.mlp.register_forward_hook(in_backward("backward"))
        objective.model.get_input_embeddings().register_forward_hook(in_backward("backward, last"))
        report["units"] = [name for name, each in objective.named_modules() if hasattr(each, "unshard")]
        now["splitter"] = self.stepper.policy.splitter.limited_to(plan["tokens"])
        return real["run"](self, *given)

    def arm(stepper, step, evaluating):
        mine = [fault for fault in plan["faults"] if fault[0] == step]
        if mine:  # So that there is always something left to halve.
            stepper.policy.splitter = now["splitter"]
        armed[:] = [each for each in mine if each[1] == me and (each[3] == "evaluation") == evaluating]
        now["micro_batch"] = -1

    def update(self, split, lr):
        arm(self, step := split.batch.step, False)
        now["step"] = step
        result = real["update"](self, split, lr)
        report["sizes"][step] = [each.input_ids.numel() for each in split.micro_batches]
        return result

    def evaluate(self, step):
        arm(self.stepper, step, True)
        now["step"] = "evaluation"
        return real["evaluate"](self, step)

    real = {"run": Loop.run, "update": Stepper.update, "evaluate": Evaluator.losses}
    Loop.run, Stepper.update, Evaluator.losses = run, update, evaluate
    if job.config.backend.kind == "fsdp":
        _watch_fsdp(plan, report, now, strike)
    before = live_bytes()
    ranks.main(job)
    report["kept_bytes"] = live_bytes() - before
    Path(job.folder, f"rank-{me}.json").write_text(json.dumps(report))


def _watch_fsdp(plan, report, now, strike):
    from mixtune.training.backends.fsdp import backend, replay

    backend.spare_memory = lambda device: plan["spare"]
    for kind, place in (
        (replay.DefaultAllGather, "gather"),
        (replay.DefaultReduceScatter, "reduce"),
    ):

        def allocate(*arguments, real=kind.allocate, place=place, **options):
            strike(f"{place} buffer")
            return real(*arguments, **options)

        def call(*arguments, real=kind.__call__, place=place, **options):
            report["collectives"].setdefault(now["step"], []).append(place)
            return real(*arguments, **options)

        kind.allocate, kind.__call__ = allocate, call
