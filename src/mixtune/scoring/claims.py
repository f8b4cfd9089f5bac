"""Whether an output asserts what it mentions, or denies it, hedges it or only lists it."""

import bisect
import dataclasses
import enum
import itertools
import re
from collections.abc import Hashable, Sequence

# Replaces each character of a mention, so that words in "not spam" or "Truth or Dare" are not cues.
_MASK = "\ue000"


class Stance(enum.Enum):
    ASSERTED = enum.auto()
    DENIED = enum.auto()  # not 12
    HEDGED = enum.auto()  # maybe 12; 12 or 13
    LISTED = enum.auto()  # 12, 13 and 14


@dataclasses.dataclass
class Mention:
    """A possible answer at `text[start:end]`. Those with an equal `value` are the same answer."""

    start: int
    end: int
    value: Hashable
    stance: Stance = Stance.ASSERTED
    sentence: int = 0
    before: str = ""  # The rest of its sentence, with every mention masked.
    after: str = ""

    @property
    def is_announced(self) -> bool:
        """Whether it is the first mention after words such as "the answer is"."""
        return bool(_ANNOUNCED.search(self.before))

    @property
    def stands_first(self) -> bool:
        """Whether it opens the output as a clause of its own."""
        is_first = not self.sentence and not re.search(rf"[\w{_MASK}]", self.before)
        return is_first and bool(_ALONE.match(self.after))


def _words(*alternatives: str) -> re.Pattern[str]:
    return re.compile(rf"(?<!\w)(?:{'|'.join(alternatives)})(?!\w)", re.IGNORECASE)


ANNOUNCEMENT = r"(?:answer|label|category|sentiment|verdict)[*_\"' ]*(?:(?:is|was|would be|should be)\b|[:=])"
_ANNOUNCED = re.compile(
    rf"(?:(?:{ANNOUNCEMENT}|\\boxed)[^{_MASK}]{{0,60}}|(?<!#)####[^\w#{_MASK}]*)$", re.IGNORECASE
)
_ALONE = re.compile(r"[*_\"'`)\]]*\s*(?:$|[.,;:!(—–]|-\s|because\b)")
# A colon at the end of a line leads on to the next.
_SENTENCE_END = re.compile(r"[.!?][*_\"')]*\s+|(?<![:\s])[^\S\n]*\n\s*|[。！？]")
_CLAUSE_END = re.compile(
    r"[,;()—，；]|\s[-–]\s|\b(?:but|so|because|since|and|therefore|thus|hence|making|leaving)\b",
    re.IGNORECASE,
)
_IDIOMS = _words(
    *(r"(?:no|without(?: a| any)?) (?:doubt|question)", "not only", "not just"),
    r"(?<=\w )(?-i:Maybe)",  # In a title.
    r"(?<!\bit )(?:is|are|seems) (?:unsure|not sure)",  # Somebody else is.
)
_QUOTED = re.compile(rf'"[^"{_MASK}\n]*"|“[^”{_MASK}\n]*”')
_NEGATION = re.compile(
    _words(
        *("not", r"\w+n't", "isnt", "cannot", "never", "neither", "nor", "no", "hardly", "scarcely"),
        *("nothing", "lacks?", "unlikely", "(?:many|some|people) (?:think|believe|say)"),
        *("instead of", "far from", "except", "doubt", r"(?:wrong|incorrect|false|untrue) (?:that|to)"),
        *("nicht", r"keine?[nmrs]?", "pas", "não", "non", "niet", "не", "нет"),
    ).pattern
    + "|不是|并非|没有|不$",
    re.IGNORECASE,
)
_JUST_DENIED = re.compile(r"\b(?:than|anything but|unlike)\W+(?:(?:a|an|the)\s+)?$", re.IGNORECASE)
_COPULA = re.compile(r"\b(?:is|are|was|were|equals|will be|would be)\b|[=:]", re.IGNORECASE)
_OPINION = _words(
    *("think", "believe", "say", "call", "true", "case", "mean", "agree", "doubt", "seem", "suggest"),
    *("wrong", "incorrect", "false", "untrue", "way"),
)
_DISOWNED = re.compile(
    r"[*_\"'`$\s]*(?:(?:is|was|would)(?:n't| not| never)|can(?:not|'t) be|:\W*(?:no|false)(?=\W*$)"
    r"|(?:is|was|would be) (?:the |an? )?(?:wrong|incorrect))\b",
    re.IGNORECASE,
)
_HEDGE = _words(
    *("maybe", "perhaps", "possibly", "might", "(?:may|could)(?: well| also)? be", "whether"),
    *(rf"either(?=\W*{_MASK})", "(?:I|I.d|would|my|a|wild|best) guess(?:ing)?"),
)
_AFTERTHOUGHT = _words(r"(?:maybe|perhaps|possibly|guess(?:ing)?|be (?:wrong|mistaken)|I might)(?=\W*$)")
_IGNORANCE = _words(
    *(r"(?:not|n't be)(?: \w+)? (?:sure|certain)", "unsure", "no idea"),
    "(?:hard|impossible) to (?:say|tell)",
    *(r"(?:do not|don't) know", r"(?:cannot|can't|can not) (?:tell|say|decide|be sure)", "it is unclear"),
)
_MARKS = r"[\s*_\"'`$()]*"
_OR = re.compile(
    rf"{_MARKS}(?:[^\W\d]+\s*){{0,2}},?{_MARKS}\b(?:or|vs\.?|versus)\b(?:\W+[^\W\d]+){{0,2}}\W*", re.I
)
_LIST = re.compile(rf"{_MARKS}(?:[,/&|–-]|,?\s*and\b){_MARKS}", re.IGNORECASE)
_CONTEXT = 300  # Characters on each side, so that an endless sentence takes linear time.


