"""GRPO, as whole runs on tiny models. TRL is the reference for the loss."""

import json
import shutil
import time

import numpy as np
import pytest
import torch
import yaml
from objective_runs import records
from reward_runs import GRPO, mixture, prompts, reward
from support import needed, read_jsonl, write_jsonl
from training_runs import assert_same_curve
from transformers import AutoModelForCausalLM, AutoTokenizer

from mixtune.errors import JobFailed, UserError


@pytest.fixture
def logged(tmp_path):
    """A source whose reward writes down its calls, and a function that reads those."""

    def source(function="by_ids", **keys):
        term = reward("logged", file=str(tmp_path / "calls.jsonl"), function=function)
        return prompts(tmp_path, **{"as_messages": True, "reward": term} | keys)

    return source, lambda: read_jsonl(tmp_path / "calls.jsonl")


def under_trl(model, folder, calls, steps, function="by_ids", **settings):
    """TRL's own loop with plain SGD, on the replies in `calls`. Returns its log and its model."""
    import reward_functions
    from datasets import Dataset

    trl, tokenizer = needed("trl"), AutoTokenizer.from_pretrained(model)
    waiting = iter(calls)

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return [ids for _ in range(len(prompt_ids) // 4) for ids in next(waiting)["ids"]], None, None

    network = AutoModelForCausalLM.from_pretrained(model)
    settings = {
        "epsilon_high": 0.28,
        "delta": 3.0,
        "max_completion_length": 6,
        "num_generations": 4,
    } | settings
    settings |= {"per_device_train_batch_size": 12, "max_steps": steps, "shuffle_dataset": False}
    settings |= {"learning_rate": 0.05, "optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0}
    settings |= {
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "save_strategy": "no",
        "logging_steps": 1,
    }
    arguments = trl.GRPOConfig(output_dir=str(folder), gradient_checkpointing=False, **settings)
    data = Dataset.from_list([{"prompt": call["prompts"][0]} for call in calls])
    trainer = Replaying(
        network, getattr(reward_functions, function), arguments, data, processing_class=tokenizer
    )
    trainer.train()
    return trainer.state.log_history[:-1], network


SGD = ["optimizer._target_=torch.optim.SGD", "train.lr=0.05", "train.schedule=constant"]
SGD += ["train.max_grad_norm=0", "train.weight_decay=0"]


@pytest.mark.parametrize(
    ("architecture", "ours", "theirs"),
    [
        ("llama", [], {}),
        (
            "gemma2",
            ["objective.temperature=0.7", "train.seq_len=32", "train.micro_batch_size=1"],
            {"temperature": 0.7},
        ),
        ("llama", ["objective.kl=0.5", "objective.temperature=1.3"], {"beta": 0.5, "temperature": 1.3}),
        (
            "llama",
            ["objective.updates=2", "objective.clip=0.05"],
            {"num_iterations": 2, "epsilon": 0.05, "epsilon_high": 0.05},
        ),
        ("bloom", ["objective.kl=0.5", "objective.temperature=0.8"], {"beta": 0.5, "temperature": 0.8}),
    ],
)
def test_loss_and_gradient_equal_trls(train, tiny_models, tmp_path, logged, architecture, ours, theirs):
    (source, calls), model = logged, tiny_models(architecture)
    folder = train(*GRPO, *SGD, mixture(asks=source()), f"model.name={model}", *ours)
    updates, steps = theirs.get("num_iterations", 1), folder.metrics()[1:]
    assert len(calls()) == 9
    log, expected = under_trl(model, tmp_path / "trl", calls(), 3 * updates, **theirs)
    for name in ("loss", "grad_norm"):
        means = np.reshape([line[name] for line in log], (3, updates)).mean(1)
        assert [step[name] for step in steps] == pytest.approx(means, rel=1e-4, abs=1e-5), name
    assert (steps[-1]["clipped/asks"] > 0) == (updates > 1)
    if "beta" in theirs:
        assert [step["kl/asks"] for step in steps] == pytest.approx([line["kl"] for line in log], abs=1e-5)
        assert steps[0]["kl/asks"] < 1e-8 < 1e-3 < steps[-1]["kl/asks"]
    first, trained = (
        AutoModelForCausalLM.from_pretrained(each).state_dict() for each in (model, folder.model)
    )
    for name, value in expected.state_dict().items():  # Under SGD, the change is the sum of the gradients.
        assert (trained[name] - value).norm() <= 1e-4 * (value - first[name]).norm() + 1e-6, name


def test_the_gradient_does_not_depend_on_accumulation(train, tmp_path):
    run = [*GRPO, mixture(asks=prompts(tmp_path, reward=reward("by_ids")))]
    whole, cut = train(*run), train(*run, "train.micro_batch_size=1", name="cut")
    assert whole.setup()["micro_batch_tokens"] > 10 * cut.setup()["micro_batch_tokens"]
    assert_same_curve(cut.path, whole.path)


@pytest.mark.parametrize("own", [["objective.temperature=0.5"], ["adapter=lora", "train.lr=0.1"]])
def test_the_sampler_has_the_trainers_weights_and_temperature(train, tmp_path, own):
    """The long system prompt is a prefix, whose keys the engine would keep from step to step."""
    source = prompts(
        tmp_path, reward=reward("by_ids"), system="you may under this license", prompt="{prompt}"
    )
    steps = train(*GRPO, mixture(asks=source), "train.seq_len=96", *own).metrics()[1:]
    assert max(step["logprob_gap/asks"] for step in steps) < 1e-4


def test_a_sampler_that_disagrees_with_the_trainer_stops_the_run(train, tmp_path, monkeypatch):
    monkeypatch.setattr("mixtune.generation.native.core.Engine.follow", lambda *_: None)
    source = prompts(
        tmp_path, reward=reward("by_ids"), system="you may under this license " * 3, prompt="{prompt}"
    )
    run = ["objective.temperature=0.2", "train.lr=0.3", "train.seq_len=128"]
    with pytest.raises(JobFailed, match="in step 2 the sampler's log-probabilities are"):
        train(*GRPO, mixture(asks=source), *run)


def test_any_end_token_ends_a_reply_and_is_trained(train, tiny_model, tmp_path, logged):
    (source, calls), model = logged, shutil.copytree(tiny_model, tmp_path / "model")
    ends = list(range(100, 200))
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, *ends]}))
    step = train(*GRPO, mixture(asks=source()), f"model.name={model}", "train.steps=1").metrics()[1]
    replies = [ids for call in calls() for ids in call["ids"]]
    stopped = [ids[-1] in [2, *ends] for ids in replies]
    assert sum(stopped) > 6 and not any(token in ends for ids in replies for token in ids[:-1])
    assert step["cut_off/asks"] == pytest.approx(1 - np.mean(stopped))
    assert step["length/asks"] == pytest.approx(np.mean(list(map(len, replies))))


