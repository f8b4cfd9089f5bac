"""The manual's examples, taken from its page and run through the real command."""

import collections
import json
import re
import shlex

import pytest
from support import ROOT, read_jsonl

BLOCKS = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs" / "mixing.md").read_text(), re.DOTALL)


def block(start):
    (found,) = (text for text in BLOCKS if text.startswith(start))
    return found


def arguments(start):
    return shlex.split(block(start).replace("\\\n", ""))[1:]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_the_multilingual_recipe_has_one_source_a_step_on_two_ranks(mixtune, tmp_path, shared_data):
    (tmp_path / "data").symlink_to(shared_data)
    write(tmp_path / "recipe/mixture/multilingual.yaml", block("# recipe/mixture/multilingual.yaml"))
    recipe = [word for word in arguments("mixtune --config-dir recipe") if not word.startswith("model=")]
    ranks = ["backend=ddp", "backend.processes=2", "train.micro_batch_size=1"]
    mixtune(*recipe, *ranks, "tracking=none", "hydra.run.dir=run")

    assert json.loads((tmp_path / "run/summary.json").read_text())["world_size"] == 2
    sources = json.loads((tmp_path / "run/plan.json").read_text())["sources"]
    total = sum(source["tokens"] ** 0.3 for source in sources.values())
    shares = {name: source["tokens"] ** 0.3 / total for name, source in sources.items()}
    assert {name: source["weight"] for name, source in sources.items()} == pytest.approx(shares)
    steps = collections.Counter()
    for record in read_jsonl(tmp_path / "run/metrics.jsonl")[1:]:
        (name,) = record["rows"]
        assert [key for key in record if key.startswith("loss/")] == [f"loss/{name}"]
        steps[name] += 1
        assert all(abs(steps[name] - share * record["step"]) < 2 for name, share in shares.items())
    assert len(steps) == 10


def test_your_own_sampler(mixtune, tmp_path):
    write(tmp_path / "my_sampler.py", block("# my_sampler.py"))
    mixtune(
        *arguments("mixtune sampler._target_"), "sampler.args.most=1", "task=prepare", "hydra.run.dir=run"
    )
    sources = json.loads((tmp_path / "run/plan.json").read_text())["sources"]
    # All three sizes are capped alike, which leaves the sample's own weights.
    assert [source["weight"] for source in sources.values()] == [0.25, 0.25, 0.5]


def test_stages(mixtune, tmp_path):
    write(tmp_path / "mine/sampler/anneal.yaml", block("# DIR/sampler/anneal.yaml"))
    write(tmp_path / "mine/mixture/two.yaml", "sources: {web: {path: a.txt}, maths: {path: a.txt}}")
    write(tmp_path / "a.txt", "one\ntwo\n")
    chosen = ["--config-dir", "mine", "sampler=anneal", "mixture=two"]
    mixtune(*chosen, "train.steps=10", "task=prepare", "hydra.run.dir=run")
    assert json.loads((tmp_path / "run/plan.json").read_text())["stages"] == [
        {"last_step": 8, "shares": {"web": 0.9, "maths": 0.1}},
        {"last_step": 10, "shares": {"web": 0.5, "maths": 0.5}},
    ]
