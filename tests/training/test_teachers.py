"""Sources with a teacher. The reference is the KL divergence over stock transformers' whole vocabulary."""

import gc
import json
import shutil

import numpy as np
import pytest
import torch
from objective_runs import records
from reward_runs import GRPO, mixture, prompts, reward
from support import TINY_ARCHITECTURES, make_tiny_model, write_jsonl
from training_runs import assert_same_curve, pieces_of, stock_loss
from transformers import AutoModelForCausalLM, AutoTokenizer

from mixtune.data.prepare import prepare
from mixtune.errors import UserError
from mixtune.objectives import teacher_cache
from mixtune.training.stepper import Stepper

SGD = ["optimizer._target_=torch.optim.SGD", "train.lr=1", "train.schedule=constant", "train.max_grad_norm=0"]
SGD += ["train.weight_decay=0", "train.steps=1"]
load, collect = AutoModelForCausalLM.from_pretrained, gc.collect


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another family and width than the students, with spare rows in its head."""
    folder = tmp_path_factory.mktemp("teacher")
    make_tiny_model(folder, "gemma2", **TINY_ARCHITECTURES["gemma2"] | {"hidden_size": 48, "vocab_size": 400})
    return str(folder)


def chats(folder, name="chats", count=20, **keys):
    path = write_jsonl(folder / f"{name}.jsonl", records("seq2seq", count, len(name)))
    return {"path": str(path), "holdout": 0} | keys


@pytest.fixture
def batches(monkeypatch):
    """Each step's batch as it was annotated."""
    seen, annotate = [], Stepper.annotate
    monkeypatch.setattr(Stepper, "annotate", lambda *both: seen.append(annotate(*both)) or seen[-1])
    return lambda: [batch for batch in seen if batch.step > 0]


def summed_kl(student, teacher, pieces):
    total = 0
    for ids, supervised in pieces:
        theirs, ours = (
            x(torch.tensor([ids])).logits[0, :-1, :384][supervised[1:]] for x in (teacher, student)
        )
        theirs = theirs.detach().log_softmax(-1)
        total += (theirs.exp() * (theirs - ours.log_softmax(-1))).sum()
    return total


def change_of(folder, model):
    """Under SGD at a rate of 1, the step's gradient."""
    after = load(folder.model).state_dict()
    return torch.cat([(value - after[name]).flatten() for name, value in model.named_parameters()]).detach()


def gradient(loss, model):
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(model.parameters()))])


def by_source(batch, source):
    return [piece for piece, at in zip(pieces_of(batch), batch.piece_sources, strict=True) if at == source]


@pytest.mark.parametrize("architecture", ["llama", "cohere", "bloom"])
def test_on_sampled_replies_loss_and_gradient_are_the_whole_vocabularys(
    train, tiny_models, teacher, tmp_path, batches, architecture
):
    """With two teachers and a supervised source in each micro-batch."""
    other, student = tiny_models("gpt2"), load(tiny_models(architecture))
    sources = {"a": prompts(tmp_path, "a", teacher=teacher, weight=2), "chats": chats(tmp_path, weight=1)}
    sources["b"] = prompts(tmp_path, "b", teacher=str(other), prompt="Say {prompt}", weight=2)
    run = [f"model.name={student.name_or_path}", "objective.max_new_tokens=7", "objective.temperature=0.7"]
    folder = train(mixture(**sources), *SGD, *run)
    (batch,), step = batches(), folder.metrics()[1]
    kl = [summed_kl(student, load(name), by_source(batch, at)) for at, name in ((0, teacher), (2, other))]
    counts = np.bincount(batch.piece_sources, batch.sum_by_piece(batch.supervised))
    loss = (sum(kl) + counts[1] * stock_loss(student, by_source(batch, 1))) / counts.sum()
    assert step["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert [step["kl/a"], step["kl/b"]] == pytest.approx(
        [kl[0].item() / counts[0], kl[1].item() / counts[2]], abs=1e-5
    )
    assert "kl/chats" not in step and 1 <= step["length/a"] <= 7
    expected = gradient(loss, student)
    assert (change_of(folder, student) - expected).norm() < 1e-4 * expected.norm()


