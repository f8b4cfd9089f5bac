"""The whole command on one process, against a plain loop over stock transformers."""

import json
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import read_jsonl, write_jsonl
from training_runs import WORDS, assert_same_curve, logits, pieces_of, stock_loss
from transformers import AutoModelForCausalLM, AutoTokenizer

from mixtune.config.training import Train
from mixtune.data.prepare import prepare
from mixtune.mixing.batches import load_batch
from mixtune.mixing.plan import make_schedule
from mixtune.mixing.rates import learning_rate
from mixtune.runs.folder import RunFolder


def test_twenty_steps_equal_a_plain_loop(reference, tiny_model):
    folder = RunFolder(reference())
    config, (before, *records) = folder.read_config(), folder.metrics()
    sources = prepare(config)
    schedule = make_schedule(config.sampler, config.mixture, config.train, config.seed, sources)
    model = AutoModelForCausalLM.from_pretrained(tiny_model)

    def check_holdouts(record):
        losses = {
            name: stock_loss(model, pieces_of(source.holdout.gather(np.arange(len(source.holdout))))).item()
            for name, source in sources.items()
        }
        assert {name: record[f"eval/loss/{name}"] for name in sources} == pytest.approx(losses, abs=1e-4)
        assert record["eval/loss"] == pytest.approx(sum(losses.values()) / 3, abs=1e-4)

    check_holdouts(before)
    optimizer = torch.optim.AdamW(
        [
            {"params": [each for each in model.parameters() if each.ndim > 1], "weight_decay": 0.1},
            {"params": [each for each in model.parameters() if each.ndim == 1], "weight_decay": 0},
        ]
    )
    assert [record["step"] for record in records] == list(range(1, 21))
    for record in records:
        batch = load_batch(schedule, [source.train for source in sources.values()], record["step"])
        for index in set(batch.sources):
            alone = stock_loss(model, pieces_of(batch.select(np.flatnonzero(batch.sources == index))))
            assert record[f"loss/{list(sources)[index]}"] == pytest.approx(alone.item(), abs=1e-4)
        loss = stock_loss(model, pieces_of(batch))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        assert norm > 0.5, "clipping must be active for this test to cover it"
        assert (record["loss"], record["grad_norm"]) == pytest.approx((loss.item(), norm.item()), abs=1e-4)
        assert record["tokens"] == len(batch.ids) and sum(record["rows"].values()) == 5
        for group in optimizer.param_groups:
            group["lr"] = record["lr"]
        optimizer.step()
        optimizer.zero_grad()
    check_holdouts(records[-1])
    assert [record["step"] for record in records if "eval/loss" in record] == [10, 20]
    torch.testing.assert_close(logits(folder.model), logits(model), atol=1e-3, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox", "bloom"])
def test_first_loss_on_packed_rows_is_that_of_each_example_alone(
    mixtune, tmp_path, tiny_models, architecture
):
    """The reference tokenizes for itself, so this covers the data's way from file to loss."""
    pairs = [("Name a work", "This one."), ("Why", "Because of the license, and more"), ("A b c d e", "No")]
    texts = ["You may copy the work.", "Any form", "Under this notice, shall mean any of the terms"]
    write_jsonl(tmp_path / "qa.jsonl", [{"prompt": prompt, "completion": reply} for prompt, reply in pairs])
    (tmp_path / "prose.txt").write_text("\n".join(texts))
    folder = tiny_models(architecture)
    output = mixtune(
        *["task=train", "tracking=none", "mixture=none", f"model.name={folder}", "hydra.run.dir=run"],
        *[
            "mixture.sources.qa={path: qa.jsonl, holdout: 0}",
            "mixture.sources.prose={path: prose.txt, holdout: 0}",
        ],
        *["mixture.sources.qa.weight=1", "train.seq_len=256", "train.batch_size=2", "train.precision=fp32"],
        "train.epochs=1",
    )
    assert ("trained unpacked" in output) == (architecture == "bloom")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    examples = [
        (ids := [*tokenizer.encode(text), tokenizer.eos_token_id], [True] * len(ids)) for text in texts
    ]
    for prompt, reply in pairs:
        asked = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True
        )
        asked, answer = asked["input_ids"], [*tokenizer.encode(reply), tokenizer.eos_token_id]
        examples.append((asked + answer, [False] * len(asked) + [True] * len(answer)))
    _, first = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert first["rows"] == {"qa": 1, "prose": 1}
    expected = stock_loss(AutoModelForCausalLM.from_pretrained(folder), examples)
    assert first["loss"] == pytest.approx(expected.item(), abs=1e-4)
    assert not torch.equal(logits(tmp_path / "run/model"), logits(folder))


