"""Today's code on the folders that release 4b734b5 wrote, and on every key that it had."""

import csv
import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from support import read_jsonl

from mixtune.config import compose, keys, overrides
from mixtune.config.parts import Part
from mixtune.config.schema import Config

pytestmark = pytest.mark.slow

ARCHIVE = "v1"


def read_json(path):
    return json.loads(path.read_text())


def said(line):
    """A prediction without what the scorer made of it."""
    return [line[key] for key in ("id", "output", "label")]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["stopped", "stopped_lora"])
def test_a_stopped_run_ends_as_the_release_would_have_ended_it(release, name):
    release.finish(name)


def test_a_finished_run_stays_as_it_is_and_its_adapter_and_mlflow_run_take_more(release):
    folder = release.folder / "lora"
    kept = contents(folder / "model") | contents(folder / "adapter")
    metrics, outputs = read_json(folder / "summary.json")["metrics"], read_jsonl(folder / "predictions.jsonl")
    metrics = {name: value for name, value in metrics.items() if not name.startswith("predictions/")}
    release.again("lora")
    release.again("lora", "task=infer", "inference.name=again", f"inference.model={folder / 'adapter'}")
    assert contents(folder / "model") | contents(folder / "adapter") == kept
    assert read_json(folder / "summary.json")["metrics"].items() >= metrics.items()
    for name in ("predictions", "again"):
        found = read_jsonl(folder / f"{name}.jsonl")
        assert list(map(said, found)) == list(map(said, outputs))
    with closing(sqlite3.connect(release.folder / "mlflow.db")) as store:
        assert store.execute("select status from runs").fetchall() == [("FINISHED",)]
        logged = dict(store.execute("select key, value from latest_metrics"))
    assert (logged["eval/loss"], logged["again/records"]) == (metrics["eval/loss"], 40)


def test_a_half_done_ledger_is_finished(release):
    with closing(sqlite3.connect(release.folder / "ledger/inference/predictions.sqlite")) as ledger:
        (done,) = ledger.execute("select count(*) from results").fetchone()
    assert 0 < done < 40
    assert f"{40 - done} of 40 records are still pending" in release.again("ledger")
    ours, theirs = (
        read_jsonl(release.folder / name) for name in ("ledger/predictions.jsonl", "expected/ledger.jsonl")
    )
    assert list(map(said, ours)) == list(map(said, theirs))


def test_a_sweep_knows_its_jobs_and_a_report_ranks_them(release):
    sweep = release.folder / "sweep"
    jobs = {path.parent for path in sweep.glob("*/summary.json")}
    assert release.again("sweep").count("finished already") == len(jobs) == 2
    assert {path.parent for path in sweep.glob("*/summary.json")} == jobs
    release("task=report", f"report.runs=[{sweep},{release.folder / 'lora'}]", "hydra.run.dir=report")
    with (release.folder / "report/report.csv").open(encoding="utf-8-sig") as file:
        reported = list(csv.DictReader(file))
    losses = [
        read_json(job / "summary.json")["metrics"]["eval/loss"] for job in [*jobs, release.folder / "lora"]
    ]
    assert sorted(float(row["eval/loss"]) for row in reported) == pytest.approx(sorted(losses))


@pytest.mark.parametrize("release", ["v1", "v2"], indirect=True)
def test_every_key_choice_and_option_is_still_taken(release):
    interface, folders = read_json(release.folder / "interface.json"), compose.search_folders(None)
    today = dict(keys.declared(Config))
    assert len(interface["keys"]) > 200
    for name, released in interface["keys"].items():
        if name.startswith("search.") and name != "search.seeds":  # The changelog has the upgrade step.
            continue
        rules, group = keys.rules(today[name]), getattr(Config(), name.removesuffix(".kind"), None)
        choices, default = rules.choices, rules.was if rules.chosen else keys.default(today[name])
        if isinstance(group, Part):
            choices, default = group.options(), group.kind
        assert set(released["choices"]) <= set(choices or released["choices"]), name
        # An unstated split now means the train split only where the data has splits.
        # The search has one method now, and its seeds are as they were for that one.
        moved = name.endswith(".split") or name == "search.seeds"
        assert default == released["default"] or moved, name
        if name != "task":
            overrides.clean(f"{name.replace('<name>', 'a')}={json.dumps(released['default'])}", folders)
    needs = {
        **{
            f"objective={kind}": ["mixture=file", "mixture.sources.data.path=a.txt"]
            for kind in ("classify", "masked", "seq2seq")
        },
        "mixture=file": ["mixture.sources.data.path=a.txt"],
        "inference=server": ["inference.url=http://127.0.0.1:1/v1"],
        "inference=sagemaker": [
            "inference.s3_uri=s3://bucket/a",
            "inference.role=arn:aws:iam::123456789012:role/a",
        ],
        "sampler=staged": ["sampler.stages=[{until:1.0,weights:{sums:1}}]"],
    }
    for option in interface["options"]:
        compose.compose([option, *needs.get(option, ())])


def test_a_new_run_takes_the_cached_tokens_that_are_right_and_makes_the_others_again(release):
    output = release.again("stopped", "task=plan", "hydra.run.dir=new")
    old, new = (read_json(release.folder / name / "plan.json")["sources"] for name in ("stopped", "new"))
    assert {name: source["cached"] for name, source in new.items()} == {
        "prose": True,
        "qa": True,
        "chat": True,
        "calls": False,
    }
    assert [name for name in new if new[name]["fingerprint"] != old[name]["fingerprint"]] == ["calls"]
    assert '[[{"name": "f", "arguments": {}}<|im_end|>]]' in output
    assert "keeps the tokens that it made" in release.again("stopped", "task=plan")
    shutil.rmtree(release.folder / "cache")
    assert "the cache has lost the tokens that an earlier release made" in release.again("stopped", ok=False)