def test_the_cache_is_unbiased_where_the_likeliest_tokens_alone_are_not():
    generator, count = torch.manual_seed(0), 40_000
    odds, student = (2 * torch.randn(2, 300, generator=generator)).softmax(-1)
    entries = teacher_cache.compress(odds.expand(count, -1), torch.rand(count, dtype=torch.float64))
    ids, weights = torch.tensor(entries["ids"]).long(), torch.tensor(teacher_cache.weights_of(entries["top"]))
    # The gradient at the logits is the student's distribution less this one.
    mean = (
        torch.zeros(300, dtype=torch.float64).index_add(0, ids.flatten(), weights.flatten().double()) / count
    )
    assert (mean - odds).abs().max() < 4e-4 and odds.topk(16).values.sum() < 0.8
    losses = torch.tensor(entries["offset"].copy()) - (weights * student.log()[ids]).sum(1)
    exact = (odds * (odds / student).log()).sum()
    assert abs(losses.mean() - exact) < 4 * losses.std() / count**0.5 < 0.01
    sure = teacher_cache.compress(torch.eye(300)[:2], torch.tensor([0.0, 0.999]))
    assert sure["offset"].tolist() == [0, 0] and teacher_cache.weights_of(sure["top"])[:, 0].tolist() == [
        1,
        1,
    ]


def test_on_fixed_text_the_step_follows_the_cached_distributions(
    train, tiny_model, teacher, tmp_path, batches
):
    """The test above shows that those are right on average."""
    (prose := tmp_path / "prose.txt").write_text("the work shall mean any form of this license " * 20)
    sources = {"chats": chats(tmp_path, teacher=teacher), "prose": {"path": str(prose), "teacher": teacher}}
    folder, student = train(mixture(**sources), *SGD, "train.batch_size=12"), load(tiny_model)
    (batch,) = batches()
    assert set(batch.sources) == {0, 1}
    theirs, ours = (
        torch.cat(
            [x(torch.tensor([ids])).logits[0, :-1, :384][flags[1:]] for ids, flags in pieces_of(batch)]
        ).log_softmax(-1)
        for x in (load(teacher).requires_grad_(False), student)
    )
    ids, weights = (
        torch.tensor(batch.per_token[f"teacher_{x}"][batch.supervised]) for x in ("ids", "weights")
    )
    torch.testing.assert_close(weights[:, :8], theirs.gather(1, ids[:, :8].long()).exp(), atol=1e-5, rtol=0)
    torch.testing.assert_close(weights[:, :8], theirs.topk(8).values.exp(), atol=1e-5, rtol=0)
    loss = (weights * (theirs - ours).gather(1, ids.long())).sum(1).mean()
    assert folder.metrics()[1]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert loss.item() == pytest.approx((theirs.exp() * (theirs - ours)).sum(1).mean().item(), rel=0.05)
    expected = gradient(loss, student)
    assert (change_of(folder, student) - expected).norm() < 1e-4 * expected.norm()


