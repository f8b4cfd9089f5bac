import json
import shutil

from data_support import turns
from support import write_jsonl

MIXTURE = """
sources:
  notes: {path: notes.txt, weight: 1, holdout: 0}
  chat: {path: chat.jsonl, weight: 3, holdout: 0, on_error: skip}
"""


def test_the_plan_reports_each_source_and_needs_no_weights(mixtune, tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "notes.txt").write_text("".join(f"{number:03}\n" for number in range(160)))
    chats = [turns("Q\x1b[2J", "Positive"), turns("q", "~" * 99), turns("~" * 99, "a"), turns("q", "")]
    write_jsonl(tmp_path / "chat.jsonl", [*({"messages": chat} for chat in chats), {"other": 1}])
    (tmp_path / "mixture").mkdir()
    (tmp_path / "mixture" / "mine.yaml").write_text(MIXTURE)
    arguments = [
        "--config-dir",
        ".",
        "mixture=mine",
        "model.name=model",
        "hydra.run.dir=run",
        "train.seq_len=64",
    ]
    output = mixtune(*arguments, "task=plan", "train.steps=5", "train.batch_size=4")

    plan = json.loads((tmp_path / "run" / "plan.json").read_text())
    notes, chat = plan["sources"]["notes"], plan["sources"]["chat"]
    assert (plan["format_version"], plan["steps"]) == (1, 5)
    expected = {
        "examples": 160,
        "tokens": 640,
        "supervised_tokens": 480,
        "rows": 10,
        "weight": 0.25,
        "epochs": 0.5,
    }
    assert notes.items() >= (expected | {"dropped": {}, "cached": False}).items()
    assert chat["dropped"] == {"empty reply": 1, "missing field": 1, "prompt longer than train.seq_len": 1}
    assert (chat["examples"], chat["truncated"], chat["epochs"]) == (2, 1, 7.5)

    rows = [" ".join(line.split()) for line in output.splitlines()]
    assert "notes 160 640 480 10 100.0% 25% 0.50 0 0 0" in rows
    for said in (
        "repeated 7.5 times",
        "67% of its examples are truncated",
        "chat.jsonl line 5",
        "on threads",
    ):
        assert said in output
    assert "| [[Positive<|im_end|>]]" in rows
    assert "\x1b" not in output


def test_a_newcomers_slips_are_named_before_training(mixtune, tmp_path):
    (tmp_path / "a.csv").write_text("Question,Team\n" + "".join(f"q{n},t{n % 2}\n" for n in range(20)))
    plan = ["task=plan", "mixture.sources.data.path=a.csv", "mixture.sources.data.prompt={Question}"]
    output = mixtune(*plan, "mixture.sources.data.response=Team", ok=False)
    assert "For the field, write {Team}" in output and "on_error" not in output
    plan.append("mixture.sources.data.response={Team}")
    output = mixtune(*plan, "inference.data.path=a.csv", ok=False)
    assert "Set inference.data.prompt to a template" in output
    assert "logbook, sums, tickets are the demo's sources" in mixtune(*plan)
