"""What earlier releases stored in another way. `data/store/upgrade.py` carries over their tokens."""

from typing import Any

# The token cache's keys name a format by the first objective that had it.
FORMAT_KEYS = {
    "PAIRS": "dpo",
    "VERDICTS": "kto",
    "TEXTS": "masked",
    "EXCHANGES": "seq2seq",
    "CLASSES": "classify",
}


def migrate_config(stored: dict[str, Any]) -> dict[str, Any]:
    """The values of a config that any release stored, as today's schema takes them."""
    if isinstance(search := stored.get("search"), dict):  # Its other keys were those of proxy runs.
        stored = stored | {"search": {key: value for key, value in search.items() if key == "seeds"}}
    return stored
