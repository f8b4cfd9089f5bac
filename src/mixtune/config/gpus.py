"""The GPUs that `backend.device` can name."""

import re
from typing import NamedTuple

from mixtune.errors import UserError


class Gpu(NamedTuple):
    name: str
    gigabytes: float  # What is left for programs, in units of 2**30 bytes: less than the name says.
    has_bf16: bool = True


KNOWN = {
    gpu.name: gpu
    for gpu in (
        Gpu("t4", 14.6, has_bf16=False),
        Gpu("v100-16", 15.8, has_bf16=False),
        Gpu("l4", 22.0),
        Gpu("a10g", 22.0),
        Gpu("rtx4090", 23.5),
        Gpu("v100-32", 31.7, has_bf16=False),
        Gpu("a100-40", 39.4),
        Gpu("l40s", 44.4),
        Gpu("a100-80", 79.2),
        Gpu("h100", 79.2),
        Gpu("h200", 139.8),
        Gpu("b200", 178.4),
    )
}
_MOST_GIGABYTES = 4096


def find(text: str, where: str = "backend.device") -> Gpu:
    """`text` is a name, as in `h100` or `A100_80GB`, or a size, as in `24` or `24GB`."""
    plain = re.sub(r" ?gi?b$", "", text.strip().lower())
    if re.fullmatch(r"\d+(\.\d+)?", plain) and 0 < float(plain) <= _MOST_GIGABYTES:
        return Gpu(f"{float(plain):g} GB GPU", float(plain))
    plain = re.sub(r"[-_ ]", "", plain)
    hits = [gpu for name, gpu in KNOWN.items() if plain in (name.replace("-", ""), name.partition("-")[0])]
    if len(hits) == 1:
        return hits[0]
    raise UserError(
        f"{where} cannot be {text!r}. Give one of {', '.join(gpu.name for gpu in hits or KNOWN.values())}, "
        f"or one GPU's memory in GB, above 0 and up to {_MOST_GIGABYTES}."
    )
