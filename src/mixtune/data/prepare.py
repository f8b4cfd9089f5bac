"""Make every source of the mixture ready to train on: tokens in the cache, and an index of rows."""

import dataclasses
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from mixtune import console, files
from mixtune.config.schema import Config
from mixtune.config.sources import Source
from mixtune.config.training import Train
from mixtune.data import labels, notes
from mixtune.data.builder import identity
from mixtune.data.builder.build import Builder, Input, local_stats
from mixtune.data.examples.unread import SOURCE
from mixtune.data.form import PAIR
from mixtune.data.prepared import PreparedSource
from mixtune.data.readers import hub
from mixtune.data.readers.locations import find_files
from mixtune.data.store import cache, index, integrity, upgrade
from mixtune.data.store.rows import Rows
from mixtune.errors import UserError


def prepare(config: Config, tokens_version: int = cache.TOKENS_VERSION) -> dict[str, PreparedSource]:
    """The prepared sources, in the mixture's order. A run that began with version 1 of the tokens gets
    those, while the cache has them."""
    cache_dir, kind = config.cache_dir, config.objective.kind
    with cache.writable(cache_dir):
        # Files are found first, so that a wrong path is reported before anything is downloaded.
        parts = {
            name: _parts(name, source, kind, cache_dir) for name, source in config.mixture.sources.items()
        }
        tokenizer, tokenizer_key = identity.identify_tokenizer(config.model, cache_dir)
        inputs = [item for items in parts.values() for item in items]
        form = tokenizer.form(kind)
        # The first release had one objective, and its keys name none.
        engine = [
            tokenizer_key,
            config.tokenization.fast_engine,
            *[dataclasses.asdict(form)] * (kind != "causal"),
        ]
        for item in inputs:
            key = identity.source_key(item.source, item.files, item.where, engine, cache_dir)
            item.folder, item.earlier = item.folder / cache.current(key), item.earlier / key
        lease = cache.Lease(cache_dir, [folder for item in inputs for folder in (item.folder, item.earlier)])
        for item in inputs if tokens_version == 1 else ():
            if integrity.intact(item.earlier, "source.json", cache_dir):
                item.folder = item.earlier
        missing = [item for item in inputs if not integrity.finished(item.folder, "source.json")]
        address = config.tokenization.address or config.launcher.address
        tokenization = dataclasses.replace(config.tokenization, address=address)
        with closing(Builder(tokenization, tokenizer, missing, form)) as builder:
            if len(inputs) > 1 and kind != "causal":
                builder.check_first_records()
            sources = {
                name: _prepare_source(config.train, cache_dir, items, builder, lease).subset(
                    config.train.subset
                )
                for name, items in parts.items()
            }
    labels.check(kind, config.mixture, sources)
    return sources


def _entry(item: Input, builder: Builder, cache_dir: str) -> tuple[dict[str, Any], bool]:
    """The manifest of the entry, which the caller has locked, and whether the cache had its tokens."""
    if manifest := integrity.intact(item.folder, "source.json", cache_dir):
        return manifest, True
    earlier = None
    if (item.folder / "source.json").exists():
        console.notice(f"source '{item.name}': its files in the cache are damaged and are made again.")
    else:
        earlier = integrity.intact(item.earlier, "source.json", cache_dir)
    if earlier and upgrade.worth_linking(item.earlier, earlier) and (first := builder.first_shard(item)):
        manifest = upgrade.link(item.earlier, earlier, item.folder, first)
    manifest = manifest or builder.build(item)
    integrity.vouch(item.folder, manifest, cache_dir)
    if earlier and earlier["digest"] != manifest["digest"]:
        console.notice(
            f"source '{item.name}': an earlier release cached other tokens for it, so they were made again."
        )
    return manifest, earlier is not None and earlier["digest"] == manifest["digest"]


def _parts(name: str, source: Source, kind: str, cache_dir: str) -> list[Input]:
    """The source and, if it has its own, its evaluation data."""
    where = f"mixture.sources.{name}"
    if kind == "classify":
        source = dataclasses.replace(source, label=source.label or "label")
    variants = [hub.pin_revision(source, where, cache_dir)]
    whole = dataclasses.replace(variants[0], max_examples=None, max_tokens=None, shuffle=False)
    if source.eval_path:
        variants.append(
            dataclasses.replace(whole, path=source.eval_path, hub=None, _target_=None, revision=None)
        )
    elif source.eval_split:
        variants.append(dataclasses.replace(whole, split=source.eval_split))
    found = [find_files(part.path, part, where) if part.path else [] for part in variants]
    return [
        Input(
            name,
            part,
            its_files,
            local_stats(its_files),
            Path(cache_dir, "sources"),
            Path(cache_dir, "sources"),
        )
        for part, its_files in zip(variants, found, strict=True)
    ]


