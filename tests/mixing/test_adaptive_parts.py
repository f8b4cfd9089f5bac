"""The arithmetic of `sampler=adaptive`, with no model."""

import math
import random

import numpy as np
import pytest
from scipy import stats

from mixtune.config.objective import Format
from mixtune.config.training import Train
from mixtune.errors import UserError
from mixtune.mixing.batches import Batch
from mixtune.mixing.rates import learning_rate
from mixtune.mixing.samplers.adaptive import allocation, contrast, overfitting
from mixtune.mixing.samplers.adaptive.findings import Estimate, Finding, Probe, Verdict
from mixtune.mixing.samplers.adaptive.likeness import likeness
from mixtune.mixing.samplers.adaptive.rewards import History

OWN = Probe(1.0, Estimate(1.0, 0.1), Estimate(2.0, 0.5))
PROBES = {
    "twin": Probe(1.0, Estimate(1.0, 0.1), Estimate(2.0, 0.5)),
    "near": Probe(0.6, Estimate(0.5, 0.1), Estimate(2.0, 0.5)),
    "far": Probe(0.1, Estimate(-1.0, 0.1), Estimate(12.0, 3.0)),
    "inverted": Probe(1.0, Estimate(1.0, 0.1), Estimate(-2.0, 0.5)),
    "swapped": Probe(1.0, Estimate(1.0, 0.1), Estimate(0.1, 0.5)),
    "doubtful": Probe(1.0, Estimate(1.0, 0.1), Estimate(0.5, 3.0)),
    "unchecked": Probe(0.1),
}
WRONG = {"inverted", "swapped", "doubtful"}


def finding(passes, *names):
    return Finding([], passes, OWN, {name: PROBES[name] for name in names})


@pytest.mark.parametrize("turn", [1.6, 2.0, 2.6, 6])
def test_the_turn_is_found_between_the_points_or_a_little_beyond(turn):
    curve = [(0, 9), *((passes, 3 + math.log(passes / turn) ** 2) for passes in (1, 2, 3.2, 5.1))]
    assert overfitting.best_passes(curve) == pytest.approx(turn)


def test_a_turn_is_trusted_by_the_tokens_that_it_was_judged_on():
    curve = [(passes, 3 + (passes - 4 / 3) ** 2) for passes in (0, 1, 2)]
    assert [overfitting.epochs(curve, tokens) for tokens in (0, 400, 10**9)] == pytest.approx([3, 2, 4 / 3])


def test_a_curve_without_a_turn_gives_twice_its_passes_or_one():
    assert overfitting.best_passes([(0, 4.0), (1, 3.5), (2, 3.2)]) == 4
    assert overfitting.best_passes([(0, 4.0), (1, 3.5), (2, 3.2), (4, 2.901)]) == pytest.approx(8)
    assert overfitting.best_passes([(0, 4.0), (1, 4.5), (2, 4.7)]) == 1


@pytest.mark.parametrize("examples", [3, 9, 200])
def test_an_interval_is_students(examples):
    values = np.random.default_rng(examples).normal(1, 2, examples)
    estimate = Estimate.of(values)
    assert (estimate.low, estimate.high) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval(0.99)
    )


def test_each_kind_of_source_gets_its_verdict():
    verdicts = [finding(None, *PROBES).verdict(name) for name in PROBES]
    assert verdicts == [Verdict.HELPS, *Verdict]