def weigh(text: str, mentions: Sequence[Mention]) -> list[Mention]:
    """Set the stance of each of `mentions`, which are in order and do not overlap."""
    characters = list(text.replace("’", "'"))
    for mention in mentions:
        characters[mention.start : mention.end] = _MASK * (mention.end - mention.start)
    masked = "".join(characters)
    for pattern in (_IDIOMS, _QUOTED):
        masked = pattern.sub(lambda match: "_" * len(match[0]), masked)
    bounds = [0, *(match.end() for match in _SENTENCE_END.finditer(masked)), len(masked) + 1]
    last_doubt = max((match.start() for match in _IGNORANCE.finditer(masked)), default=-1)
    for mention in mentions:
        mention.sentence = bisect.bisect_right(bounds, mention.start) - 1
        first, last = bounds[mention.sentence], bounds[mention.sentence + 1]
        mention.before = masked[max(first, mention.start - _CONTEXT) : mention.start]
        mention.after = masked[mention.end : min(last, mention.end + _CONTEXT)]
        if last_doubt >= first or _is_hedged(mention):
            mention.stance = Stance.HEDGED
        elif _is_denied(mention):
            mention.stance = Stance.DENIED
    for left, right in itertools.pairwise(mentions):
        between = masked[left.end : right.start]
        if left.value != right.value and len(between) < 60:
            stance = Stance.HEDGED if _OR.fullmatch(between) else _LIST.fullmatch(between) and Stance.LISTED
            if between == " to " and not re.search(r"(?i)\bfrom\W*$", left.before):
                stance = Stance.LISTED
            for mention in (left, right):
                if stance and mention.stance is Stance.ASSERTED and right.stance is not Stance.DENIED:
                    mention.stance = stance
    return list(mentions)


def _is_hedged(mention: Mention) -> bool:
    """A hedge in a later clause, such as a reason, leaves the answer standing."""
    clause = _CLAUSE_END.split(re.split(r"\bas\b", mention.after)[0])[0]
    is_question = re.search(r"[?？]\W*$", mention.after)
    is_hedged = _HEDGE.search(mention.before + _MASK + clause) or _AFTERTHOUGHT.search(mention.after)
    return bool(is_question or is_hedged)


def _is_denied(mention: Mention) -> bool:
    if _DISOWNED.match(mention.after) or _JUST_DENIED.search(mention.before):
        return True
    clause = _CLAUSE_END.split(mention.before)[-1]
    # "Those who did not pass are 12" asserts 12, and "I do not think they are 12" does not.
    return any(
        not _COPULA.search(clause, negation.end()) or _OPINION.search(clause, negation.start())
        for negation in _NEGATION.finditer(clause)
    )


def stands(chosen: Mention, mentions: Sequence[Mention]) -> bool:
    """Whether `chosen` is asserted, and is neither taken back nor doubted afterwards."""
    return chosen.stance is Stance.ASSERTED and not any(
        other.stance is (Stance.DENIED if other.value == chosen.value else Stance.HEDGED)
        for other in mentions
        if other.start > chosen.start
    )
