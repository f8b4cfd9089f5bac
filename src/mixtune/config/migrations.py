"""What earlier releases stored in another way. `data/store/upgrade.py` carries over their tokens."""

import re
from typing import Any

# The token cache's keys name a format by the first objective that had it.
FORMAT_KEYS = {
    "PAIRS": "dpo",
    "VERDICTS": "kto",
    "TEXTS": "masked",
    "EXCHANGES": "seq2seq",
    "CLASSES": "classify",
}
# The keys that version 1 of a sweep left out of a job's digest, although they can alter a result.
LEFT_OUT_OF_DIGEST = re.compile(
    r"mixture\.sources\..*\.eval_path|model\.trust_remote_code"
    r"|inference\.(model|json_schema|engine|vllm|instance_type|image|environment|endpoint_url)"
)


def migrate_config(stored: dict[str, Any]) -> dict[str, Any]:
    """The values of a config that any release stored, as today's schema takes them."""
    if isinstance(search := stored.get("search"), dict) and search.get("method") in (None, "regmix"):
        stored = stored | {"search": {key: value for key, value in search.items() if key != "method"}}
    return stored