def _prepare_source(
    train: Train, cache_dir: str, items: list[Input], builder: Builder, lease: cache.Lease
) -> PreparedSource:
    main, source, manifests = items[0], items[0].source, {}
    if len({item.folder for item in items}) < len(items):
        raise UserError(
            f"source '{main.name}': its evaluation data is its training data. Use holdout instead."
        )
    cached = True
    with ExitStack() as stack:
        # One order for all jobs, or they could deadlock.
        for item in sorted(items, key=lambda item: item.folder):
            stack.enter_context(cache.locked(item.folder, item.name))
            manifests[item.folder], was_cached = _entry(item, builder, cache_dir)
            cached &= was_cached
        stored = [manifests[item.folder] for item in items]
        labelled = sum((Counter(part.get("labels", {})) for part in stored), Counter())
        labels.check_source(builder.form.kind, main.name, labelled)
        settings = {
            "seq_len": train.seq_len,
            "packing": train.packing,
            "holdout": source.holdout,
            "sample": [source.max_examples, source.max_tokens] if source.shuffle else [],
        }
        only_evaluated = source.weight == 0
        digests = [part["digest"] for part in stored]
        folder = main.folder / "index" / notes.key_of(digests, settings, only_evaluated)
        if not (made := integrity.intact(folder, "index.json", cache_dir)):
            cutting = index.Cutting(train.seq_len, train.packing, builder.form, PAIR in labelled)
            made = _write_index(folder, items, settings, only_evaluated, cutting)
            integrity.vouch(folder, made, cache_dir)
        trained, held = index.Counts(**made["train"]), index.Counts(**made["holdout"])
        counted = [trained] if made["evaluates_all"] else [trained, held]
        dropped = sum((Counter(part["dropped"]) for part in stored), Counter())
        dropped["prompt longer than train.seq_len"] = sum(part.unreachable for part in counted)
        dropped["also in the evaluation data"] = made["overlap"]
        return PreparedSource(
            name=main.name,
            location=str(source.location),
            fingerprint=notes.key_of(digests, settings, made["evaluates_all"]),
            cached=cached,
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
            warnings=_warnings(main, stored, made["wanted"], held.examples),
            evaluates_all=made["evaluates_all"],
            labels=dict(labelled),
        )


def _write_index(
    folder: Path, items: list[Input], settings: dict[str, Any], only_evaluated: bool, cutting: index.Cutting
) -> Any:
    main, where, is_tagged = items[0], items[0].where, cutting.form.is_tagged
    max_examples, max_tokens = settings["sample"] or (None, None)
    everything = index.read_blocks(main.folder, max_examples, max_tokens, is_tagged)
    total, wanted, evaluates_all = sum(map(len, everything())), 0, False
    if not total:
        raise UserError(
            f"source '{main.name}' has no example: the first drawn is longer than {where}.max_tokens."
        )
    if len(items) > 1:
        held = index.read_blocks(items[1].folder, is_tagged=is_tagged)
        hashes = np.unique(np.concatenate([block["hash"] for block in held()]))
        train = index.where(everything, lambda found: ~np.isin(found, hashes))
    else:
        wanted = index.holdout_size(settings["holdout"], total)
        if wanted >= total and not only_evaluated:
            raise UserError(
                f"source '{main.name}' has {total:,} examples, so a holdout of {wanted:,} leaves none to "
                f"train on. Lower {where}.holdout, or set {where}.weight=0 to only evaluate it."
            )
        bound = np.uint64(index.holdout_bound(everything, wanted))
        held = index.where(everything, lambda found: found < bound)
        train = index.where(everything, lambda found: found >= bound)
        if evaluates_all := only_evaluated and (wanted >= total or not any(map(len, held()))):
            train = held = everything
    with files.atomic(folder) as scratch:
        counts = {
            "train": index.write_rows(scratch / "train", main.folder, train, cutting),
            "holdout": index.write_rows(scratch / "holdout", items[-1].folder, held, cutting),
        }
        if not counts["train"].rows and counts["train"].unreachable:
            raise UserError(
                f"source '{main.name}': every prompt is too long for train.seq_len={settings['seq_len']}, so "
                "no reply would be trained on. Raise train.seq_len, or shorten the prompts."
            )
        if not counts["train"].rows:
            raise UserError(f"source '{main.name}': all its examples are in its evaluation data too.")
        written = sorted(scratch.glob("*/*.bin"))
        return notes.remember(
            scratch / "index.json",
            **{part: vars(found) for part, found in counts.items()},
            wanted=wanted,
            evaluates_all=evaluates_all,
            overlap=total - counts["train"].examples - counts["train"].unreachable if len(items) > 1 else 0,
            sizes={str(path.relative_to(scratch)): path.stat().st_size for path in written},
            digest=integrity.digest_of(written),
        )


def _warnings(main: Input, stored: list[dict[str, Any]], wanted: int, held: int) -> list[str]:
    warnings = [
        f"broken records are skipped. The first: {part['first_broken']}"
        for part in stored
        if part["first_broken"]
    ]
    if main.folder == main.earlier and upgrade.has_replies(main.folder):
        warnings.append(upgrade.KEPT)
    noted = sum((Counter(part.get("noted", {})) for part in stored), Counter())
    warnings += [
        f"{count:,} record(s) {note.replace(SOURCE, main.where)}." for note, count in noted.most_common()
    ]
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
