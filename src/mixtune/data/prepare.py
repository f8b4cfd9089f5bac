"""Make every source of the mixture ready to train on: tokens in the cache, and an index of rows."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mixtune import console, files
from mixtune.config.objective import Format
from mixtune.config.schema import Config
from mixtune.data import exclusions, holdouts, labels, lengths, notes
from mixtune.data.builder import identity
from mixtune.data.builder.build import Builder, Input, has_only_prompts, local_stats
from mixtune.data.copies.texts import Spelling
from mixtune.data.entries import Entries
from mixtune.data.examples.unread import SOURCE
from mixtune.data.form import DETAILS, PAIR
from mixtune.data.prepared import NO_ROOM, TOO_LONG, PreparedSource
from mixtune.data.readers import hub
from mixtune.data.readers.locations import find_files
from mixtune.data.store import cache, index, integrity, upgrade
from mixtune.data.store.pieces import Counts, Cutting
from mixtune.data.store.rows import Rows
from mixtune.errors import UserError


class Versions(NamedTuple):
    """Of the rules that make tokens of records, and that size a holdout. A run keeps those it began with."""

    tokens: int = cache.TOKENS_VERSION
    holdout: int = index.HOLDOUT_VERSION


def prepare(config: Config, versions: Versions = Versions()) -> dict[str, PreparedSource]:  # noqa: B008
    """The prepared sources, in the mixture's order."""
    tokenized = Tokenized(config, versions)
    seq_len = config.train.seq_len or lengths.row_length(tokenized.lengths().values(), None).value
    return tokenized.rows(seq_len, config.objective.reply_tokens)


class Tokenized:
    """Every source's tokens, in the cache. A run that began with an earlier version of them gets those,
    while the cache has them."""

    def __init__(self, config: Config, versions: Versions) -> None:
        self._config, self._versions = config, versions
        cache_dir, kind = config.cache_dir, config.objective.examples
        with cache.writable(cache_dir):
            # Files are found first, so that a wrong path is reported before anything is downloaded.
            parts = {name: inputs_of(config, name) for name in config.mixture.sources}
            excluded = {name: exclusions.read(items[0], cache_dir) for name, items in parts.items()}
            tokenizer, tokenizer_key = identity.identify_tokenizer(config.model, cache_dir)
            inputs = [item for items in parts.values() for item in items]
            form_of = functools.cache(tokenizer.form)
            for items in parts.values():
                own = format_of(config, items[0])
                for item in items:
                    item.form = form_of(own)
            for item in inputs:
                engine: list[Any] = [tokenizer_key, config.tokenization.fast_engine]
                if item.form.format is not Format.CHATS:  # The first release's keys name no format.
                    engine.append(item.form.as_key())
                key = identity.source_key(item.source, item.files, item.where, engine, cache_dir)
                older = range(cache.TOKENS_VERSION - 1, 0, -1)
                item.earlier = {version: item.folder / cache.entry_name(key, version) for version in older}
                item.folder /= cache.entry_name(key)
            folders = [folder for item in inputs for folder in (item.folder, *item.earlier.values())]
            self._lease = cache.Lease(cache_dir, folders)
            for item in inputs if versions.tokens < cache.TOKENS_VERSION else ():
                if integrity.intact(item.earlier[versions.tokens], "source.json", cache_dir):
                    item.folder = item.earlier[versions.tokens]
            self._unknown_id, self.spelling = tokenizer.unknown_id, Spelling(tokenizer)
            missing = [item for item in inputs if not integrity.finished(item.folder, "source.json")]
            address = config.tokenization.address or config.launcher.cluster
            tokenization = dataclasses.replace(config.tokenization, address=address)
            with closing(Builder(tokenization, tokenizer, missing)) as builder:
                if len(inputs) > 1 and kind is not Format.CHATS:
                    builder.check_first_records()
                self._sources = {
                    name: _tokenize(x, excluded[name], builder, cache_dir) for name, x in parts.items()
                }

    def lengths(self) -> dict[str, lengths.Lengths]:
        """Of each source's examples, the held-out ones too."""
        measured = {}
        for name, entries in self._sources.items():
            sample, *excluded = entries.selection.values()
            note = notes.path(self._config.cache_dir, "lengths", entries.digests, sample, *excluded)
            if not (known := notes.recall(note)):
                parts = map(entries.blocks, range(len(entries.items)))
                stats = lengths.measure(chain.from_iterable(part() for part in parts), PAIR in entries.labels)
                with cache.writable(self._config.cache_dir):
                    known = notes.remember(note, lengths=vars(stats))
            measured[name] = lengths.Lengths(**known["lengths"])
        return measured

    def details(self) -> dict[str, list[Path]]:
        """By source of prompts, the files with their details."""
        return {
            name: [item.folder / DETAILS for item in entries.items]
            for name, entries in self._sources.items()
            if entries.items[0].form.format is Format.PROMPTS
        }

    def rows(self, seq_len: int, reply: int = 0) -> dict[str, PreparedSource]:
        """A prompt has a row to itself, and must leave `reply` tokens of it."""
        config, sources, version = self._config, {}, self._versions.holdout
        divisions = {
            name: functools.cache(functools.partial(holdouts.divide, entries, version))
            for name, entries in self._sources.items()
        }
        cleanings = dict.fromkeys(self._sources, holdouts.Cleaning())
        if version > 1 and not config.mixture.keep_copies:
            with cache.writable(config.cache_dir):
                cleanings = holdouts.cleanings(
                    self._sources, divisions, self.spelling, version, config.cache_dir
                )
        for name, entries in self._sources.items():
            in_pairs, at_end_only = PAIR in entries.labels, self._versions.tokens < 3
            cutting = Cutting(seq_len, config.train.packing, entries.items[0].form, in_pairs, at_end_only)
            if cutting.form.format is Format.PROMPTS:
                cutting = dataclasses.replace(cutting, seq_len=seq_len - reply, packing=False)
            with cache.writable(config.cache_dir), cache.locked(entries.items[0].folder, name):
                split = _Split(version, divisions[name], cleanings[name])
                source = _indexed(entries, cutting, split, config.cache_dir, self._lease)
                if self._unknown_id is not None:
                    _count_unknown(source, entries, self._unknown_id, config.cache_dir)
            sources[name] = source.subset(config.train.subset)
        labels.check(config.objective, config.mixture, sources)
        return sources


