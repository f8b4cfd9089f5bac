"""The built-in rewards, on replies that are given."""

import json
import re
import types

import pytest
from support import needed, write_jsonl

from mixtune.config.schema import Config
from mixtune.data.prepare import prepare
from mixtune.data.tokenizer import load_tokenizer
from mixtune.errors import UserError
from mixtune.inference.rewards.process import RewardProcess
from mixtune.inference.rewards.sources import SourceReward
from mixtune.scoring.groups import Group


@pytest.fixture
def rewarded(tmp_path, tiny_model):
    """A function from labels, replies to the first one's record and a source's keys, to their rewards."""

    def run(labels, replies, in_process=True, **keys):
        path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"q{n}", "a": x} for n, x in enumerate(labels)])
        source = {"path": str(path), "holdout": 0, "label": "a" if labels[0] else None} | keys
        values = {"model": {"name": str(tiny_model)}, "cache_dir": str(tmp_path / "cache")}
        config = Config.from_dict(
            values | {"objective": {"kind": "grpo"}, "mixture": {"sources": {"a": source}}}
        )
        prepared, tokenizer = prepare(config)["a"], load_tokenizer(config.model)
        (details,) = prepared.train.details([prepared.first_row])
        assert json.loads(details)["record"] == 0
        cut_off = [text.endswith("...") for text in replies]
        ids = [
            tokenizer.hf.encode(text) + [tokenizer.eos_id] * (not text.endswith("...")) for text in replies
        ]
        groups = [Group("a", details, ids, cut_off)]
        if not in_process:
            with RewardProcess(config, [prepared.to_dict()], 1) as process:
                return process(groups, 0)[0].rewards
        work = (
            SourceReward(config, "a", tmp_path.rglob("details.jsonl"))
            .load()
            .grade(groups, tokenizer, types.SimpleNamespace())
        )
        with pytest.raises(StopIteration) as end:
            while True:
                next(work)
        return end.value.value[0].rewards

    return run


@pytest.mark.parametrize(
    ("labels", "keys", "replies"),
    [
        (["yes", "no", "no"], {}, {"Yes.": 1, "no": 0, "yes or no": 0, "yes ...": 0}),
        ([4, 7, 9], {}, {"It is 4.": 1, "14": 0, "<think>4</think>5": 0, "4.0": 1}),
        (["3 + 9 = 12\n#### 12"], {"reward": {"last_number": True}}, {"so 12": 1, "12, or 13": 0}),
        (["Paris"], {"reward": {"pattern": "<a>(.*)</a>"}}, {"<a>paris</a>": 1, "Paris": 0}),
        ([None], {"reward": {"pattern": "^<a>.*</a>$"}}, {"<a>x</a>": 1, "x": 0}),
        (["a b c d e f g h i j"], {}, {"a b c d e f g h i j": 1, "a b c d e": 2 / 3, "z": 0, "a b c ...": 0}),
        (["7"], {"reward": [{"weight": 3}, {"_target_": "reward_functions.constant"}]}, {"7": 4, "8": 1}),
    ],
)
def test_a_label_is_read_as_in_scoring(rewarded, labels, keys, replies):
    assert rewarded(labels, list(replies), **keys) == pytest.approx(list(replies.values()))


def test_latex_is_compared_where_math_verify_has_its_timeout(rewarded):
    assert rewarded(
        ["$\\frac{\\sqrt{2}}{2}$"], ["$\\frac{1}{\\sqrt{2}}$", "$\\sqrt{2}$"], in_process=False
    ) == [1, 0]


def test_an_empty_reply_does_not_hide_which_form_a_function_takes(rewarded):
    assert rewarded([None], ["", "e"], reward={"_target_": "reward_functions.of_messages"}) == [0, 1]
    with pytest.raises(UserError, match="IndexError"):
        rewarded([None], ["", "A"], reward={"_target_": "reward_functions.starts_with_a"})


def test_a_reward_sees_its_ranks_gpu_alone(rewarded, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert rewarded([None], ["a"], in_process=False, reward={"_target_": "reward_functions.its_gpu"}) == [5]


def test_overlaps_are_sacrebleus(rewarded):
    sacrebleu, label, reply = needed("sacrebleu"), "the cat sat on the mat", "a cat sat"
    expected = (
        sacrebleu.sentence_chrf(reply, [label]).score + sacrebleu.sentence_bleu(reply, [label]).score
    ) / 200
    assert rewarded([label], [reply, label], reward={"text": ["chrf", "bleu"]}) == pytest.approx(
        [expected, 1]
    )


def test_a_judge_on_a_server(rewarded, endpoint):
    def script(prompt, attempt):
        score = re.search(r"<reply>\n(.*)\n</reply>", prompt)
        return 200, {"choices": [{"message": {"content": f"Score: {score[1]}" if score else "?"}}]}

    endpoint.script, judge = script, {"rubric": "Be brief.", "url": endpoint.settings["url"]}
    assert rewarded([None], ["5", "2", "none", "5 ..."], reward={"judge": judge}) == [1, 0.25, None, 0]


def test_a_local_judge(rewarded, tiny_models):
    judge = {
        "rubric": "Good.",
        "model": str(tiny_models("llama")),
        "inference": {"max_new_tokens": 2, "on_too_long": "truncate"},
    }
    rewards = rewarded([None], ["one", "two", "cut ..."], in_process=False, reward={"judge": judge})
    assert rewards[2] == 0 and set(rewards) <= {0, 0.25, 0.5, 0.75, 1}