def test_a_teacher_is_computed_once_and_gone_before_the_first_step(
    train, teacher, tmp_path, capsys, monkeypatch
):
    run, update = (
        [mixture(chats=chats(tmp_path, teacher=teacher, holdout=4)), f"cache_dir={tmp_path / 'c'}"],
        Stepper.update,
    )

    def alone(*arguments):
        assert not any(
            type(x) is torch.nn.Parameter and x.shape == (400, 48) and not x.is_meta for x in gc.get_objects()
        )
        return update(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr("gc.collect", collect)
        collect()
        patch.setattr(Stepper, "update", alone)
        first = train(*run)
    assert "new token(s)" in capsys.readouterr().err
    with monkeypatch.context() as patch:
        patch.setattr("mixtune.training.teachers._Loader._load", None)
        train(*run, "train.lr=1e-3", "adapter=lora", name="swept")
    assert "all were in the cache" in capsys.readouterr().err
    (entries,) = (tmp_path / "c").rglob("entries.bin")
    entries.write_bytes(bytes(entries.stat().st_size))
    assert_same_curve(train(*run, name="again").path, first.path, 1e-6)
    assert "new token(s)" in capsys.readouterr().err


def test_held_out_text_has_its_usual_loss_and_its_kl(train, teacher, tmp_path, capsys):
    sources = {"chats": chats(tmp_path, teacher=teacher, holdout=8, count=40)}
    sources["asks"] = prompts(tmp_path, teacher=teacher, holdout=4, as_messages=True)
    folder = train(mixture(**sources), "train.steps=12", "objective.max_new_tokens=6")
    first, last, student = folder.metrics()[0], folder.metrics()[-1], load(folder.model)
    rows = prepare(folder.read_config())["chats"].holdout
    pieces = pieces_of(packed := rows.gather(np.arange(len(rows))))
    assert last["eval/loss/chats"] == pytest.approx(stock_loss(student, pieces).item(), abs=1e-4)
    kl = summed_kl(student, load(teacher), pieces) / packed.supervised.sum()
    assert last["eval/kl/chats"] == pytest.approx(kl.item(), rel=0.1)
    assert last["eval/kl/asks"] == pytest.approx(last["eval/loss/asks"])
    assert all(last[name] < 0.8 * first[name] for name in ("eval/kl/chats", "eval/kl/asks"))
    assert "KL before" in capsys.readouterr().out


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_base_is_the_model_that_the_run_began_with(
    train, tiny_model, tmp_path, batches, monkeypatch, adapter
):
    began = train("adapter=lora", "train.lr=0.1", name="first")
    monkeypatch.setattr("mixtune.training.teachers._Loader", None)  # No second model is loaded.
    sources = {"task": chats(tmp_path, "task"), "kept": chats(tmp_path, teacher="base", holdout=4)}
    sources["asks"] = prompts(tmp_path, teacher="base")
    run = [
        mixture(**sources),
        f"model.name={began.adapter}",
        f"adapter={adapter}",
        "objective.max_new_tokens=6",
    ]
    run += ["train.schedule=constant", "train.batch_size=12"]
    once, steps = train(*run, "train.steps=1", name="once"), train(*run, "train.steps=2").metrics()
    assert [steps[0]["eval/kl/kept"], steps[1]["kl/kept"], steps[1]["kl/asks"]] == pytest.approx(
        [0] * 3, abs=1e-5
    )
    pieces = by_source(batches()[-1], 2)
    kl = summed_kl(load(once.model), load(began.model), pieces) / sum(sum(flags) for _, flags in pieces)
    assert steps[2]["kl/asks"] == pytest.approx(kl.item(), rel=1e-3) and steps[2]["kl/kept"] > 1e-3


@pytest.mark.parametrize("kind", ["dpo", "kto", "grpo"])
def test_beside_preferences_and_rewards(train, tiny_model, teacher, tmp_path, batches, kind):
    main = {"path": str(write_jsonl(tmp_path / "main.jsonl", records("kto" if kind == "kto" else "dpo", 20)))}
    main = prompts(tmp_path, "main", reward=reward("by_ids")) if kind == "grpo" else main
    sources = {"main": main, "chats": chats(tmp_path, teacher=teacher, holdout=4)}
    sources["asks"] = prompts(tmp_path, teacher=teacher, holdout=4)
    sources = {name: source | {"weight": 1} for name, source in sources.items()}
    run = [*GRPO, "objective.temperature=0.5"] if kind == "grpo" else [f"objective.kind={kind}", GRPO[2]]
    steps = train(mixture(**sources), *run, "train.batch_size=6").metrics()
    for name, at, tolerance in (("chats", 1, 0.2), ("asks", 2, 1e-4)):
        pieces = by_source(batches()[0], at)
        kl = summed_kl(load(tiny_model), load(teacher), pieces) / sum(sum(flags) for _, flags in pieces)
        assert steps[1][f"kl/{name}"] == steps[1][f"loss/{name}"] == pytest.approx(kl.item(), rel=tolerance)
        assert steps[-1][f"eval/kl/{name}"] < steps[0][f"eval/kl/{name}"]


def test_under_the_adaptive_sampler(train, teacher, tmp_path):
    sources = {
        "chats": chats(tmp_path, teacher=teacher, holdout=6, count=60),
        "kept": chats(tmp_path, "kept", teacher="base"),
    }
    sources["asks"] = prompts(tmp_path, teacher=teacher, holdout=4)
    folder = train(
        mixture(**sources), "sampler.kind=adaptive", "objective.max_new_tokens=4", "train.steps=40"
    )
    assert folder.plan()["pilot"]["targets"]["asks"]["sources"]["kept"]["transfer"]
    assert folder.metrics()[0]["eval/kl"] > folder.metrics()[-1]["eval/kl"]


def test_a_teacher_that_was_replaced_is_refused(train, teacher, tmp_path):
    own = shutil.copytree(teacher, tmp_path / "teacher")
    train(run := mixture(chats=chats(tmp_path, teacher=str(own))))
    make_tiny_model(own, "llama", **TINY_ARCHITECTURES["llama"])
    with pytest.raises(UserError, match="has changed since the training started"):
        train(run)


def test_another_vocabulary_or_template_is_refused_with_the_way_round(train, teacher, tiny_models, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(own := shutil.copytree(teacher, tmp_path / "teacher"))
    tokenizer.chat_template = tokenizer.chat_template.replace("assistant\n", "model\n").replace(
        "['role'] }}", "['role'] | replace('assistant', 'model') }}"
    )
    tokenizer.save_pretrained(own)
    with pytest.raises(UserError, match=r"chat template of .*model\\n.*task=infer.*predictions.jsonl"):
        train(mixture(chats=chats(tmp_path, teacher=str(own))))
    train(mixture(text=chats(tmp_path, teacher=str(own), text="{prompt}")), name="plain text has no template")
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(own)
    with pytest.raises(
        UserError, match=r"vocabulary of .* \(385 tokens\) is not the student's \(384\).*task=infer"
    ):
        train(mixture(chats=chats(tmp_path, teacher=str(own))))
    for keys, said in (
        ({"teacher": str(tiny_models("t5"))}, "is an encoder-decoder"),
        ({"teacher": "./missing"}, "chats.teacher"),
    ):
        with pytest.raises(UserError, match=said):
            train(mixture(chats=chats(tmp_path, **keys)))
    pairs = {"path": str(write_jsonl(tmp_path / "pairs.jsonl", records("dpo", 9))), "teacher": teacher}
    with pytest.raises(UserError, match="has preferences, so it can have no teacher"):
        train(mixture(pairs=pairs), "objective.kind=dpo")
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_the_plan_counts_teachers_and_the_cache_can_be_cleared(mixtune, teacher, tmp_path):
    run = ["mixture=file", f"mixture.sources.data.path={chats(tmp_path)['path']}", "tracking=none"]
    run += ["mixture.sources.data.holdout=0"]
    plans = []
    for name, own in {"plain": [], "taught": [f"mixture.sources.data.teacher={teacher}"]}.items():
        mixtune(*run, *own, "task=plan", f"hydra.run.dir={name}")
        plans.append(json.loads((tmp_path / name / "plan.json").read_text()))
    assert plans[0]["memory"]["teachers_gb"] == 0 < plans[1]["memory"]["teachers_gb"]
    more = (plans[1]["disk"]["token_cache_gb"] - plans[0]["disk"]["token_cache_gb"]) * 2**30
    assert more == pytest.approx(100 * plans[1]["sources"]["data"]["supervised_tokens"])
    mixtune(*run, *own, "task=train", "train.epochs=1", "hydra.run.dir=taught")
    assert sum(file.stat().st_size for file in tmp_path.rglob("entries.bin")) == pytest.approx(more)
    assert "(teachers)" in mixtune("task=cache")
    mixtune("task=cache", "cache.clear=true")
    assert not list(tmp_path.rglob("entries.bin"))
    assert "needs mixture.sources.data.response" in mixtune(*run, "mixture.sources.data.prompt={a}", ok=False)