def surrogate(model, calls):
    """The gradient's norm of the mean, over the scored replies' tokens, of minus advantage times log-prob."""
    tokenizer, total, tokens = AutoTokenizer.from_pretrained(model.name_or_path), 0, 0
    for call in calls:
        prompt = tokenizer.apply_chat_template(call["prompts"][0], add_generation_prompt=True)["input_ids"]
        scored = [(ids, x) for ids, x in zip(call["ids"], call["rewards"], strict=True) if x is not None]
        rewards = torch.tensor([value for _, value in scored])
        for ids, value in scored if len(set(rewards.tolist())) > 1 else ():
            logprobs = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            advantage = (value - rewards.mean()) / (rewards.std() + 1e-4)
            total, tokens = total - advantage * logprobs[range(len(ids)), ids].sum(), tokens + len(ids)
    return total / tokens


def norm_of(loss, model):
    return torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters()))).item()


@pytest.mark.parametrize("function", ["some_none", "only_even"])
def test_what_is_left_out_is_in_no_mean(train, tiny_model, logged, function):
    """Neither a reward of None, as if it were 0, nor its tokens or an equal group's, in the denominator."""
    source, calls = logged
    run = ["train.steps=1", "train.batch_size=6", "objective.refills=0"]
    step = train(*GRPO, mixture(asks=source(function)), *run).metrics()[1]
    rewards = [value for call in calls() for value in call["rewards"]]
    assert step.get("unscored/asks", 0) == rewards.count(None) / len(rewards)
    assert step.get("unscored/asks") or step["equal_groups/asks"]
    assert step["reward/asks"] == pytest.approx(np.mean([value for value in rewards if value is not None]))
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    assert step["grad_norm"] == pytest.approx(norm_of(surrogate(model, calls()), model), rel=1e-4)


