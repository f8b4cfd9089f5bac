"""Today's code on the folders that release 1c12548 wrote, and on those that either began on its defaults."""

import csv

import pytest
import release_record
from support import read_jsonl

pytestmark = pytest.mark.slow

ARCHIVE = "v2"
of_both_releases = pytest.mark.parametrize("release", ["v1_defaults", "v2"], indirect=True)


@pytest.mark.parametrize("name", [*release_record.OBJECTIVES, "adaptive"])
def test_a_stopped_run_ends_as_the_release_would_have_ended_it(release, name):
    release.finish(name)


def test_a_stopped_run_keeps_the_best_step_that_the_release_would_have(release):
    release.finish("best")
    evaluated = [
        each for each in read_jsonl(release.folder / "expected/best.jsonl")[1:] if "eval/loss" in each
    ]
    best = min(evaluated, key=lambda each: each["eval/loss"])
    assert release.read("best/summary.json")["selected_step"] == best["step"]


def test_a_run_that_scores_choose_goes_on_with_the_records_and_the_length_that_it_began_with(release):
    release.finish("scored")
    inference = release.read("scored/summary.json")["inference"]["predictions"]
    assert (inference["max_new_tokens"], inference["chose_step"]) == (64, 0)


@of_both_releases
def test_a_run_begun_on_the_fixed_defaults_keeps_them(release):
    assert "\n  train." not in release.finish("defaults")
    summary = release.read("defaults/summary.json")
    assert "selected_step" not in summary and list(summary["inference"]) == ["predictions"]
    assert "training is already finished" in release.again("defaults")


@of_both_releases
def test_the_changelogs_keys_give_a_new_run_the_fixed_defaults(release):
    old = release.read("defaults/plan.json")["sources"]
    keys = ["train.seq_len=2048", "train.batch_size=64", "train.epochs=1", "train.lr=2e-5"]
    keys += ["mixture.sources.large.shuffle=false"]
    keys += [f"mixture.sources.{name}.holdout={source['holdout_examples']}" for name, source in old.items()]
    release.again("defaults", *keys, "task=train", "hydra.run.dir=new")
    ours, theirs = (
        read_jsonl(release.folder / each) for each in ("new/metrics.jsonl", "expected/defaults.jsonl")
    )
    assert [each.get("lr") for each in ours] == [each.get("lr") for each in theirs]
    assert [each["loss"] for each in ours[1:]] == pytest.approx(
        [each["loss"] for each in theirs[1:]], abs=1e-4
    )


@of_both_releases
def test_an_inference_begun_on_the_fixed_length_keeps_it(release):
    assert "records are still pending" in release.again("defaults_ledger")
    ours, theirs = (
        read_jsonl(release.folder / name)
        for name in ("defaults_ledger/predictions.jsonl", "expected/defaults_ledger.jsonl")
    )
    assert [each["output"] for each in ours] == [each["output"] for each in theirs]


@of_both_releases
def test_a_sweep_begun_on_the_fixed_defaults_knows_its_jobs_and_gives_new_ones_the_same(release):
    output = release.again("defaults_sweep", "seed=1,2,3", "train.lr=2e-5")
    assert output.count("finished already") == 2
    plans = [release.read(path) for path in (release.folder / "defaults_sweep").glob("*/plan.json")]
    assert (
        len(plans) == 3 and len({(plan["steps"], plan["sources"]["a"]["fingerprint"]) for plan in plans}) == 1
    )


@pytest.mark.parametrize("name", ["search", "regmix"])
def test_a_search_trains_nothing_again_and_opens_in_a_report(release_in_place, name):
    release = release_in_place
    before, jobs = release.read(f"{name}/search.json"), set((release.folder / name).glob("*/summary.json"))
    output = release("task=search", f"hydra.run.dir={release.folder / name}")
    assert f"The winner, {before['winner']}, is in" in output
    after = release.read(f"{name}/search.json")
    assert (after["winner"], after["trials"]) == (before["winner"], before["trials"])
    assert set((release.folder / name).glob("*/summary.json")) == jobs
    release("task=report", f"report.runs=[{release.folder / name}]", "hydra.run.dir=report")
    with (release.folder / "report/report.csv").open(encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == len(jobs)


def test_an_export_is_scored_and_is_known_as_ours_to_replace(release):
    (export,) = (release.folder / "export/export").iterdir()
    release.again("lora", "task=infer", "inference.name=exported", f"inference.model={export}")
    assert release.read("lora/summary.json")["metrics"]["exported/records"] == 40
    assert "Exported" in release.again("export")
