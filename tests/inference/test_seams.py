"""A new target or engine is one file, which nothing else has to list."""

from mixtune.inference import engines, targets
from mixtune.inference.targets import local
from mixtune.tasks import infer

TARGET = """
def check(inference, model, trains):
    pass

def run(work):
    for chats in work.ledger.owed(5):
        work.ledger.save({position: {"output": chat[-1]["content"]} for position, chat in chats.items()})
"""
ENGINE = """
def load_model(name, precision, device, adapter, **options):
    return None

class create:
    def __init__(self, model, decode, batch_tokens, notice):
        pass

    def run(self, prompts, settings):
        yield [(prompt, {"tokens": prompt.tokens, "finish": "stop"}) for prompt in reversed(prompts)]
"""


def test_a_target_is_found_by_its_kind(scoring, tmp_path, monkeypatch):
    (tmp_path / "echo.py").write_text(TARGET)
    monkeypatch.setattr(targets, "__path__", [str(tmp_path)])
    config = scoring.config()
    config.inference.kind = "echo"
    job = infer.job(config, scoring.folder)
    job.check()
    assert job.run()["predictions/records"] == 12
    assert scoring.outputs() == [record["text"] for record in scoring.records]


def test_an_engine_is_found_by_its_name(scoring, workers, tmp_path, monkeypatch):
    (tmp_path / "echo.py").write_text(ENGINE)
    monkeypatch.setattr(engines, "__path__", [*engines.__path__, str(tmp_path)])
    monkeypatch.setattr(local.Work, "engine", "echo")
    scoring()
    assert all(
        record["text"] in output for record, output in zip(scoring.records, scoring.outputs(), strict=True)
    )