def test_the_sampled_ids_are_trained_after_one_start_token(train, tiny_model, tmp_path, logged):
    from tokenizers import processors

    (source, calls), folder = logged, shutil.copytree(tiny_model, tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder, bos_token="<|endoftext|>")
    start = processors.TemplateProcessing(single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    tokenizer.backend_tokenizer.post_processor = start
    tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    step = train(*GRPO, mixture(asks=source()), f"model.name={folder}", "train.steps=1").metrics()[1]
    replies = [ids for call in calls() for ids in call["ids"]]
    assert any(tokenizer.encode(tokenizer.decode(ids))[1:] != ids for ids in replies)
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert step["grad_norm"] == pytest.approx(norm_of(surrogate(model, calls()), model), rel=1e-4)


def test_the_reference_is_the_adapter_that_the_run_began_with(train, tmp_path):
    adapter = train("adapter=lora", "train.lr=0.1", name="first").adapter
    run = [
        *GRPO,
        mixture(asks=prompts(tmp_path, reward=reward("by_ids"))),
        "adapter=lora",
        "objective.kl=0.1",
    ]
    steps = train(*run, f"model.name={adapter}").metrics()[1:]
    assert steps[0]["kl/asks"] < 1e-8 < 1e-3 < steps[-1]["kl/asks"]


def test_each_source_has_its_share_of_the_gradient(train, tiny_model, tmp_path, logged):
    from training_runs import pieces_of, stock_loss

    from mixtune.data.prepare import prepare

    source, calls = logged
    chats = {"path": str(write_jsonl(tmp_path / "chats.jsonl", records("seq2seq", 1))), "holdout": 0}
    sources = {"a": source(name="a", weight=1), "b": source("only_even", name="b", weight=4), "chats": chats}
    run = ["train.batch_size=6", "train.steps=1", "objective.refills=0", "objective.supervised_weight=0.5"]
    folder = train(*GRPO, mixture(**sources), *run)
    step, model = folder.metrics()[1], AutoModelForCausalLM.from_pretrained(tiny_model)
    assert step["rows"]["a"] == step["rows"]["chats"] == 1 <= step["rows"]["b"] < 4
    chat = stock_loss(model, pieces_of(prepare(folder.read_config())["chats"].train.gather(np.arange(1))))
    loss = (surrogate(model, calls()[:1]) + 4 * surrogate(model, calls()[1:]) + 0.5 * chat) / 6
    assert step["grad_norm"] == pytest.approx(norm_of(loss, model), rel=1e-4)
    assert step["loss/chats"] == pytest.approx(chat.item(), abs=1e-5)


def test_equal_groups_are_replaced_from_their_source_within_the_bound(train, tmp_path, capsys):
    sources = {
        "half": prompts(tmp_path, "half", reward=reward("only_even"), weight=2),
        "all": prompts(tmp_path, "all", reward=reward("by_ids"), weight=1),
        "none": prompts(
            tmp_path,
            "none",
            reward=reward("logged", file=str(tmp_path / "none.log"), function="constant"),
            weight=1,
        ),
    }
    steps = train(*GRPO, mixture(**sources), "train.batch_size=4", "objective.refills=11").metrics()[1:]
    assert [step["rows"] for step in steps] == [{"half": 2, "all": 1}] * 3
    assert 0.2 < np.mean([step["equal_groups/half"] for step in steps]) < 0.8
    assert [step["equal_groups/none"] for step in steps] == [1] * 3
    tried = [call["n"][0] for call in read_jsonl(tmp_path / "none.log")]
    assert len(tried) == 3 * 12 and len(set(tried)) > 18
    said = capsys.readouterr().err
    assert said.count("Source 'none' has yielded nothing in its last 36 group(s)") == 1
    assert "Source 'half'" not in said


def test_a_run_that_nothing_teaches_stops_with_the_cause(train, tmp_path):
    source = prompts(tmp_path, label="n")
    with pytest.raises(
        JobFailed, match=r"no source teaches.*'asks'.*132 group.*cut off at objective.max_new"
    ):
        train(*GRPO, mixture(asks=source), "train.steps=1000")
    with pytest.raises(JobFailed, match="no source teaches"):
        train(*GRPO, mixture(asks=source), name="short")
    assert not list(tmp_path.glob("*/model"))


def test_a_run_that_has_learnt_all_ends_early_with_its_model(train, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("mixtune.objectives.grpo.silence._SPENT", 30)
    source = prompts(tmp_path, reward=reward("learnt_by_step_two"), holdout=4)
    folder = train(*GRPO, mixture(asks=source), "train.steps=50")
    assert "training ends after step 5 of 50, as no source teaches any more" in capsys.readouterr().err
    assert folder.model.exists() and folder.summary()["metrics"]["eval/reward/asks"] == 1


def test_it_learns_and_the_best_step_goes_by_the_reward(train, tmp_path, capsys):
    source = prompts(tmp_path, reward=reward("share_of_e"), holdout=8, count=40)
    run = ["objective.group_size=8", "train.steps=30", "train.lr=1e-2", "train.select=best"]
    folder = train(*GRPO, mixture(asks=source), *run)
    evaluated = [step for step in folder.metrics() if "eval/reward/asks" in step]
    assert evaluated[-1]["eval/reward/asks"] > evaluated[0]["eval/reward/asks"] + 0.25
    assert all(step["eval/loss"] == -step["eval/reward"] for step in evaluated)
    assert folder.selected()["step"] == max(evaluated, key=lambda step: step["eval/reward"])["step"]
    assert evaluated[0]["eval/entropy/asks"] > evaluated[-1]["eval/entropy/asks"] > 0
    assert "held-out reward before" in (said := capsys.readouterr().out) and "held-out loss" not in said


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ("raises", r"failed with KeyError: 'no such thing' \(at .*reward_functions.py line"),
        ("hangs", "gave no result in 2 s"),
        ("crashes", "ended its process, with status 3"),
        ("nan", "gave nan for the reply"),
        ("short", "gave 3 reward.s. for 4 replies"),
        ("text", "could not convert string to float: 'good'"),
    ],
)
def test_a_faulty_reward_names_its_record_and_loses_no_work(train, tmp_path, how, said):
    (switch := tmp_path / "switch").write_text(how)
    run = [*GRPO, mixture(asks=prompts(tmp_path, reward=reward("faulty", switch=str(switch))))]
    run += ["train.steps=4", "objective.reward_timeout=2", "objective.updates=2"]
    with pytest.raises(JobFailed, match=said) as failure:
        train(*run)
    record = switch.with_suffix(".record").read_text()
    assert f"record {record} (from 0) of source 'asks', '{record} " in str(failure.value)
    assert "in step 3" in str(failure.value)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000002"]
    if how == "raises":
        switch.write_text("")
        continued, whole = train(*run), train(*run, name="whole")
        assert_same_curve(continued.path, whole.path, 1e-6)
        assert continued.replies_file.read_text() == whole.replies_file.read_text()


