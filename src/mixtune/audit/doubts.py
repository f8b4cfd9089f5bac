"""The checks that need the model: replies that do not belong to their prompt, and likely wrong labels."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mixtune.audit.checks import Audit
from mixtune.audit.collection import Collection
from mixtune.audit.findings import Case, Finding
from mixtune.audit.measuring import MeasuringJob
from mixtune.config.objective import ModelClass
from mixtune.config.schema import Config
from mixtune.launch import local
from mixtune.models import locate
from mixtune.models.locate import ModelInfo

_FEWEST = 30  # Examples, below which nothing can be told.
_FOLDS = 5
_LONGEST = 4000  # Characters of a text that are read, half from each end.
_RIVALS = 1000  # Other prompts that a reply's words are compared with.
_CAUGHT = 0.86  # The share of replies swapped on purpose that the bar is set to catch.
_SURE = 0.55  # By how much likelier another class must be.
Doubts = list[tuple[int, Any]]  # Places in a sample, the worst first, each with what speaks against it.


class _Sample(NamedTuple):
    source: Collection
    examples: np.ndarray  # In a random order.
    prompts: list[str]
    replies: list[str] | None  # None if it has classes.


def find_model(config: Config) -> ModelInfo | None:
    if config.audit.sample == 0 or config.model.init == "random":
        return None
    return locate.find(config.model.name, config.model.revision, "model.name")


def run(audit: Audit, config: Config, info: ModelInfo | None) -> None:
    if info is None:
        why = "audit.sample=0" if config.audit.sample == 0 else "model.init=random"
        audit.notes.append(f"under {why}, swapped replies and wrong labels are not looked for.")
        return
    samples = [
        sample for source in audit.collections if (sample := _sample(source, config.audit.sample, audit))
    ]
    writes = info.model_class in (ModelClass.DECODER, ModelClass.ENCODER_DECODER)
    if not writes and any(sample.replies for sample in samples):
        audit.notes.append(
            "the model writes no text, so replies are matched to prompts by their words alone."
        )
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{at}.npy") for at in range(len(samples))]
        asked = {
            str(path): (x.prompts, x.replies)
            for path, x in zip(paths, samples, strict=True)
            if writes or not x.replies
        }
        if asked:
            job = MeasuringJob(config.model, info, config.inference.precision, asked)
            local.run_ranks("mixtune.audit.measuring:main", job)
        for path, sample in zip(paths, samples, strict=True):
            _judge(audit, sample, np.load(path) if path.exists() else None)


def _sample(source: Collection, size: int | None, audit: Audit) -> _Sample | None:
    has_classes = len(source.classes) > 1 and not source.abouts.any()
    if has_classes:  # A class that is missing from some fold could not be learned.
        _, kinds, counts = np.unique(source.labels, return_inverse=True, return_counts=True)
        usable = np.flatnonzero((source.labels != 0) & (counts[kinds] >= _FOLDS))
    else:
        usable = np.flatnonzero((source.lengths[:, :2] > 0).all(1) & (not source.is_classified))
    examples = np.random.default_rng(0).permutation(usable)[:size]
    if len(examples) < _FEWEST:
        if len(usable):
            audit.notes.append(f"source '{source.name}': the model needs {_FEWEST} examples to judge any.")
        return None
    if len(examples) < len(source):
        read = f"{len(examples):,} of the {len(source):,}"
        advice = " For all, set audit.sample=null." * (len(examples) < len(usable))
        audit.notes.append(f"source '{source.name}': the model read {read} examples.{advice}")
    texts = [source.texts.text(at) for at in examples.tolist()]
    prompts, replies = ([_ends(part or "") for part in parts] for parts in zip(*texts, strict=True))
    return _Sample(source, examples, prompts, None if has_classes else replies)


def _ends(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]} {text[-_LONGEST // 2 :]}"


def _judge(audit: Audit, sample: _Sample, measured: Any) -> None:
    source, examples = sample.source, sample.examples.tolist()
    if sample.replies:
        kind, doubts = "mismatch", mismatches(sample.prompts, sample.replies, measured)
        cases = [Case(examples[at]) for at, _ in doubts or ()]
        unsure = "most replies fit other prompts about as well as their own, so none is listed as swapped"
    else:
        kind, doubts = "wrong_label", wrong_labels(sample.prompts, source.labels[examples], measured)
        given = [source.name_of(label) for label in source.labels[examples].tolist()]
        cases = [
            Case(examples[at], remark=f"{given[at]}; likelier {source.name_of(x)}") for at, x in doubts or ()
        ]
        unsure = "its labels cannot be predicted from its texts, so none is listed as wrong"
    audit.add([Finding(kind, source, cases)])
    if doubts is None:
        audit.notes.append(f"source '{source.name}': {unsure}.")


def _by_pieces(texts: Sequence[str], sizes: tuple[int, int]) -> Any:
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(analyzer="char_wb", ngram_range=sizes, sublinear_tf=True).fit_transform(texts)


def _shared_words(prompts: list[str], replies: list[str], shift: int) -> np.ndarray:
    """How surprising it is that each reply has so much in common with the prompt `shift` before its own.

    Ties count for it, so a short reply that has no word of any prompt gets the benefit of the doubt."""
    count, vectors = len(prompts), _by_pieces(prompts + replies, (4, 4))
    asked, said = vectors[:count][np.roll(np.arange(count), shift)], vectors[count:]
    own, surprise = np.asarray(asked.multiply(said).sum(1)), np.zeros(count)
    for rows in np.array_split(np.arange(count), -(-count // _RIVALS)):
        for one, other in ((asked, said), (said, asked)):
            rivals = (one[rows] @ other[:_RIVALS].T).toarray()
            surprise[rows] -= np.log(((rivals > own[rows] + 1e-9).sum(1) + 1) / rivals.shape[1])
    return surprise


def mismatches(prompts: list[str], replies: list[str], gains: np.ndarray | None) -> Doubts | None:
    """None if it cannot be told. `gains` are from `measuring`.

    Replies that were put with another prompt on purpose show what a swapped one scores in this source."""
    own, swapped = (_shared_words(prompts, replies, shift) / 5 for shift in (0, 1))
    if gains is not None:
        tried = ~np.isnan(gains[:, 1])
        scaled = gains / (gains[tried, 1].std() or 1)
        # A model that knows nothing of the language has no say.
        say = np.clip((np.quantile(scaled[:, 0], 0.75) - np.quantile(scaled[tried, 1], 0.75)) / 2, 0, 1)
        own, swapped = own + say * scaled[:, 0], (swapped + say * scaled[:, 1])[tried]
    usual, bar = np.quantile(swapped, [0.5, _CAUGHT])
    fitting = own[own > bar]
    if len(fitting) < 0.4 * len(own) or np.median(fitting) < usual + 3 * swapped.std():
        return None
    # Where the two are far apart the bar can rise. Where too many lie just below it, those are not swapped.
    spread = np.median(fitting) - np.quantile(fitting, 0.16)
    bar = max(bar, min(np.median(fitting) - 4 * spread, swapped.max()))
    surely = (own <= usual).sum()
    most = 2 * (surely + 2 * surely**0.5)  # That can be swapped, as half of those score below the usual.
    while bar > usual and (own <= bar).sum() > most * (swapped <= bar).mean() + 0.015 * len(own):
        bar = max(swapped[swapped < bar].max(), usual)
    return [(at, own[at]) for at in np.argsort(own, kind="stable").tolist() if own[at] <= bar]


def wrong_labels(texts: list[str], labels: np.ndarray, states: np.ndarray) -> Doubts | None:
    """By classifiers that never saw the example: one on the model's states, and one on the text itself."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    _, given, counts = np.unique(labels, return_inverse=True, return_counts=True)
    kept = np.flatnonzero(counts[given] >= _FOLDS)
    classes, given = np.unique(labels[kept], return_inverse=True)
    if len(classes) < 2:
        return None
    scaled = (states - states.mean(0)) / (states.std(0) + 1e-6) / states.shape[1] ** 0.5
    by_states, by_text = (
        cross_val_predict(
            LogisticRegression(C=10, max_iter=1000), x[kept], given, cv=_FOLDS, method="predict_proba"
        )
        for x in (scaled, _by_pieces(texts, (3, 5)))
    )
    odds = (2 * by_states + by_text) / 3
    if (odds.argmax(1) == given).mean() < 1 / len(classes) + 0.3 * (1 - 1 / len(classes)):
        return None
    # A class that the classifiers cannot find is hard or rare, which does not make its labels wrong.
    is_found = np.bincount(given, odds.argmax(1) == given) >= 0.5 * np.bincount(given)
    margins = (odds.max(1) - odds[np.arange(len(given)), given]) * is_found[given]
    worst = [at for at in np.argsort(-margins, kind="stable").tolist() if margins[at] > _SURE]
    return [(int(kept[at]), classes[odds[at].argmax()].item()) for at in worst]
