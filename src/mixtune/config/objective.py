"""Keys that say what is minimised."""

from dataclasses import dataclass

from mixtune.config.keys import Section, key
from mixtune.config.sources import Mixture
from mixtune.errors import UserError

PREFERENCES = ("dpo", "kto")
# These render conversations with a chat template. The others take plain text.
CHATTING = ("causal", *PREFERENCES)
# For a key of a source, the objectives that read it.
_READERS = {
    "chosen": PREFERENCES,
    "label": ("classify", "kto"),
    "head": ("classify",),
    "response": (*CHATTING, "seq2seq"),
    "text": (*CHATTING, "masked", "classify"),
}


@dataclass
class Objective(Section):
    kind: str = key(
        "causal", "Set by the `objective` group.", choices=(*CHATTING, "masked", "seq2seq", "classify")
    )
    beta: float = key(
        0.1, "The higher, the closer it stays to the first model.", above=0, used_by=PREFERENCES
    )
    supervised_weight: float = key(
        1.0, "A factor on the loss of sources without preferences.", above=0, used_by=PREFERENCES
    )
    desirable_weight: float = key(1.0, "A factor on the loss of good replies.", above=0, used_by=("kto",))
    undesirable_weight: float = key(1.0, "A factor on the loss of bad replies.", above=0, used_by=("kto",))
    mask_rate: float = key(0.15, "The share of tokens to predict.", above=0, maximum=1, used_by=("masked",))
    router_loss: float = key(
        0.0,
        "A factor on the loss that evens the load of a mixture of experts.",
        minimum=0,
        used_by=("causal",),
    )

    @property
    def measures(self) -> tuple[str, ...]:
        """What is logged for each source beside its loss."""
        if self.kind in PREFERENCES:
            return ("reward_accuracy", "reward_margin")
        return ("accuracy",) * (self.kind == "classify")


def check_sources(objective: Objective, mixture: Mixture) -> None:
    for name, source in mixture.sources.items():
        for field, readers in _READERS.items():
            if getattr(source, field) is not None and objective.kind not in readers:
                raise UserError(
                    f"mixture.sources.{name}.{field} does not suit objective={objective.kind}. Remove it, or "
                    f"set {' or '.join(f'objective={each}' for each in readers)}."
                )