def test_a_reward_that_fails_in_an_evaluation_loses_no_work(train, tmp_path):
    (switch := tmp_path / "switch").write_text("raises")
    source = prompts(tmp_path, reward=reward("faulty", switch=str(switch)), holdout=4)
    run = [*GRPO, mixture(asks=source), "train.steps=2"]
    with pytest.raises(JobFailed, match="in an evaluation"):
        train(*run)
    switch.write_text("")
    assert_same_curve(train(*run).path, train(*run, name="whole").path, 1e-6)


def test_a_reward_can_end_a_process_that_it_forked(train, tmp_path):
    source = prompts(tmp_path, reward=reward("with_a_time_limit"))
    folder = train(*GRPO, mixture(asks=source), "train.steps=1", "objective.reward_timeout=30")
    assert folder.metrics()[1]["reward_seconds"] < 30


def test_trls_functions_get_what_trl_gives_them(train, tmp_path, logged):
    source, calls = logged
    needed("trl")
    terms = [source()["reward"], reward("of_messages") | {"weight": 2}, reward("slowly") | {"weight": -1}]
    terms += [reward("longer_than", limit=9), {"_target_": "trl.rewards.think_format_reward", "weight": 7}]
    terms += [
        {
            "_target_": "trl.rewards.get_soft_overlong_punishment",
            "args": {"max_completion_len": 7, "soft_punish_cache": 2},
        }
    ]
    started = time.monotonic()
    folder = train(
        *GRPO, mixture(asks=source(as_messages=False, reward=terms)), "train.batch_size=12", "train.steps=2"
    )
    assert folder.metrics()[2]["reward_seconds"] < min(12 * 0.3, time.monotonic() - started), (
        "awaited in turn"
    )
    asked = {line["n"]: line["prompt"] for line in read_jsonl(tmp_path / "asks.jsonl")}
    assert [call["step"] for call in calls()] == [0] * 12 + [1] * 12
    tokenizer = AutoTokenizer.from_pretrained(folder.model)
    for call in calls():
        assert call["prompts"] == [asked[n] for n in call["n"]]
        assert call["completions"] == tokenizer.batch_decode(call["ids"], skip_special_tokens=True)
    first, lines = calls()[0], read_jsonl(folder.replies_file)[:4]
    for line, text, ids in zip(lines, first["completions"], first["ids"], strict=True):
        expected = 2 * text.count("e") / max(1, len(text)) + (len(text) > 9) - 0.5 * (len(ids) == 6)
        assert (line["reply"], line["record"], line["extra"]) == (text, first["n"][0], {"first": str(ids[0])})
        assert line["reward"] == pytest.approx(expected)
    step = folder.metrics()[1]
    assert step["reward_part/asks/mean"] == pytest.approx(step["reward_part/asks/slowly"])


