"""Real records, and the faults that tests and benchmarks plant in them."""

import json
import re
import string


def real(data, name):
    """Pairs of a prompt and a reply."""
    if name == "gsm8k":
        records = map(json.loads, (data / "gsm8k_train.jsonl").read_bytes().splitlines())
        return [(x["question"], x["answer"]) for x in records]
    if name == "dolly":
        records = json.loads((data / "dolly_train.json").read_bytes())
        return [(f"{x['instruction']}\n\n{x['context']}".strip(), x["response"]) for x in records]
    if name == "chats":
        chats = [x["messages"] for x in json.loads((data / "chat_messages.json").read_bytes())]
        return [(chat[0]["content"], chat[1]["content"]) for chat in chats]
    lines = (data / "amazon_cells_labelled.txt").read_text("cp1252").splitlines()
    return [(text.strip('"'), ["negative", "positive"][int(x)]) for text, x in (y.split("\t") for y in lines)]


def distinct(pairs):
    """Without the copies that the data has of its own, as far as their letters show."""
    return list({re.sub(r"\W", "", pair[0].lower()): pair for pair in pairs}.values())


def shouted(text, chance):
    return "  ".join(text.upper().split())


def unpunctuated(text, chance):
    return text.lower().translate(dict.fromkeys(map(ord, string.punctuation)))


def _some_words(text, chance, one_in, change, least=4):
    words = text.split(" ")
    places = [at for at, word in enumerate(words) if re.fullmatch(rf"[^\W\d]{{{least},}}", word)]
    for at in chance.sample(places, min(len(places), max(1, len(words) // one_in))):
        words[at] = change(words[at])
    return " ".join(words)


def mistyped(text, chance):
    """Two letters change places in one word of ten, and in at least one."""

    def swap(word):
        at = chance.randrange(len(word) - 1)
        return word[:at] + word[at + 1] + word[at] + word[at + 2 :]

    return _some_words(text, chance, 10, swap)


def shortened(text, chance):
    """Without one word in 15, if it has eight."""
    return _some_words(text, chance, 15, lambda word: "", 2) if len(text.split()) >= 8 else text + " "


def reworded(text, chance):
    """With another word for one in 20, if it has twelve."""
    others = ["really", "certain", "thing", "also", "usual"]
    is_long = len(text.split()) >= 12
    return _some_words(text, chance, 20, lambda word: chance.choice(others)) if is_long else text.title()


def padded(text, chance):
    return f"Hello! {text} Thanks." if len(text) >= 60 else text + "!!"


RETYPINGS = [shouted, unpunctuated, mistyped, shortened, reworded, padded]


def retyped(pair, chance, how=None):
    how = how or chance.choice(RETYPINGS)
    return how(pair[0], chance), how(pair[1], chance) if len(pair[1]) > 20 else pair[1]


def swapped(pairs, share, chance):
    """The pairs, of which that share has another's reply, and the numbers of those."""
    chosen, pairs = chance.sample(range(len(pairs)), round(share * len(pairs))), list(pairs)
    for at, reply in zip(chosen, [pairs[at][1] for at in chosen[1:] + chosen[:1]], strict=True):
        pairs[at] = pairs[at][0], reply
    return pairs, set(chosen)
