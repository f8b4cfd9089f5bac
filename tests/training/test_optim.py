"""A new optimizer needs only `STATE` and `build`."""

import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from training_runs import assert_same_curve

from mixtune.training import optim


def test_another_optimizer_is_clipped_saved_and_continued(train, tiny_model, monkeypatch):
    def build(named_parameters, train):
        return torch.optim.SGD([value for _, value in named_parameters], train.lr, momentum=0.9)

    monkeypatch.setattr(optim, "load", lambda name: SimpleNamespace(STATE=("momentum_buffer",), build=build))
    every = ("train.checkpoint_every=1", "train.keep_last=3")
    folder = train(*every)
    first = load_file(folder.checkpoints / "step-000001/tensors-00000.safetensors")
    start = load_file(tiny_model / "model.safetensors")
    assert {key.partition("/")[0] for key in first} == {"weight", "momentum_buffer"}
    # SGD's first update is the learning rate times the gradient, whose norm is clipped to 0.5.
    moved = torch.cat([(first[f"weight/{name}"] - value).flatten() for name, value in start.items()])
    assert moved.norm().item() == pytest.approx(2e-2 * 0.5, rel=1e-3)
    unbroken = shutil.copytree(folder.path, folder.path.with_name("unbroken"))
    for later in (folder.model, *(folder.checkpoints / name for name in ("step-000002", "step-000003"))):
        shutil.rmtree(later)
    assert os.listdir(folder.checkpoints) == ["step-000001"]
    assert_same_curve(train(*every).path, unbroken, tolerance=1e-6)
