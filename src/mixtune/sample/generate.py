"""Write the sample files from model-written phrases."""

import csv
import json
import random
from pathlib import Path

WINDS = ["north", "north-east", "east", "south", "south-west", "west"]
SKIES = ["Fog until noon", "Rain in squalls", "Clear and cold", "Low cloud all day", "Haze to seaward"]
CHORES = [
    "Trimmed the wicks",
    "Polished the lens",
    "Wound the clockwork",
    "Painted the rail",
    "Carried oil up",
]
SIGHTS = [
    "two trawlers",
    "the mail boat",
    "a collier",
    "seals on the reef",
    "no sail at all",
    "a grey schooner",
]
THINGS = ["pencils", "apples", "stamps", "marbles", "tiles", "candles"]
PLACES = ["box", "shelf", "basket", "drawer"]
OPENINGS = ["", "Hello. ", "Hi, ", "Please help: ", "Quick question. ", "Good morning. "]
CLOSINGS = ["", " Thanks.", " What now?", " Please look into it.", " This is urgent."]
# The last four complaints of each team appear only in the test file.
COMPLAINTS = {
    "billing": [
        "I was charged twice this month.",
        "My invoice shows the wrong amount.",
        "I am still waiting for my refund.",
        "My card was declined at checkout.",
        "The discount was not taken off the price.",
        "There is a fee on my bill that I do not know.",
        "I need a receipt for my last payment.",
        "Why did the monthly price go up?",
        "You took the payment two times.",
        "The tax on my invoice looks too high.",
        "When will the refund reach my card?",
        "I was billed more than the listed price.",
    ],
    "delivery": [
        "My parcel has not arrived.",
        "The courier left the box at the wrong house.",
        "Tracking has not moved for a week.",
        "The package came crushed and wet.",
        "Can you ship my order sooner?",
        "The driver never rang the bell.",
        "Only one of my two boxes came.",
        "My shipment is stuck at the depot.",
        "The package is five days late.",
        "My parcel went to another street.",
        "The courier lost my box.",
        "Tracking says it came, but nothing is here.",
    ],
    "account": [
        "I forgot my password.",
        "I cannot log in any more.",
        "I want to change my username.",
        "My profile is locked.",
        "The sign-in code never reaches my phone.",
        "Please delete my profile.",
        "How do I change my login email?",
        "Someone else signed in as me.",
        "The password reset link does not work.",
        "I get logged out every minute.",
        "My username is not recognised.",
        "How do I turn on two-step sign-in?",
    ],
}


def log_entry(draw: random.Random, day: int) -> str:
    return (
        f"Day {day}. Wind {draw.choice(WINDS)}, force {draw.randint(1, 9)}. {draw.choice(SKIES)}. "
        f"{draw.choice(CHORES)}. Sighted {draw.choice(SIGHTS)}. Lamp lit at dusk."
    )


def word_problem(draw: random.Random) -> dict[str, str]:
    had, added, things = draw.randint(2, 60), draw.randint(2, 30), draw.choice(THINGS)
    return {
        "question": f"A {draw.choice(PLACES)} holds {had} {things}. We add {added}. How many are there now?",
        "answer": f"{had} + {added} = {had + added}, so there are {had + added} {things}.",
    }


def write_tickets(path: Path, draw: random.Random, complaints: slice, each: int) -> None:
    frames = [(opening, closing) for opening in OPENINGS for closing in CLOSINGS]
    tickets = [
        (opening + complaint + closing, team)
        for team, listed in COMPLAINTS.items()
        for complaint in listed[complaints]
        for opening, closing in draw.sample(frames, each)
    ]
    draw.shuffle(tickets)
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("ticket", "team"), *tickets])


def main(folder: Path) -> None:
    draw = random.Random(0)
    (folder / "logbook.txt").write_text("".join(log_entry(draw, day) + "\n" for day in range(1, 101)))
    (folder / "sums.jsonl").write_text("".join(json.dumps(word_problem(draw)) + "\n" for _ in range(70)))
    write_tickets(folder / "tickets.csv", draw, slice(8), each=8)
    write_tickets(folder / "tickets_test.csv", draw, slice(8, None), each=4)


if __name__ == "__main__":
    main(Path(__file__).parent)
