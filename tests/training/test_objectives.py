"""Each objective's loss and gradient, beside TRL's or stock transformers' on the same records."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from objective_runs import TEMPLATE, records
from packed_batches import Plain
from support import needed, write_jsonl
from transformers import AutoTokenizer

from mixtune.config.schema import Config
from mixtune.data.prepare import prepare
from mixtune.data.tokenizer import load_tokenizer
from mixtune.launch.world import World
from mixtune.mixing.batches import gather
from mixtune.models import head, lazy, load
from mixtune.models.trials import FastPaths
from mixtune.objectives import base as objectives
from mixtune.objectives.transforms import Origin
from mixtune.training.accumulation import Accumulator
from mixtune.training.stepper import Stepper


@pytest.fixture
def case(usual, tmp_path, tiny_models):
    """An objective on one batch of all of some records, and a stock copy of its model."""

    class Case:
        def __init__(self, kind, model, sources, paths=None, tokens=100, packing=True, **settings):
            values = copy.deepcopy(usual)
            values["objective"] |= {"kind": kind, **settings}
            values["model"] |= {
                "name": str(tiny_models(model)),
                "chat_template": TEMPLATE if kind in ("dpo", "kto", "orpo") else None,
            }
            values["train"]["packing"] = packing
            values["mixture"]["sources"] = {
                name: {"path": str(write_jsonl(tmp_path / f"{name}.jsonl", each)), "holdout": 0}
                for name, each in sources.items()
            }
            config = Config.from_dict(values)
            prepared, tokenizer = prepare(config), load_tokenizer(config.model)
            self.spec, self.tokenizer = load.Spec.of(config, prepared), tokenizer.hf
            self.model = lazy.settle(load.build(self.spec, tokenizer.vocab_size))
            self.stock, chosen = copy.deepcopy(self.model), objectives.find(config.objective)
            setup = objectives.Setup.of(self.spec, load.embeddings_of(self.model, self.spec, tokenizer))
            self.found, self.notes = chosen.probe(self.model, setup)
            self.objective = chosen(self.model, paths or self.found, torch.float32, setup=setup)
            rows = [source.train for source in prepared.values()]
            places = np.repeat(np.arange(len(rows)), [len(each) for each in rows])
            batch = gather(rows, places, np.concatenate([np.arange(len(each)) for each in rows]))
            self.batch, self.sources = dataclasses.replace(batch, step=1), len(rows)
            splitter = self.objective.splitter(World(), tokens, None)
            self.accumulator = Accumulator(Plain(self.objective), splitter)
            transforms = self.objective.transforms(Origin(str(tmp_path), "about"))
            self.stepper = Stepper(self.accumulator, transforms, 0)

        def move_on(self):
            """Take the references, and then change both models alike. Returns the model as it was."""
            self.stepper.start([self.batch])
            first = copy.deepcopy(self.stock)
            torch.manual_seed(1)
            with torch.no_grad():
                for ours, theirs in zip(self.model.parameters(), self.stock.parameters(), strict=True):
                    ours.copy_(theirs.add_(torch.randn_like(theirs), alpha=0.02))
            return first

        def assert_matches(self, loss):
            self.batch = self.stepper.annotate(self.batch)
            weights = self.objective.weights(self.batch)
            sums, _ = self.accumulator.train(self.accumulator.split(self.batch), weights.max(), 0, "it")
            assert weights @ sums[:, 0] == pytest.approx(loss.item(), abs=1e-4)
            self.sums = np.array([sums[self.batch.piece_sources == at].sum(0) for at in range(self.sources)])
            loss.backward()
            whole = torch.nn.utils.get_total_norm([each.grad for each in self.stock.parameters()])
            assert whole > 1e-3
            for (name, ours), theirs in zip(
                self.model.named_parameters(), self.stock.parameters(), strict=True
            ):
                assert (ours.grad - theirs.grad).norm() <= 1e-4 * theirs.grad.norm() + 1e-6 * whole, name

    return Case


PATHS = [None, FastPaths(False, False, kernels="stock"), FastPaths(False, True)]


def trl_loss(name, made, first, data, tmp_path, **settings):
    trl, datasets = needed("trl"), needed("datasets")
    settings |= {"per_device_train_batch_size": len(data), "gradient_checkpointing": False, "bf16": False}
    arguments = getattr(trl, f"{name}Config")(
        output_dir=str(tmp_path), use_cpu=True, report_to="none", **settings
    )
    trainer = getattr(trl, f"{name}Trainer")(
        made.stock,
        first,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(data),
        processing_class=made.tokenizer,
    )
    made.stock.train()
    return trainer.compute_loss(
        made.stock, trainer.data_collator(list(trainer.train_dataset))
    ), trainer._metrics["train"]


@pytest.mark.parametrize("paths", PATHS)
def test_dpo_is_trls(case, tmp_path, paths):
    system = [{"role": "system", "content": "the work shall mean any form"}]
    data = [
        each | {"prompt": system * (at % 2) + each["prompt"]} for at, each in enumerate(records("dpo", 9))
    ]
    made = case("dpo", "llama", {"pairs": data}, paths, tokens=300, beta=0.3)
    loss, logged = trl_loss("DPO", made, made.move_on(), data, tmp_path, beta=0.3)
    made.assert_matches(loss)
    assert 0 < logged["rewards/accuracies"][0] < 1
    assert made.sums[0, 1:] / 9 == pytest.approx(
        [logged["rewards/accuracies"][0], logged["rewards/margins"][0]], abs=1e-4
    )


@pytest.mark.parametrize("paths", PATHS[:2])
def test_kto_is_trls(case, tmp_path, paths):
    data, settings = records("kto", 8), {"beta": 0.2, "desirable_weight": 0.7, "undesirable_weight": 1.5}
    # Neighbours lend each other their replies, so ours get the order of TRL's shuffle.
    shuffled = list(needed("datasets").Dataset.from_list(data).shuffle(seed=42))
    made = case("kto", "llama", {"verdicts": shuffled}, paths, packing=False, **settings)
    first = made.move_on()
    # So that replies to other prompts gain too, and TRL's estimate of the divergence is not 0.
    for model in (made.model, made.stock):
        model.model.norm.weight.data *= 0.8
    loss, logged = trl_loss("KTO", made, first, data, tmp_path, **settings)
    made.assert_matches(loss)
    assert 0.1 < made.batch.per_piece["kl"][0] == pytest.approx(logged["kl"][0], abs=1e-4)


@pytest.mark.parametrize("paths", PATHS[:2])
def test_orpo_is_the_papers_formula_on_stock_transformers(case, paths):
    data = records("dpo", 7)
    made, losses = case("orpo", "llama", {"pairs": data}, paths, tokens=300, beta=0.3), []

    def mean_logprob(prompt, reply):
        start = len(made.tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])
        ids = torch.tensor([made.tokenizer.apply_chat_template(prompt + reply)["input_ids"]])
        return -made.stock(ids, labels=ids.where(torch.arange(ids.shape[1]) >= start, -100)).loss

    for each in data:
        chosen, rejected = (mean_logprob(each["prompt"], each[side]).exp() for side in ("chosen", "rejected"))
        ratio = (chosen / (1 - chosen)) / (rejected / (1 - rejected))
        losses.append(-chosen.log() - 0.3 * ratio.log().sigmoid().log())
    made.assert_matches(torch.stack(losses).mean())


def test_a_supervised_source_counts_by_its_share_of_the_rows(case, tmp_path):
    pairs, plain = records("dpo", 6), records("seq2seq", 2)
    made = case("dpo", "llama", {"pairs": pairs, "plain": plain}, packing=False, supervised_weight=0.5)
    first, total, count = made.move_on(), 0, 0
    for each in plain:
        turns = [
            {"role": "user", "content": each["prompt"]},
            {"role": "assistant", "content": each["completion"]},
        ]
        prompt = made.tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor([made.tokenizer.apply_chat_template(turns)["input_ids"]])
        labels = ids.where(torch.arange(ids.shape[1]) >= len(prompt), -100)
        tokens = ids.shape[1] - len(prompt)
        total, count = total + tokens * made.stock(ids, labels=labels).loss, count + tokens
    loss, _ = trl_loss("DPO", made, first, pairs, tmp_path)
    made.assert_matches(6 / 8 * loss + 2 / 8 * 0.5 * total / count)
    assert np.isnan(made.sums[1, 1:]).all()


def test_a_pair_is_never_parted_and_its_prompt_is_computed_once(case):
    data = records("dpo", 12)
    made = case("dpo", "llama", {"pairs": data}, tokens=1)
    made.move_on()
    micro_batches = made.accumulator.split(made.batch).micro_batches
    assert [(len(each.lengths), each.examples) for each in micro_batches] == [(2, 1)] * 12
    prompts = [
        made.tokenizer.apply_chat_template(each["prompt"], add_generation_prompt=True) for each in data
    ]
    assert sum(each.prefix_lengths[1] for each in micro_batches) >= sum(
        len(each["input_ids"]) for each in prompts
    )
    assert case("dpo", "llama", {"pairs": data}, packing=False).batch.pieces_per_row.tolist() == [2] * 12


@pytest.mark.parametrize("kept", [0, 1, 9])
def test_the_head_gives_each_position_its_own_gradient(monkeypatch, kept):
    monkeypatch.setattr(head, "_KEPT_ON_CPU", kept)
    monkeypatch.setattr(head, "_chunks", lambda *_: [slice(0, 4), slice(4, 8), slice(8, 12)])
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(6, 20), torch.randn(11, 6, requires_grad=True)
    targets, upstream, rule = torch.randint(20, (11,)), torch.randn(11), head.LogitRule(0.5, 2.0)
    ours = head.ChunkedHead(layer, rule, torch.float32).position_losses(hidden, targets)
    theirs = torch.nn.functional.cross_entropy(2 * torch.tanh(layer(hidden) / 4), targets, reduction="none")
    results = [
        [each, *torch.autograd.grad(each, [hidden, *layer.parameters()], upstream)] for each in (ours, theirs)
    ]
    torch.testing.assert_close(*results)


def masked_examples(made):
    """What the objective shows and hides of each piece, as stock inputs and labels."""
    for batch in made.accumulator.split(made.batch).micro_batches:
        labels = torch.full([batch.input_ids.numel()], -100).index_put_([batch.predictors], batch.targets)
        ids, labels = (
            each.flatten()[batch.context].split(batch.lengths) for each in (batch.input_ids, labels)
        )
        yield from zip(ids, labels, strict=True)


@pytest.mark.parametrize(
    ("model", "paths"),
    [
        ("bert", None),
        ("xlm-roberta", None),
        ("distilbert", None),
        ("deberta", None),
        *(("bert", each) for each in PATHS[1:]),
    ],
)
def test_masked_is_stock(case, model, paths):
    data = records("masked", 12)
    made = case("masked", model, {"texts": data}, paths, tokens=150)
    assert made.found.packed == (model != "deberta") == (not made.notes) and made.found.chunked_head
    inputs, labels = zip(*masked_examples(made), strict=True)
    whole = [ids.where(label < 0, label).tolist() for ids, label in zip(inputs, labels, strict=True)]
    assert sorted(whole) == sorted(made.tokenizer([each["text"] for each in data])["input_ids"])
    padded = made.tokenizer.pad({"input_ids": [each.tolist() for each in inputs]}, return_tensors="pt")
    labels = torch.nn.utils.rnn.pad_sequence(list(labels), batch_first=True, padding_value=-100)
    made.assert_matches(made.stock(**padded, labels=labels).loss)


def test_masks_follow_the_recipe_and_the_step(case):
    long = {"text": " ".join(each["text"] for each in records("masked", 900))}
    made = case("masked", "bert", {"texts": [long]}, tokens=2**20, mask_rate=0.3)

    def drawn(step, seed=0):
        made.batch.step, setup = step, dataclasses.replace(made.objective.setup, seed=seed)
        made.accumulator.splitter = dataclasses.replace(made.accumulator.splitter, setup=setup)
        return [torch.cat(each) for each in zip(*masked_examples(made), strict=True)]

    ids, labels = drawn(1)
    shown, targets, framing = ids[labels >= 0], labels[labels >= 0], (ids == 0) | (ids == 2)
    assert framing.sum() == 2 * len(made.batch) and not (labels[framing] >= 0).any()
    assert (~framing).sum() == len(made.tokenizer.encode(long["text"], add_special_tokens=False))
    assert len(targets) / (~framing).sum() == pytest.approx(0.3, abs=0.01)
    assert len(targets) == made.objective.count(made.batch).sum()
    assert [(shown == 3).float().mean(), (shown == targets).float().mean()] == pytest.approx(
        [0.8, 0.1], abs=0.02
    )
    assert drawn(1)[0].equal(ids) and not drawn(2)[1].equal(labels) and not drawn(1, seed=1)[1].equal(labels)
    assert drawn(0)[0].equal(drawn(0, seed=1)[0])
    assert (drawn(0)[1] >= 0).sum() / (~framing).sum() == pytest.approx(0.15, abs=0.01)


@pytest.mark.parametrize(
    ("model", "paths"),
    [("t5", None), ("flan", None), ("bart", None), *(("bart", each) for each in PATHS[1:])],
)
def test_seq2seq_is_stock(case, model, paths):
    data = records("seq2seq", 14)
    made = case("seq2seq", model, {"tasks": data}, paths, tokens=200)
    assert made.found == FastPaths(True, True), made.notes
    inputs = made.tokenizer([each["prompt"] for each in data], padding=True, return_tensors="pt")
    labels = made.tokenizer([each["completion"] for each in data], padding=True, return_tensors="pt")[
        "input_ids"
    ]
    made.assert_matches(
        made.stock(inputs["input_ids"], inputs["attention_mask"], labels=labels.where(labels != 1, -100)).loss
    )


@pytest.mark.parametrize(
    ("model", "paths"),
    [
        *(
            (name, None)
            for name in ("bert", "xlm-roberta", "distilbert", "deberta", "llama", "gpt2", "bloom")
        ),
        ("bert", PATHS[1]),
    ],
)
def test_classify_is_stock(case, tiny_models, model, paths):
    long = {"text": "the work " * 80, "label": "good"}
    sources = {"mood": [*records("classify", 9), long], "colour": records("colours", 6)}
    made = case("classify", model, sources, paths, tokens=150)
    assert made.found.packed == (model not in ("deberta", "bloom"))
    tokenizer, names, losses, right = (
        AutoTokenizer.from_pretrained(tiny_models(model)),
        made.stock.config.label2id,
        [],
        [],
    )
    for task, data in sources.items():
        own = [column for name, column in names.items() if name.startswith(task)]
        for each in data:
            logits = made.stock(
                **tokenizer(each["text"], truncation=True, max_length=64, return_tensors="pt")
            ).logits[0, own]
            target = own.index(names[f"{task}/{each['label']}"])
            losses.append(-logits.log_softmax(0)[target])
            right.append(logits.argmax() == target)
    made.assert_matches(sum(losses) / 16)
    assert made.sums[:, 1].tolist() == [sum(right[:10]), sum(right[10:])]
