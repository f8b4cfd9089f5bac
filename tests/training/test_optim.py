"""Each optimizer and schedule beside torch's or transformers' own, and on each backend that takes it."""

import os
import shutil

import pytest
import torch
import transformers
from objective_runs import write_sources
from safetensors.torch import load_file
from support import TINY_ARCHITECTURES, make_tiny_model
from training_runs import SETTINGS, assert_same_curve, pieces_of, stock_loss
from transformers import AutoModelForCausalLM

from mixtune.config.compose import compose
from mixtune.config.optimizer import Optimizer
from mixtune.config.training import Train
from mixtune.data.prepare import prepare
from mixtune.errors import UserError
from mixtune.mixing.batches import load_batch
from mixtune.mixing.plan import make_schedule
from mixtune.mixing.rates import learning_rate
from mixtune.training import optim
from mixtune.training.optim import muon

pytestmark = pytest.mark.slow

SGD = ["optimizer._target_=torch.optim.SGD", "optimizer.args={momentum: 0.9}"]


def decayed(parameters):
    return [
        {"params": [each for each in parameters if (each.ndim > 1) == wide], "weight_decay": 0.1 * wide}
        for wide in (True, False)
    ]


def stock_muon(model):
    matrices = [each for each in model.model.layers.parameters() if each.ndim == 2]
    rest = [each for each in model.parameters() if all(each is not matrix for matrix in matrices)]
    ours = torch.optim.Muon(matrices, weight_decay=0.1, momentum=0.8, adjust_lr_fn="match_rms_adamw")
    return [ours, torch.optim.AdamW(decayed(rest))]