@pytest.mark.parametrize(
    ("schedule", "warmup", "expected"),
    [
        ("cosine", 2, [0.5, 1, 1, 0.8536, 0.5, 0.1464]),
        ("linear", 0.3, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("constant", 0, [1] * 6),
        ("cosine", 12, [step / 12 for step in range(1, 7)]),
    ],
)
def test_learning_rates(schedule, warmup, expected):
    train = Train(lr=1.0, schedule=schedule, warmup=warmup)
    assert [learning_rate(train, step, 6) for step in range(1, 7)] == pytest.approx(expected, abs=1e-4)


def test_fp16_follows_the_fp32_curve(mixtune, settings, reference, tmp_path):
    mixtune(*settings, "train.precision=fp16", "hydra.run.dir=run")
    assert_same_curve(tmp_path / "run", reference(), tolerance=0.01)


def test_fp16_repeats_a_step_that_overflows_and_writes_a_profile(
    mixtune, settings, reference, tmp_path, tiny_model
):
    # The same function, with a gradient inside attention that overflows at the first loss scale.
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    model.model.layers[0].self_attn.v_proj.weight.data /= 256
    model.model.layers[0].self_attn.o_proj.weight.data *= 256
    model.save_pretrained(shutil.copytree(tiny_model, tmp_path / "steep"))
    one_step = (f"model.name={tmp_path / 'steep'}", "train.steps=1", "train.lr=1e-5")
    mixtune(*settings, *one_step, "train.precision=fp16", "train.profile=true", "hydra.run.dir=run")
    trace = json.loads((tmp_path / "run/profile/rank-0.json").read_text())
    calls = [event.get("name") for event in trace["traceEvents"]]
    # The step was tried more than once, and applied once: to the matrices, and to the vectors.
    assert calls.count("aten::_foreach_norm") > 1 and calls.count("aten::_fused_adamw_") == 2
    assert_same_curve(tmp_path / "run", reference(*one_step), tolerance=0.01)


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(mixtune, settings, tmp_path):
    from safetensors.torch import load_file

    # Weight decay this strong multiplies the weights by about -1000 a step.
    diverging = ["train.lr=1", "train.weight_decay=1000", "train.checkpoint_every=1", "train.keep_last=1"]
    output = mixtune(*settings, *diverging, "hydra.run.dir=run", ok=False)
    assert "not finite" in output and "Traceback" not in output
    folder = RunFolder(tmp_path / "run")
    assert folder.summary()["status"] == "failed" and not folder.model.exists()
    (kept,) = folder.checkpoints.iterdir()
    assert 0 < int(kept.name.removeprefix("step-")) <= folder.metrics()[-1]["step"] < 20
    assert all(each.isfinite().all() for each in load_file(kept / "tensors-00000-00000.safetensors").values())


def test_more_sources_train_than_files_may_be_open(mixtune, tmp_path):
    sources = {f"s{number}": {"path": str(tmp_path / f"{number}.txt"), "holdout": 1} for number in range(130)}
    for name, source in sources.items():
        Path(source["path"]).write_text(f"one {name}\ntwo {name}")
    (tmp_path / "conf/mixture").mkdir(parents=True)
    (tmp_path / "conf/mixture/many.yaml").write_text(json.dumps({"sources": sources}))
    settings = ["task=train", "tracking=none", "train.steps=1", "train.batch_size=130", "train.seq_len=32"]

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    mixtune("--config-dir", "conf", "mixture=many", "hydra.run.dir=run", *settings, preexec_fn=limit)
    last = read_jsonl(tmp_path / "run/metrics.jsonl")[-1]
    assert last["rows"] == dict.fromkeys(sources, 1) and all(f"eval/loss/{name}" in last for name in sources)


def test_a_slow_run_is_saved_by_the_clock(train):
    steps = ("train.steps=4", "train.keep_last=9")
    assert len(list(train(*steps, "train.checkpoint_minutes=1.0e-9", name="slow").checkpoints.iterdir())) == 4
    assert len(list(train(*steps, name="quick").checkpoints.iterdir())) == 1


def test_the_error_of_the_held_out_loss_is_that_of_resampling_its_examples(train, tmp_path):
    draw = np.random.default_rng(0)
    lines = [" ".join(draw.choice(WORDS[: 2 + at % 12], draw.integers(2, 9))) + f" {at}" for at in range(260)]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    folder = train(f"mixture.sources={{a: {{path: {tmp_path / 'a.txt'}, holdout: 200}}}}")
    model, rows = (
        AutoModelForCausalLM.from_pretrained(folder.model),
        prepare(folder.read_config())["a"].holdout,
    )
    pieces = pieces_of(rows.gather(np.arange(len(rows))))
    losses = np.array([stock_loss(model, [each]).item() for each in pieces])
    sizes = rows.gather(np.arange(len(rows))).lengths - 1
    samples = [np.average(losses[at], weights=sizes[at]) for at in draw.integers(200, size=(4000, 200))]
    last = folder.metrics()[-1]
    assert last["eval/stderr"] == last["eval/stderr/a"] == pytest.approx(np.std(samples), rel=0.06)