def test_qlora_sampling_agrees_with_its_training(train, tmp_path):
    needed("bitsandbytes")
    run = ["adapter=lora", "model.quantize=nf4", "objective.kl=0.1", "train.lr=0.1"]
    steps = train(*GRPO, mixture(asks=prompts(tmp_path, reward=reward("by_ids"))), *run).metrics()[1:]
    assert max(step["logprob_gap/asks"] for step in steps) < 1e-4 < steps[-1]["kl/asks"]


def test_a_changed_label_is_another_training_and_a_mended_function_is_not(train, tmp_path):
    source = prompts(tmp_path, reward=reward("length_and_label"), label="n")
    folder = train(*GRPO, mixture(asks=source))
    assert all(1000 <= line["reward"] < 1100 for line in read_jsonl(folder.replies_file))
    with pytest.raises(UserError, match=r"asks.reward.0.weight: was 1.0, now 2"):
        train(*GRPO, mixture(asks=source | {"reward": source["reward"] | {"weight": 2}}))
    lines = read_jsonl(source["path"])
    write_jsonl(source["path"], [lines[0] | {"n": 99}, *lines[1:]])
    with pytest.raises(UserError, match="its data or the tokenizer changed"):
        train(*GRPO, mixture(asks=source))


def test_settings_choose_themselves_and_the_plan_counts_sampling(mixtune, tmp_path):
    lines = [{"q": f"is {n} odd", "a": "yes" if n % 2 else "no"} for n in range(400)]
    write_jsonl(tmp_path / "odd.jsonl", [*lines, {"q": "x " * 600, "a": "no"}, {"q": "none", "a": ""}])
    source = ["mixture=file", "mixture.sources.data.path=odd.jsonl", "mixture.sources.data.prompt={q}"]
    said = mixtune(
        "objective=grpo", *source, "mixture.sources.data.label=a", "task=plan", "hydra.run.dir=run"
    )
    plan = json.loads((tmp_path / "run/plan.json").read_text())
    chosen = {key: choice["value"] for key, choice in plan["settings"].items()}
    assert (chosen["objective.max_new_tokens"], chosen["train.seq_len"], chosen["train.batch_size"]) == (
        128,
        512,
        4,
    )
    assert plan["sources"]["data"]["rows"] == plan["sources"]["data"]["examples"]
    assert list(plan["sources"]["data"]["dropped"].values()) == [1, 1]
    assert plan["memory"]["sampling_gb"] > 0 and "the model writes the reply" in said
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["objective"]["max_new_tokens"] == 128


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ([], "needs a source of prompts"),
        (["SOURCE.reward.last_number=true"], "compares a reply with a label"),
        (["SOURCE.label=prompt", "SOURCE.reward.last_number=true", "SOURCE.reward.pattern=x"], "Choose one"),
        (["SOURCE.reward.pattern=x", "SOURCE.reward._target_=a.b"], "separate rewards"),
        (["SOURCE.reward._target_=no.such"], "data.reward._target_: cannot import 'no.such'"),
        (["SOURCE.reward.judge.rubric=Be kind."], "mixture.sources.data.reward.judge needs a judge"),
        (["SOURCE.label=n", "SOURCE.reward.classes=[1,2]"], "not among mixture.sources.data.reward.classes"),
        (["SOURCE.label=answer"], "has no field 'answer'"),
        (["SOURCE.label=n", "SOURCE.prompt={prompt}", "SOURCE.response={n}"], "writes the replies"),
        (["SOURCE.label=n", "objective.max_new_tokens=512"], "no room for a prompt"),
        (["SOURCE.label=n", "objective.max_new_tokens=30", "train.seq_len=32"], "every prompt is longer"),
        (["SOURCE.reward.pattern=x", "objective=causal"], "reward does not suit objective=causal"),
    ],
)
def test_what_cannot_work_is_refused_before_training(mixtune, tmp_path, overrides, said):
    command = ["objective=grpo", "mixture=file", f"SOURCE.path={prompts(tmp_path)['path']}", *overrides]
    command = [word.replace("SOURCE", "mixture.sources.data") for word in command]
    assert said in mixtune(*command, "tracking=none", "hydra.run.dir=run", ok=False)
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_groups_prompt_is_read_once_in_the_update():
    from mixtune.launch.world import World
    from mixtune.objectives import replies
    from mixtune.objectives.grpo.groups import with_usual_columns
    from mixtune.objectives.grpo.loss import GroupSplitter
    from mixtune.objectives.transforms import Reply

    draw = np.random.default_rng(0)
    asked = [replies.Asked(0, draw.integers(9, 300, size).tolist(), b"", "", 5) for size in (40, 24, 64)]
    written = [[Reply([n + 1, *draw.integers(9, 300, 3).tolist()], [0.0] * 4, False) for n in range(5)]] * 3
    batch = with_usual_columns(replies.as_batch(asked, written))
    batch.per_token["is_reply"] = ~batch.per_token["is_reply"]
    for limit, prompts_read in ((1000, 128), (130, 128), (80, 2 * 40 + 24 + 5 * 64)):
        splitter = GroupSplitter(World(), True, limit, None)
        micro_batches = splitter.split(batch)
        assert sum(micro.input_ids.numel() for micro in micro_batches) <= prompts_read + 15 * 3
        assert max(map(splitter.size, micro_batches)) <= limit
        assert sorted(owner for micro in micro_batches for owner in micro.owners.tolist()) == sorted(
            [*range(15)] * 4
        )


