"""For a sampler that aims at a score: the records of `inference.data` that are not reported, as a source."""

import dataclasses
import json
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

from mixtune.config.objective import Format, ObjectiveConfig
from mixtune.config.schema import Config
from mixtune.config.sources import Mixture, Source
from mixtune.data import labels
from mixtune.data.examples.shapes import last_said
from mixtune.data.prepare import prepare
from mixtune.data.prepared import PreparedSource
from mixtune.data.readers.fields import as_text
from mixtune.errors import UserError
from mixtune.inference.entries import Part, read_entries

_MOST = 2048  # Records. The pilot has no use for more.
_NAME = "inference.data"


def scored(config: Config, sources: dict[str, PreparedSource]) -> dict[str, Any]:
    """The fields of `mixing.calibration.Scored`."""
    form, specs = config.objective.examples, list(config.mixture.sources.values())
    heads = labels.heads(form, config.mixture, sources)
    entries = (x for at, x in enumerate(read_entries(config.inference.data)) if Part.CHOOSING.holds(at))
    # Of several right answers, the first.
    pairs = [
        (x.prompt, x.label[0] if isinstance(x.label, list) and x.label else x.label)
        for x in entries
        if not x.error
    ]
    labelled = [(prompt, as_text(label)) for prompt, label in pairs if label is not None]
    labelled = [pair for pair in labelled if not heads or pair[1] in heads[0].classes]
    has_replies = len({label for _, label in labelled}) > 1
    if len(pairs := labelled if has_replies else [(prompt, "?") for prompt, _ in pairs]) < 2:
        raise UserError(
            f"sampler={config.sampler.kind} aims at {config.train.select_by} by half of {_NAME}, and reports "
            "the other half. Give it more records."
        )
    with tempfile.TemporaryDirectory() as scratch:
        spread = islice(pairs, 0, None, -(-len(pairs) // _MOST))
        lines = (json.dumps(_record(*pair, form if has_replies else Format.CHATS)) + "\n" for pair in spread)
        (path := Path(scratch, "scored.jsonl")).write_text("".join(lines))
        source = Source(path=str(path), holdout=0, special_tokens=config.inference.data.special_tokens)
        is_own = form is Format.EXCHANGES or (form is Format.CLASSES and has_replies)
        alone = dataclasses.replace(
            config,
            mixture=Mixture(sources={_NAME: source}),
            objective=config.objective if is_own else ObjectiveConfig.of(),
            train=dataclasses.replace(config.train, subset=1.0),
        )
        examples = prepare(alone)[_NAME]
    # In a batch, a row's source decides its head and its teacher, who would take the labels' place.
    places = heads[0].places if heads else [at for at, source in enumerate(specs) if not source.teacher]
    place, has_replies = (places or [0])[0], has_replies and bool(places)
    return {
        "name": config.train.select_by,
        "examples": examples.to_dict(),
        "has_replies": has_replies,
        "place": place,
    }


def _record(prompt: Any, label: str, form: Format) -> dict[str, Any]:
    if form is Format.CLASSES:
        return {"text": last_said(prompt), "label": label}
    turns = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    return {"messages": [*turns, {"role": "assistant", "content": label}]}