@pytest.mark.parametrize("seed", range(60))
def test_what_may_be_wrong_gets_nothing_and_no_target_overfits_while_something_is_sound(seed):
    draw = random.Random(seed)
    others = {"far", *draw.sample(list(PROBES), draw.randint(0, len(PROBES)))}
    targets = {name: draw.choice([3, 40, 900]) for name in "abc"[: draw.randint(1, 3)]}
    rows = targets | {name: draw.choice([10, 500]) for name in sorted(others)} | {"far": 10**9}
    findings = {name: finding(draw.uniform(1.2, 6), *others) for name in targets}
    total, steps = draw.choice([20, 600, 10**7]), draw.choice([1, 7, 2500])
    amounts = allocation.allocate(findings, rows, total, False)
    assert targets.keys() <= amounts.keys() and not amounts.keys() & {*WRONG, "unchecked"}
    assert all(amounts[name] * total / rows[name] <= 1.05 * findings[name].passes for name in targets)
    stages = allocation.stages(amounts, findings, steps)
    assert stages[-1][0] == steps
    assert all(
        shares.keys() == amounts.keys() and sum(shares.values()) == pytest.approx(1) for _, shares in stages
    )
    assert stages[-1][1]["a"] >= stages[0][1]["a"] or "twin" in amounts


@pytest.mark.parametrize(("rows", "turn"), [(10, 2), (60, 4), (150, 9)])
def test_a_small_and_a_large_target_share_the_run_as_a_grid_search_would(rows, turn):
    small = np.linspace(1e-6, 400, 100_000)[:-1]
    worth = small**-0.25 * (1 - np.log((small / rows).clip(1)) / math.log(turn))
    share = small[(np.log(np.cumsum(worth).clip(1e-9)) + 0.75 * np.log(400 - small)).argmax()] / 400
    findings = {"small": finding(turn), "large": finding(None)}
    amounts = allocation.allocate(findings, {"small": rows, "large": 5000}, 400, False)
    assert amounts == pytest.approx({"small": share, "large": 1 - share}, abs=0.015)


def test_a_large_target_shares_the_run_only_with_what_is_about_as_good():
    rows = dict.fromkeys(["target", *PROBES], 10_000)
    amounts = allocation.allocate({"target": finding(None, *PROBES)}, rows, 600, False)
    assert amounts["twin"] == pytest.approx(amounts["target"]) and amounts["target"] > 0.47


def test_a_score_bears_more_repeats_than_a_loss():
    findings, rows = {"target": finding(3, "far")}, {"target": 20, "far": 9000}
    loss, score = (allocation.allocate(findings, rows, 600, by_score)["target"] for by_score in (False, True))
    assert (loss, score) == pytest.approx((0.1, 0.2), rel=0.06)


def test_a_rule_fills_the_run_with_what_is_unlike_the_target_and_never_with_what_may_contradict_it():
    rows = dict.fromkeys(["unchecked", *WRONG], 900) | {"target": 20}
    amounts = allocation.allocate({"target": finding(3, "unchecked", *WRONG)}, rows, 600, False)
    assert amounts == pytest.approx({"target": 0.1, "unchecked": 0.9}, abs=0.01)


def test_what_a_limit_leaves_goes_to_what_may_be_sound_or_the_run_is_refused():
    def allocated(*others):
        rows = dict.fromkeys(["target", *others], 900)
        return allocation.allocate({"target": finding(None, *others)}, rows, 600, False, {"target": 0.25})

    assert allocated("far", *WRONG) == pytest.approx({"target": 0.25, "far": 0.75}, abs=0.01)
    assert allocated(*WRONG) == pytest.approx({"target": 0.25, "doubtful": 0.75}, abs=0.01)
    with pytest.raises(UserError, match=r"'inverted', 'swapped' do not fit .* fill only 25% of the run"):
        allocated("inverted", "swapped")


def test_a_target_with_no_source_of_its_own_falls_back_on_what_is_like_it():
    findings = {"score": finding(None, "doubtful", "far", "inverted")}
    amounts = allocation.allocate(findings, dict.fromkeys(findings["score"].sources, 900), 600, True)
    assert amounts.keys() == {"doubtful"}


@pytest.mark.parametrize("steps", [1, 7, 2500])
def test_the_mean_rate_is_that_of_the_steps(steps):
    train = Train(lr=0.5)
    rates = [learning_rate(train, step, steps) / 0.5 for step in range(1, steps + 1)]
    assert allocation.mean_rate(train, steps) == pytest.approx(np.mean(rates), rel=0.005)


