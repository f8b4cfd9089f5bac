"""Which files or sheets belong to a split, going by their names."""

import posixpath
import re

from mixtune import console
from mixtune.errors import UserError

# The keywords by which `datasets` detects a repository's splits.
_SPLIT_OF = dict.fromkeys(("train", "training"), "train")
_SPLIT_OF |= dict.fromkeys(("validation", "valid", "dev", "val"), "validation")
_SPLIT_OF |= dict.fromkeys(("test", "testing", "eval", "evaluation"), "test")
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}")


def _named_splits(name: str, wanted: str) -> set[str]:
    """The splits that a path names: mostly one, or none."""
    known = "|".join(map(re.escape, sorted({*_SPLIT_OF, wanted}, key=len, reverse=True)))
    word = re.compile(rf"(?<![^\W\d_])({known})(?![^\W\d_])")
    splits: set[str] = set()
    for part in reversed(name.split("/")):
        shard = _SHARD.match(part.lower())
        if shard and word.match(shard[1]):  # As on the hub, where `train_sft` is a split of its own.
            return {shard[1]}
        if whole := re.match(rf"({known})(\.|$)", part.lower()):
            return {whole[1]}
        splits.update(word.findall(part.lower()) or word.findall(re.sub("(?=[A-Z])", " ", part).lower()))
    return splits


def common_folder(names: list[str]) -> str:
    return posixpath.commonpath([posixpath.dirname(name).lstrip("/") for name in names] or [""])


def _splits(names: list[str], wanted: str) -> dict[str, set[str]]:
    # A folder that holds all the files, such as training_data/, counts only if nothing else does.
    top = common_folder(names)
    inside = {name: _named_splits(name.removeprefix(f"{top}/"), wanted) for name in names}
    return inside if any(inside.values()) else {name: _named_splits(name, wanted) for name in names}


def select_split(names: list[str], split: str | None, place: str, where: str) -> list[str]:
    """The `names`, which lie in `place`, that belong to `split`. All of them if it is None."""
    wanted = (split or "train").lower()
    splits = _splits(names, wanted)
    present = sorted(set().union(*splits.values()))
    unnamed = [name for name in names if not splits[name]]
    if split is None:
        held_out = [name for name in names if any(_SPLIT_OF.get(word) != "train" for word in splits[name])]
        if held_out and len({frozenset(words) for words in splits.values()}) > 1:
            console.notice(
                f"{where}: {place} seems to hold several splits, and all are read, {held_out[0]} too. "
                f"To read one, set {where}.split (it has: {', '.join(present)})."
            )
        return names
    if not present:
        if wanted != "train":
            console.notice(f"{where}: no name in {place} tells a split, so all is read as '{split}'.")
        return names
    # `valid.csv` matches `validation`, but `eval.csv` does not match `test` if there is a `test.csv`.
    same = {word for word in present if _SPLIT_OF.get(word) == _SPLIT_OF.get(wanted, "")}
    accepted = {wanted} if wanted in present else same
    chosen = [name for name in names if splits[name] & accepted]
    for name in chosen:
        if splits[name] - same - accepted:
            raise UserError(
                f"{where}: the name {name} in {place} fits the splits {' and '.join(sorted(splits[name]))}. "
                f"Rename it, or name the files in {where}.path and remove {where}.split."
            )
    if chosen and unnamed:
        console.notice(
            f"{where}: {len(unnamed)} name(s) in {place} tell no split and are left out: {unnamed[0]}"
        )
    if not chosen and not (wanted == "train" and unnamed):
        raise UserError(
            f"{where}: {place} has no split '{split}' (it has: {', '.join(present)}). Fix or remove "
            f"{where}.split."
        )
    if not chosen:
        console.notice(f"{where}: no name in {place} says 'train', so those that tell no split are read.")
    return chosen or unnamed
