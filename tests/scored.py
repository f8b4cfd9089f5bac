"""Score outputs against labels, with no model and no ledger."""

import json
from collections import Counter

from mixtune.config.scoring import Scoring
from mixtune.scoring.reader import Reader
from mixtune.scoring.scorer import Output, Record, Scorer
from mixtune.scoring.totals import Totals


class Scored:
    """`pairs` are of an output and a label. None is an error, and an `Output` may be cut off."""

    def __init__(self, pairs, prompt="", **keys):
        scoring, counts = Scoring(**keys), Counter(json.dumps(label) for _, label in pairs)
        self.reader = Reader(
            scoring, [(json.loads(label), count) for label, count in counts.items()], scoring.classes or ()
        )
        outputs = [output if isinstance(output, Output) else Output(output) for output, _ in pairs]
        records = [Record(id, label, prompt) for id, (_, label) in enumerate(pairs)]
        scorer = Scorer(scoring, self.reader)
        self.scores, totals = scorer(outputs, records), Totals(scorer)
        for output, score in zip(outputs, self.scores, strict=True):
            totals.add([output], [score])
        self.metrics, self.confusion = totals.metrics(), totals.confusion()
        self.verdicts = [score.verdict for score in self.scores]


def is_right(output, label, others=(), **keys):
    """`others` are the labels of further records."""
    return Scored([(output, label), *(("", other) for other in others)], **keys).verdicts[0].correct