class _Split(NamedTuple):
    version: int
    division: Callable[[], holdouts.Division]  # It reads the examples, which a cached index spares.
    cleaning: holdouts.Cleaning


def _tokenize(items: list[Input], excluded: np.ndarray, builder: Builder, cache_dir: str) -> Entries:
    name = items[0].name
    if len({item.folder for item in items}) < len(items):
        raise UserError(f"source '{name}': its evaluation data is its training data. Use holdout instead.")
    stored, cached = [], True
    for item in items:
        with cache.locked(item.folder, name):
            manifest, was_cached = _entry(item, builder, cache_dir)
        stored.append(manifest)
        cached &= was_cached
    labelled = sum((Counter(part.get("labels", {})) for part in stored), Counter())
    labels.check_source(items[0].form.format, name, labelled)
    if not stored[0].get("stopped_early", True):
        exclusions.check_range(items[0], excluded, stored[0]["records"])
    return Entries(items, stored, cached, labelled, excluded)


def _entry(item: Input, builder: Builder, cache_dir: str) -> tuple[dict[str, Any], bool]:
    """The manifest of the entry, which the caller has locked, and whether the cache had its tokens."""
    if manifest := integrity.intact(item.folder, "source.json", cache_dir):
        return manifest, True
    earlier = None
    finished = (path for path in item.earlier.values() if integrity.finished(path, "source.json"))
    if (item.folder / "source.json").exists():
        console.notice(f"source '{item.name}': its files in the cache are damaged and are made again.")
    elif folder := next(finished, None):
        earlier = integrity.intact(folder, "source.json", cache_dir)
        is_plain = earlier and not item.form.is_tagged and upgrade.worth_linking(folder, earlier)
        if earlier and is_plain and (first := builder.first_shard(item)):
            manifest = upgrade.link(folder, earlier, item.folder, first)
    manifest = manifest or builder.build(item)
    integrity.mark_verified(item.folder, manifest, cache_dir)
    same = earlier is not None and integrity.tokens_digest(earlier) == integrity.tokens_digest(manifest)
    if earlier and not same:
        console.notice(
            f"source '{item.name}': an earlier release cached other tokens for it, so they were made again."
        )
    return manifest, same