def examples_of(batch):
    """Each piece's unsupervised start, and the rest."""
    pieces = [slice(start, start + length) for start, length in zip(batch.starts, batch.lengths, strict=True)]
    cuts = [int(batch.supervised[piece].argmax()) for piece in pieces]
    return [
        (tuple(batch.ids[x][:cut]), tuple(batch.ids[x][cut:])) for x, cut in zip(pieces, cuts, strict=True)
    ]


@pytest.mark.parametrize("seed", range(30))
def test_pairs_exchange_unequal_replies_and_nothing_else(seed):
    draw, seq_len = np.random.default_rng(seed), 14
    prompts = [tuple(draw.integers(10, 99, draw.integers(2, 10))) for _ in range(draw.integers(6, 30))]
    replies = [(at % 3,) * (at % 3 + 2) for at in range(len(prompts))]
    given = dict(zip(prompts, replies, strict=True))
    flags = [flag for prompt, reply in given.items() for flag in [False] * len(prompt) + [True] * len(reply)]
    lengths = np.array([len(prompt + reply) for prompt, reply in given.items()])
    ids = np.concatenate([prompt + reply for prompt, reply in given.items()])
    batch = Batch(ids, np.array(flags), lengths, np.array([len(given)]), np.array([2]))
    own, exchanged = contrast.exchanged(batch, Format.CHATS, seq_len)
    assert set(own.sources) == {2} and len(own) >= len(given) // 2 and exchanged.lengths.max() <= seq_len
    assert set(examples_of(own)) <= given.items()
    for at, (prompt, reply) in enumerate(examples_of(exchanged)):
        assert (
            (prompt, reply)
            == (examples_of(own)[at ^ 1][0], examples_of(own)[at][1])
            != (prompt, given[prompt])
        )


def test_a_text_is_halved_and_one_label_has_no_pair():
    texts = Batch(
        np.arange(14), ~np.isin(np.arange(14), [0, 6]), np.array([6, 8]), np.array([2]), np.array([0])
    )
    assert examples_of(contrast.exchanged(texts, Format.CHATS, 7)[1]) == [
        ((6, 7, 8, 9), (3, 4, 5)),
        ((0, 1, 2), (10, 11, 12)),
    ]
    assert contrast.exchanged(texts.with_columns(tag=np.array([5, 5])), Format.CLASSES, 8) is None
    assert contrast.exchanged(texts.with_columns(tag=np.array([5, 6])), Format.CLASSES, 8)[1].per_piece[
        "tag"
    ].tolist() == [6, 5]


@pytest.mark.parametrize("size", [300, 30_000])
def test_likeness_does_not_follow_a_sources_size(size):
    draw = np.random.default_rng(0)
    target, same, other = (draw.zipf(1.3, count) % 5000 for count in (1000, size, size))
    assert (
        likeness(target, same) > 0.75 > 0.4 > likeness(target, np.where(other > 3, other + 5000, other)) > 0
    )
    assert likeness(target, other + 5000) == 0


def test_a_rewards_trend_is_that_of_a_regression_and_guessing_promises_less_than_learning():
    draw, histories = (
        np.random.default_rng(0),
        {name: History() for name in ("learning", "guessing", "solved")},
    )
    noise = draw.normal(0, 0.1, 20)
    noise -= np.polyval(np.polyfit(range(20), noise, 1), range(20))
    for step in range(20):
        histories["learning"].add(step, 1, 0.0, 0.02 * step + noise[step])
        histories["guessing"].add(step, 1, 0.0, 0.5 + noise[step])
        histories["solved"].add(step, 1, 1.0, 1.0)
    line = stats.linregress(range(20), 0.02 * np.arange(20) + noise)
    assert histories["learning"].trend() == pytest.approx((line.slope, line.stderr), rel=0.05)
    learning, guessing, solved = (history.promise for history in histories.values())
    assert learning > 1.7 * guessing > 10 * solved
