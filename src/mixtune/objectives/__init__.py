"""What is minimised. Each objective is a folder here, and has a YAML file in conf/objective/.

<name>/__init__.py   a subclass of `ObjectiveConfig`: its keys, and the examples and the model that it needs
<name>/loss.py       a subclass of `base.Objective`, and `create`, which names it

The modules beside the folders are shared: `decoder` and `encoder` run the two kinds of model, `preference`
reduces a loss on preferences to one function, and `reference` is the transform that such losses may need.
`replies` lays out what the model wrote itself.
`teaching`, `lessons` and `teacher_cache` give any source a teacher.
"""

from dataclasses import dataclass

from mixtune.config.keys import key
from mixtune.config.objective import Format, SamplingConfig


@dataclass
class PreferenceConfig(SamplingConfig):
    examples = Format.PAIRS
    base_rate = 1.5e-5
    measures = ("reward_accuracy", "reward_margin")

    beta: float = key(0.1, "The scale of the margin between good and bad replies.", above=0)
    supervised_weight: float = key(1.0, "A factor on the loss of supervised sources.", above=0)