CASES = {
    "adamw": (
        ["optimizer.betas=[0.7,0.8]", "optimizer.eps=1.0e-3"],
        lambda model: [torch.optim.AdamW(decayed(list(model.parameters())), betas=(0.7, 0.8), eps=1e-3)],
    ),
    "muon": (["optimizer.kind=muon", "optimizer.momentum=0.8"], stock_muon),
    "sgd": (SGD, lambda model: [torch.optim.SGD(decayed(list(model.parameters())), momentum=0.9)]),
    "adafactor": (
        ["optimizer._target_=torch.optim.Adafactor"],
        lambda model: [torch.optim.Adafactor(decayed(list(model.parameters())))],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_moves_the_weights_as_torchs_does_and_continues(train, tiny_model, case):
    own, build = CASES[case]
    own = [*own, "train.lr=2.0e-3", "train.checkpoint_every=1", "train.keep_last=3"]
    folder = train(*own)
    config, model = folder.read_config(), AutoModelForCausalLM.from_pretrained(tiny_model)
    start, optimizers, sources = (
        torch.nn.utils.parameters_to_vector(model.parameters()),
        build(model),
        prepare(config),
    )
    schedule = make_schedule(config.sampler, config.mixture, config.train, config.seed, sources)
    for record in folder.metrics()[1:]:
        batch = load_batch(schedule, [each.train for each in sources.values()], record["step"])
        stock_loss(model, pieces_of(batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in optimizers:
            optim.set_lr(optimizer, record["lr"])
            optimizer.step()
            optimizer.zero_grad()
    ours, theirs = (
        torch.nn.utils.parameters_to_vector(each.parameters()) - start
        for each in (AutoModelForCausalLM.from_pretrained(folder.model), model)
    )
    # torch's Muon rounds to bf16.
    assert (ours - theirs).norm() < (0.05 if case == "muon" else 1e-3) * theirs.norm()

    unbroken = shutil.copytree(folder.path, folder.path.with_name("unbroken"))
    for later in (folder.model, *(folder.checkpoints / name for name in ("step-000002", "step-000003"))):
        shutil.rmtree(later)
    assert os.listdir(folder.checkpoints) == ["step-000001"]
    assert_same_curve(train(*own).path, unbroken, tolerance=1e-6)


def test_muon_takes_each_expert_as_a_matrix_of_its_own(tmp_path):
    make_tiny_model(tmp_path, "mixtral", **TINY_ARCHITECTURES["llama"], num_local_experts=3)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    built = optim.create(Optimizer("muon"), Train(lr=2e-5)).build(
        dict(model.named_parameters()), model, torch.float32
    )
    names = {
        name.split(".")[-1]
        for name, each in model.named_parameters()
        if any(each is own for own in built.param_groups[0]["params"])
    }
    assert names == {"weight", "gate_up_proj", "down_proj"}
    stack = model.model.layers[0].mlp.experts.gate_up_proj.detach()
    torch.testing.assert_close(muon.orthogonalised(stack)[1], muon.orthogonalised(stack[1]))
    assert 0.6 < torch.linalg.svdvals(muon.orthogonalised(stack)).min() < 1.2


@pytest.mark.parametrize(
    ("shared", "own"),
    [
        (("optimizer=muon",), ["backend=fsdp", "backend.processes=3"]),
        (("optimizer=muon",), ["backend=ddp", "backend.processes=2"]),
        (tuple(SGD), ["backend=fsdp", "backend.processes=2"]),
        (tuple(SGD), ["backend=deepspeed", "backend.processes=2"]),
    ],
    ids=["muon-fsdp", "muon-ddp", "sgd-fsdp", "sgd-zero2"],
)
def test_backends_give_one_curve(mixtune, settings, reference, tmp_path, shared, own):
    mixtune(*settings, *shared, *own, "hydra.run.dir=run")
    assert_same_curve(tmp_path / "run", reference(*shared))


def test_muon_finds_both_stacks_of_a_sharded_encoder_decoder(mixtune, tiny_models, tmp_path):
    path = write_sources("seq2seq", tmp_path)["first"]["path"]
    data = ["mixture=file", f"mixture.sources.data.path={path}", f"model.name={tiny_models('t5')}"]
    mixtune(
        *SETTINGS,
        *data,
        "objective=seq2seq",
        "optimizer=muon",
        "backend=fsdp",
        "train.steps=1",
        "hydra.run.dir=run",
    )
    stored = load_file(tmp_path / "run/checkpoints/step-000001/tensors-00000-00000.safetensors")
    assert {key.split(".")[0] for key in stored if "momentum" in key} == {
        "momentum_buffer/encoder",
        "momentum_buffer/decoder",
    }


def test_zero2_starts_an_optimizer_afresh_in_bf16(mixtune, settings, tmp_path, tiny_model):
    """Without a gradient to speak of, SGD's first step is its weight decay alone."""
    one_step = [
        "train.steps=1",
        "train.warmup=0",
        "train.lr=1",
        "train.max_grad_norm=1e-9",
        "train.precision=bf16",
    ]
    mixtune(*settings, *SGD, *one_step, "backend=deepspeed", "hydra.run.dir=run")
    start, end = (
        AutoModelForCausalLM.from_pretrained(each).lm_head.weight
        for each in (tiny_model, tmp_path / "run/model")
    )
    torch.testing.assert_close(end, 0.9 * start)


@pytest.mark.parametrize(
    ("own", "message"),
    [
        (["optimizer._target_=torch.optim.Adafactor", "backend.kind=fsdp"], "Use backend=single or ddp"),
        (["optimizer._target_=torch.optim.NAdam"], "could not be continued"),
        (["optimizer._target_=torch.optim.Rprop"], "has no weight decay"),
        (["optimizer._target_=torch.optim.LBFGS"], "closure"),
        ([SGD[0], "optimizer.args={momentun: 1}"], "momentun"),
        (["optimizer._target_=torch.optim.Nothing"], "cannot import"),
    ],
)
def test_an_optimizer_that_would_go_wrong_is_refused(train, tmp_path, own, message):
    with pytest.raises(UserError, match=message):
        train(*own)
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer=muon backend=deepspeed", "Use backend=fsdp or ddp"),
        ("optimizer.betas=[0.9]", "two numbers below 1"),
        (f"{SGD[0]} optimizer.eps=0.1", "Set optimizer.args.eps"),
        (f"{SGD[0]} optimizer.args.lr=0.1", "Set train.lr"),
        ("train.min_lr=1", "is above train.lr"),
    ],
)
def test_settings_that_contradict_each_other(overrides, message):
    with pytest.raises(UserError, match=message):
        compose(overrides.split())


@pytest.mark.parametrize(
    ("schedule", "name", "own"),
    [
        ("wsd", "warmup_stable_decay", {"num_decay_steps": 6, "min_lr_ratio": 0.1}),
        ("cosine", "cosine_with_min_lr", {"min_lr": 0.05}),
    ],
)
def test_a_decay_is_transformers(schedule, name, own):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
    theirs = transformers.get_scheduler(name, optimizer, 3, 20, own).lr_lambdas[0]
    ours = Train(lr=0.5, min_lr=0.05, schedule=schedule, warmup=3, decay=0.3)
    steps = range(4, 21)
    assert [learning_rate(ours, step, 20) for step in steps] == pytest.approx(
        [0.5 * theirs(step - 1) for step in steps]
    )
