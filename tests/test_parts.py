"""A new part is one folder and one YAML file, which nothing else has to list."""

import ast
import os
import re
import shutil

from objective_runs import records
from support import ROOT, read_jsonl, write_jsonl

from mixtune.config.objective import ObjectiveConfig
from mixtune.config.scoring import Scoring

HINGE = """
from dataclasses import dataclass
from mixtune.config.keys import key
from mixtune.objectives import PreferenceConfig

@dataclass
class HingeConfig(PreferenceConfig):
    gap: float = key(1.0, "The margin that is enough.", above=0)
"""
HINGE_LOSS = """
from mixtune.objectives.preference import PreferenceObjective

class create(PreferenceObjective):
    @staticmethod
    def loss(replies, settings):
        chosen, rejected = replies.logprobs.view(-1, 2).T
        margins = settings.beta * (chosen - rejected)
        return (settings.gap - margins).relu(), margins
"""
SAMPLER = """
from dataclasses import dataclass
from mixtune.config.sampler import Sampler
from mixtune.mixing.samplers import Shares

@dataclass
class FirstOnly(Sampler):
    def shares(self, sources, notes):
        return [Shares(sources.times_weights({sources.trained[0]: 1}))]
"""
TARGET = """
from dataclasses import dataclass
from mixtune.config.inference import Inference
from mixtune.config.keys import key

@dataclass
class Fixed(Inference):
    reply: str = key("", "What it says.")
"""
TARGET_CODE = """
def check(inference, model, trains):
    pass

def run(work):
    for chats in work.ledger.pending(5):
        work.ledger.save({position: {"output": work.inference.reply} for position in chats})
"""
SCORER = """
from dataclasses import dataclass
from mixtune.config.keys import key
from mixtune.scoring.scorers import ScorerConfig

@dataclass
class LetterConfig(ScorerConfig):
    letter: str = key("", "The letter to count.")

    @property
    def scores_unlabelled(self):
        return bool(self.letter)
"""
SCORER_CODE = """
from mixtune.scoring.scorer import Metric

class create(Metric):
    def __init__(self, config, reader):
        self.letter = config.letter

    def score(self, output, record, label):
        return {"letters": output.text.count(self.letter)}
"""
ADDED = {
    "scoring/scorers/letters/__init__.py": SCORER,
    "scoring/scorers/letters/metric.py": SCORER_CODE,
    "objectives/hinge/__init__.py": HINGE,
    "objectives/hinge/loss.py": HINGE_LOSS,
    "conf/objective/hinge.yaml": "kind: hinge",
    "mixing/samplers/first/__init__.py": SAMPLER,
    "conf/sampler/first.yaml": "kind: first",
    "inference/targets/fixed/__init__.py": TARGET,
    "inference/targets/fixed/target.py": TARGET_CODE,
    "conf/inference/fixed.yaml": "kind: fixed",
}


def test_a_new_objective_sampler_target_and_scorer_run_through_the_command(mixtune, tmp_path):
    package = shutil.copytree(ROOT / "src/mixtune", tmp_path / "site/mixtune")
    shutil.copytree(ROOT / "conf", package / "conf")
    for name, text in ADDED.items():
        (package / name).parent.mkdir(exist_ok=True)
        (package / name).write_text(text)
    pairs = write_jsonl(tmp_path / "pairs.jsonl", records("dpo", 30))
    asked = write_jsonl(tmp_path / "asked.jsonl", [{"prompt": "Hello"}])
    keys = ["objective=hinge", "objective.gap=40", "sampler=first", "inference=fixed", "inference.reply=Hi"]
    keys += ["mixture=file", f"mixture.sources.data.path={pairs}", f"inference.data.path={asked}"]
    keys += ["inference.scoring.letter=i", "train.steps=6", "train.lr=5e-3"]
    keys += ["tracking=none", "hydra.run.dir=run"]
    mixtune(*keys, fresh=True, env=os.environ | {"PYTHONPATH": str(package.parent)})
    first, *_, last = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert abs(first["eval/loss"] + first["eval/reward_margin"] - 40) < 1e-6
    assert last["eval/loss"] < first["eval/loss"]
    (line,) = read_jsonl(tmp_path / "run/predictions.jsonl")
    assert (line["output"], line["scores"]) == ("Hi", {"letters": 1})


def test_the_scoring_keys_keep_their_order():
    """A run that selects its best step by a score has stored a hash of them, in this order."""
    stored = ["classes", "pattern", "last_number", "text", "bleu_tokenizer", "_target_", "args"]
    assert [name for name in vars(Scoring()) if name in stored] == stored


def test_no_other_file_has_an_objectives_name():
    """As a value or as a choice in a message. Prose may still speak of a causal or a masked model."""
    source, names = ROOT / "src/mixtune", "|".join(ObjectiveConfig.options())
    for path in source.rglob("*.py"):
        texts = (
            node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)
        )
        found = {
            next(filter(None, match)).lower()
            for text in texts
            for match in re.findall(rf"^({names})$|objective=({names})\b|(?i:\b(dpo|kto|orpo)\b)", str(text))
        }
        assert found <= {path.parent.name} or path.name == "migrations.py", path
