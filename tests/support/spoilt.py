"""Small datasets in which a word gives the right answer away, and ways to edit a list of their suspects."""

import csv
import random
from pathlib import Path

from tests.support.tiny import WORDS

TOPICS = {"billing": "invoice refund charge", "delivery": "parcel courier late", "login": "password locked reset"}


def tickets(labels=tuple(TOPICS), count=45):
    """Each text has two words of its topic. The labels stand for the topics in order."""
    draw = random.Random(0)
    rows = []
    for number in range(count):
        topic = number % len(labels)
        words = draw.sample(list(TOPICS.values())[topic].split(), 2)
        rows.append({"text": f"{number} {' '.join(words)} {draw.choice(WORDS)}", "label": labels[topic]})
    return rows


def facts(count=40):
    """Each reply repeats the two names in its prompt."""
    return [
        {"prompt": f"Where does name{n} keep item{n}?", "completion": f"name{n} keeps item{n} at home."}
        for n in range(count)
    ]


def polite_pairs(count=60):
    return [
        {
            "prompt": f"Question {n}",
            "chosen": f"Gladly, thanks: {WORDS[n % 13]}",
            "rejected": f"Ugh, no: {WORDS[n % 7]}",
        }
        for n in range(count)
    ]


def write_csv(name, rows, **dialect):
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return name


def read_csv(name):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
