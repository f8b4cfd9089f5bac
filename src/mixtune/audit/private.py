"""The records that hold personal data or keys."""

from collections import Counter

import numpy as np

from mixtune.audit import sensitive
from mixtune.audit.collection import Collection
from mixtune.audit.findings import Case, Finding
from mixtune.data.examples.records import count_list

# For RE2, which passes over the many texts that have nothing of the kind.
_MAYBE = (
    r"\w@\w|\+\d[\d ().-]{7}|\d{3}\)?[ .-]\d{2,4}[ .-]\d{4}|\d{4}[ -]?\d{4}[ -]?\d{2}|"
    r"[A-Z]{2}\d\d ?[A-Z\d]{4}|[\w-]{20}|PRIVATE KEY|://[^ /]*:[^ /]+@"
)


def check(source: Collection) -> list[Finding]:
    import pyarrow as pa
    import pyarrow.compute as pc

    texts, cases = source.texts, {kind: list[Case]() for kind in ("secret", "personal")}
    counts = {kind: Counter[str]() for kind in cases}
    offsets = np.append(texts.bounds, len(texts.data))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(texts.data)]
    maybe = pc.match_substring_regex(
        pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers), _MAYBE
    )
    for at in dict.fromkeys(part // 3 for part in pc.indices_nonzero(maybe).to_pylist()):
        found = [
            found for part in (*texts.text(at), source.rejected(at)) if part for found in sensitive.find(part)
        ]
        for kind in {one.kind for one in found}:
            names = sorted({one.what for one in found if one.kind == kind})
            cases[kind].append(Case(at, remark=", ".join(names)))
            counts[kind].update(names)
    return [Finding(kind, source, cases[kind], detail=count_list(counts[kind])) for kind in cases]
