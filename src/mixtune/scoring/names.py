"""Find the class or the short answer that an output gives."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence

from mixtune.scoring import claims, numbers
from mixtune.scoring.claims import Mention, Stance

_GAP = r"[\s_\-–,.'’:]"
_ARTICLE = re.compile(r"(?i)^(?:the|an?)\s+(?=\S)")
# "No" before a noun, "A" before one and "I" before a verb are words of the sentence.
_ONLY_A_WORD = re.compile(
    r"(?<!(?i:option|choice) )(?:[Nn][Oo]|A|I) (?!(?i:it|i|he|she|they|we|you|the|this|that|there|is|was"
    r"|or|and|as|not|because|since|based|seems|appears|given|due|according|for|which|would|but|while"
    r")\b)[a-z0-9]"
)
_ALSO_WORDS = ("WHO", "US", "IT", "AM", "AS", "IN", "OR")  # Acronyms that count only in capitals.
_OTHER_PLACE = re.compile(r"\b(?:North|South|East|West|New) $")
_MONTH_FIRST = re.compile(
    r"(?i)\b((?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*) ([0-9]{1,2})(?:st|nd|rd|th)?\b,?"
)
_CODE = re.compile(r"^(?:SELECT|INSERT|UPDATE|DELETE)\b|[=*{}|<>]|\w\(| --?[a-z]")


def normalise(text: str) -> str:
    """Equal for answers that differ only in case, spacing, enclosing marks or the writing of a number."""
    if (number := numbers.plain(text)) and "/" not in number.text:
        return str(number.exact)
    text = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    return text.lstrip("\"'`*$ ").rstrip("\"'`*.!,。 ") or text


def _without_accents(text: str) -> str:
    """Strip accents, and put each date's day before its month."""
    text = re.sub("(?<=[A-Za-z])[\u0300-\u036f]+", "", unicodedata.normalize("NFKD", text))
    return _MONTH_FIRST.sub(r"\2 \1", text)


def _pattern(names: Iterable[str]) -> re.Pattern[str]:
    """Finds names as whole words, the longest first, so that "very good" is not also "good"."""
    forms = []
    for name in sorted(names, key=len, reverse=True):
        bare = name.strip().rstrip(".") or name
        words = re.split(rf"(?<=[^\W\d]){_GAP}+(?=\w)|(?<=\d)[\s,]+(?=[^\W\d])", bare)
        form = f"{_GAP}{{0,3}}".join(re.sub(r",?\\ ", r",?\\s+", re.escape(word)) for word in words)
        # The class "A" is not the word "a".
        if len(name) == 1 and name.isupper():
            form = rf"(?<!°)(?:{form}|(?:(?<=\()|(?<=: )|(?<=\bis )){form.lower()}(?![ \t]*\w))"
        elif len(name) > 1 and name not in _ALSO_WORDS:
            form = f"(?i:{form})"
        # "1" is not in "1.5" or "-1". Scripts without spaces have no word boundaries to ask for.
        spaced = max(name) < "\u0e00"
        forms.append(rf"(?<![^\W_])(?<!-)(?<!\d[.,]){form}(?![^\W_]|[.,]\d|['’][mtdl])" if spaced else form)
    return re.compile("|".join(forms))


def _squashed(name: str) -> str:
    return re.sub(rf"(?<=[^\W\d]){_GAP}+|[\s,]", "", name.casefold())


def _matches(pattern: re.Pattern[str], text: str) -> Iterable[re.Match[str]]:
    for match in pattern.finditer(text):
        if len(match[0]) > 2 or not _ONLY_A_WORD.match(text, match.start()):
            yield match


class Classes:
    def __init__(self, names: Sequence[str]) -> None:
        self._exact = {normalise(name): name for name in names}
        self.names = list(self._exact.values())
        self._by_letters = {_squashed(name): name for name in self.names}
        self._pattern = _pattern(self.names)

    def get(self, text: str) -> str | None:
        """The class that `text` is, and nothing more."""
        return self._exact.get(normalise(text))

    def _mentions(self, text: str) -> list[Mention]:
        return [
            Mention(*match.span(), self.get(match[0]) or self._by_letters.get(_squashed(match[0])))
            for match in _matches(self._pattern, text)
        ]

    def read(self, output: str, prompt: str = "") -> str | None:
        if whole := self.get(output):
            return whole
        mentions = claims.weigh(output, self._mentions(output))
        kept = [m for m in mentions if m.stance is not Stance.DENIED]
        if len({m.value for m in kept}) > 1:
            asked = {m.value for m in self._mentions(prompt)}
            kept = (
                [m for m in kept if m.is_announced][-1:]
                or [m for m in kept[:1] if m.stands_first]
                or [m for m in kept if m.value not in asked]
            )
        if len({m.value for m in kept}) != 1:
            return None
        return next((str(m.value) for m in kept if m.value and claims.stands(m, mentions)), None)


@functools.lru_cache(maxsize=64)
def _accepted_pattern(accepted: tuple[str, ...]) -> re.Pattern[str]:
    return _pattern({_ARTICLE.sub("", _without_accents(name)) for name in accepted})


def gives(output: str, accepted: Sequence[str]) -> bool | None:
    """Whether `output` gives one of these short answers. None if it names one but denies or hedges it."""
    text = _without_accents(output)
    pattern = _accepted_pattern(tuple(accepted))
    matches = [Mention(*match.span(), True) for match in _matches(pattern, text) if not _is_part(match)]
    if not (mentions := claims.weigh(text, matches)):
        return False
    announced = [match.end() for match in re.finditer(claims.ANNOUNCEMENT, text, re.IGNORECASE)]
    if announced and not any(m.is_announced or m.stands_first for m in mentions):
        return mentions[-1].start > announced[-1] and claims.stands(mentions[-1], mentions)
    standing = (m for m in mentions if claims.stands(m, mentions) and not _is_one_of_several(m))
    return any(standing) or None


def _is_part(match: re.Match[str]) -> bool:
    """Whether the match is part of another place's name, or of a longer command."""
    before, after = match.string[max(0, match.start() - 8) : match.start()], match.string[match.end() :]
    goes_on = re.match(r" +[^\s`]", after) if _CODE.search(match[0]) else re.match(r" --?[a-z]", after)
    return bool(goes_on or _OTHER_PLACE.search(before))


def _is_one_of_several(mention: Mention) -> bool:
    """Whether it is one item of a list, judging by the sentence's form. "Paris, France" is one answer."""
    after_or = re.search(r"\bor\W+(?:(?:in|the|an?)\s+)*$", mention.before)
    beside_or = after_or or re.match(r"\W*(?:or\b|/)", mention.after)
    items = re.split(r",\s*(?:and\s|or\s)?|\s(?:and|or)\s|;", f"{mention.before}x{mention.after}")
    items = [item for item in items if not re.match(r"(?:on|in|at) ", item)]
    is_list = len(items) > 2 and all(len(item.split()) <= 3 for item in items[1:])
    # "Paris, Texas, USA" narrows down its first item.
    has_conjunction = re.search(r"\b(?:and|or)\b", mention.after)
    narrows = len(items) == 3 and "," not in mention.before and not has_conjunction
    # Both sides of the "or" may be accepted, as in "Mumbai, or Bombay".
    has_twin = re.match(r"\W*or\W+\ue000", mention.after) and not re.search(r"\bor\b.*\bor\b", mention.after)
    return bool((beside_or and not has_twin) or (is_list and not narrows))