def format_of(config: Config, item: Input) -> Format:
    is_asked = item.source.teacher and has_only_prompts(item)
    return Format.PROMPTS if is_asked else config.objective.format_of(item.source)


def inputs_of(config: Config, name: str) -> list[Input]:
    """The source and, if it has its own, its evaluation data."""
    source, where, cache_dir = config.mixture.sources[name], f"mixture.sources.{name}", config.cache_dir
    if config.objective.examples is Format.CLASSES:
        source = dataclasses.replace(source, label=source.label or "label")
    variants = [hub.pin_revision(source, where, cache_dir)]
    whole = dataclasses.replace(variants[0], max_examples=None, max_tokens=None, shuffle=False, exclude=[])
    if source.eval_path:
        variant = dataclasses.replace(whole, path=source.eval_path, hub=None, _target_=None, revision=None)
        variants.append(variant)
    elif source.eval_split:
        variants.append(dataclasses.replace(whole, split=source.eval_split))
    file_lists = [find_files(part.path, part, where) if part.path else [] for part in variants]
    return [
        Input(name, part, its_files, local_stats(its_files), Path(cache_dir, "sources"))
        for part, its_files in zip(variants, file_lists, strict=True)
    ]


def _indexed(
    entries: Entries, cutting: Cutting, split: _Split, cache_dir: str, lease: cache.Lease
) -> PreparedSource:
    """The caller has locked the source's entry."""
    items, stored, digests = entries.items, entries.stored, entries.digests
    main, source = items[0], items[0].source
    settings = {"seq_len": cutting.seq_len, "packing": cutting.packing} | holdouts.settings(
        entries, split.version
    )
    if cutting.form.format not in (Format.CHATS, Format.TEXTS) and not cutting.at_end_only:
        settings["cutting"] = 2
    if split.cleaning.held is not None:
        settings["held"] = notes.key_of(split.cleaning.held)
    # The holdout does not depend on these, so runs that differ in them alone can be compared.
    of_holdout = {name: value for name, value in settings.items() if name != "exclude" or len(items) == 1}
    if copies := split.cleaning.copies:
        settings["copies"] = notes.key_of(sorted(chain.from_iterable(copies.values())))
    folder = main.folder / "index" / notes.key_of(digests, settings, source.weight == 0, *copies)
    if not (manifest := integrity.intact(folder, "index.json", cache_dir)):
        manifest = _write_index(folder, entries, split, cutting)
        integrity.mark_verified(folder, manifest, cache_dir)
    trained, held = Counts(**manifest["train"]), Counts(**manifest["holdout"])
    counted = [trained] if manifest["evaluates_all"] else [trained, held]
    dropped = sum((Counter(part["dropped"]) for part in stored), Counter())
    dropped[NO_ROOM if cutting.form.format is Format.PROMPTS else TOO_LONG] = sum(
        part.unreachable for part in counted
    )
    dropped["chosen and rejected are the same within train.seq_len"] = sum(part.alike for part in counted)
    dropped["also in the evaluation data"] = manifest["overlap"]
    dropped[f"named in {main.where}.exclude"] = manifest.get("excluded", 0)
    for other, count in manifest.get("copies", {}).items():
        dropped[f"like a held-out example of '{other}'"] = count
    return PreparedSource(
        name=main.name,
        location=str(source.location),
        fingerprint=notes.key_of(digests, settings, manifest["evaluates_all"]),
        holdout_fingerprint=notes.key_of(digests, of_holdout, manifest["evaluates_all"]),
        cached=entries.cached,
        train=Rows(str(main.folder), str(folder / "train"), stored[0]["dtype"], lease),
        holdout=Rows(str(items[-1].folder), str(folder / "holdout"), stored[-1]["dtype"], lease),
        examples=trained.examples,
        tokens=trained.tokens,
        supervised_tokens=trained.supervised_tokens,
        holdout_examples=held.examples,
        dropped=dict(+dropped),
        split=sum(part.split for part in counted),
        truncated=sum(part.truncated for part in counted),
        truncated_tokens=sum(part.truncated_tokens for part in counted),
        first_row=trained.first,
        warnings=_warnings(main, stored, manifest["wanted"], held.examples),
        evaluates_all=manifest["evaluates_all"],
        labels=dict(entries.labels),
        is_sample=source.samples() and not stored[0].get("stopped_early"),
        overflow=trained.overflow,
    )