def test_the_report_has_rewards_and_replies_as_text(train, mixtune, tmp_path):
    source = prompts(tmp_path, reward=reward("by_ids"), prompt="<script>{prompt}", holdout=4)
    train(*GRPO, mixture(asks=source))
    mixtune("task=report", "report.runs=[run]", "hydra.run.dir=report", "tracking=none")
    page = (tmp_path / "report/report.html").read_text()
    assert all(f"asks: {name}" in page for name in ("held-out reward", "entropy", "length", "equal groups"))
    assert page.count("&lt;script&gt;") >= 2 and "<script>" not in page


def test_an_extension_goes_on_as_one_longer_run_would(train, tmp_path, logged):
    source, calls = logged
    run = [*GRPO, mixture(asks=source()), "train.schedule=constant", "objective.updates=2"]
    short = train(*run, "train.steps=2", name="short")
    longer = train(*run, "train.steps=3", f"train.extend={short.path}", name="longer")
    assert calls()[-1]["step"] == 2
    assert_same_curve(longer.path, train(*run).path, 1e-6)


def test_other_ways_to_draw_and_to_score(train, tmp_path):
    """One source a batch, a source that is only evaluated, its own evaluation file, and scores on the way."""
    sources = {
        "a": prompts(tmp_path, "a", reward=reward("by_ids"), eval_path=prompts(tmp_path, "test", 5)["path"])
    }
    sources["b"] = prompts(tmp_path, "b", 4, reward=reward("by_ids"), weight=0, holdout=4)
    sources["chats"] = {
        "path": str(write_jsonl(tmp_path / "chats.jsonl", records("seq2seq", 30))),
        "weight": 1,
    }
    scored = [
        f"inference.data.path={sources['b']['path']}",
        "inference.data.label=n",
        "inference.max_new_tokens=3",
    ]
    run = ["sampler.batching=homogeneous", "train.steps=4", "train.score_every=2", "task=run", *scored]
    folder = train(*GRPO, mixture(**sources), *run)
    steps = folder.metrics()
    assert sorted(name for step in steps[1:] for name in step["rows"]) == ["a", "a", "chats", "chats"]
    assert {"eval/reward/a", "eval/reward/b", "eval/loss/chats", "predictions/accuracy"} <= steps[2].keys()
    assert (
        max(step.get("logprob_gap/a", 0) for step in steps) < 1e-4
        and len(read_jsonl(folder.path / "predictions.jsonl")) == 4
    )
