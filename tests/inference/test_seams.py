"""A new engine is one file, which nothing else has to list."""

from mixtune import generation
from mixtune.inference.targets.local import target as local

ENGINE = """
def load_model(name, precision, device, adapter, **options):
    return None

class create:
    def __init__(self, model, decode, batch_tokens, notice):
        pass

    def run(self, prompts, settings):
        yield [(prompt, {"tokens": prompt.tokens, "finish": "stop"}) for prompt in reversed(prompts)]
"""


def test_an_engine_is_found_by_its_name(scoring, workers, tmp_path, monkeypatch):
    (tmp_path / "echo.py").write_text(ENGINE)
    monkeypatch.setattr(generation, "__path__", [*generation.__path__, str(tmp_path)])
    monkeypatch.setattr(local.Work, "engine", "echo")
    scoring()
    assert all(
        record["text"] in output for record, output in zip(scoring.records, scoring.outputs(), strict=True)
    )