def _count_unknown(source: PreparedSource, entries: Entries, unknown_id: int, cache_dir: str) -> None:
    note = notes.path(cache_dir, "unknown", integrity.tokens_digest(entries.stored[0]), unknown_id)
    if not (known := notes.recall(note)):
        tokens, step = source.train.tokens, 2**24
        count = sum(int((tokens[at : at + step] == unknown_id).sum()) for at in range(0, len(tokens), step))
        known = notes.remember(note, count=count)
    if count := known["count"]:
        source.unknown_tokens = count
        source.warnings.append(
            f"{count:,} of its {len(source.train.tokens):,} tokens are the unknown token, so the model "
            "neither reads nor writes the text that they stand for. model.add_tokens can add that text."
        )


def _write_index(folder: Path, entries: Entries, split: _Split, cutting: Cutting) -> Any:
    items, dtype, divided = entries.items, entries.stored[0]["dtype"], split.division()
    main, total = items[0], index.count(entries.blocks())
    (train, held, wanted, evaluates_all), copies = split.cleaning.apply(entries, divided)
    with files.atomic(folder) as scratch:
        counts = {
            "train": index.write_rows(scratch / "train", main.folder, dtype, train, cutting),
            "holdout": index.write_rows(scratch / "holdout", items[-1].folder, dtype, held, cutting),
        }
        if not counts["train"].rows and counts["train"].alike:
            raise UserError(
                f"source '{main.name}': within train.seq_len={cutting.seq_len}, no chosen reply differs "
                "from its rejected one. Raise train.seq_len."
            )
        if not counts["train"].rows and counts["train"].unreachable and cutting.form.format is Format.PROMPTS:
            raise UserError(
                f"source '{main.name}': every prompt is longer than the {cutting.seq_len} tokens that its "
                "reply leaves of a row. Raise train.seq_len, or lower objective.max_new_tokens."
            )
        if not counts["train"].rows and counts["train"].unreachable:
            raise UserError(
                f"source '{main.name}': every prompt is too long for train.seq_len={cutting.seq_len}, so "
                "no reply would be trained on. Raise train.seq_len, or shorten the prompts."
            )
        if not counts["train"].rows and copies:
            raise UserError(
                f"source '{main.name}' has nothing to train on, as its examples are copies of what "
                f"{' and '.join(map(repr, copies))} is evaluated on. Remove it or, to train on them and have "
                "a held-out loss that means nothing, set mixture.keep_copies=true."
            )
        if not counts["train"].rows:
            raise UserError(f"source '{main.name}': all its examples are in its evaluation data too.")
        written = sorted(scratch.glob("*/*.bin"))
        return notes.remember(
            scratch / "index.json",
            **{part: vars(values) for part, values in counts.items()},
            wanted=wanted,
            evaluates_all=evaluates_all,
            overlap=total - index.count(divided.train) if len(items) > 1 else 0,
            excluded=index.count(entries.sampled()) - total,
            copies=copies,
            sizes={str(path.relative_to(scratch)): path.stat().st_size for path in written},
            digest=integrity.digest_of(written),
        )


def _warnings(main: Input, stored: list[dict[str, Any]], wanted: int, held: int) -> list[str]:
    broken = [part["first_broken"] for part in stored if part["first_broken"]]
    warnings = [f"broken records are skipped. The first: {message}" for message in broken]
    if main.folder == main.earlier[1] and upgrade.has_replies(main.folder):
        warnings.append(upgrade.KEPT)
    noted = sum((Counter(part.get("noted", {})) for part in stored), Counter())
    for note, count in noted.most_common():
        warnings.append(f"{count:,} record(s) {note.replace(SOURCE, main.where)}.")
    if spelled := sum(part["spelled"] for part in stored):
        warnings.append(
            f"{spelled:,} example(s) spell a special token, which is encoded as plain text. If it is "
            f"meant as the token, set {main.where}.special_tokens=control."
        )
    if not held and main.source.holdout != 0:
        warnings.append(
            "nothing is held out, so it is not evaluated: it has too few distinct examples that fit."
        )
    elif wanted and held > 2 * wanted + 8:
        warnings.append(f"{held:,} examples are held out instead of {wanted:,}, as duplicates stay together.")
    return warnings
