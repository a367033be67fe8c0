"""Writes the course's data: short stories from a small grammar, one on each line.

A story keeps its people and its object from the first sentence to the last, so a model that sees
further back can reach a lower loss.

    python stories.py COUNT SEED > stories.txt
"""

import random
import sys

PEOPLE = {
    **dict.fromkeys(("Ada", "Iris", "Mira", "Nora", "Vera", "Zoe"), ("she", "her")),
    **dict.fromkeys(("Ben", "Hugo", "Leo", "Max", "Omar", "Sam"), ("he", "his")),
}
COLOURS = ("red", "blue", "green", "yellow", "black", "white")
THINGS = ("hat", "key", "book", "kite", "cup", "drum", "shoe", "lamp", "coin", "box")
PLACES = ("garden", "kitchen", "forest", "market", "cellar", "library")
ANIMALS = ("cat", "dog", "fox", "goat", "crow", "mouse")

OPENINGS = (
    "{name} lost {his} {colour} {thing} in the {place}.",
    "{name} took a {colour} {thing} to the {place}.",
    "In the {place}, {name} found a {colour} {thing}.",
)
MIDDLES = (
    "A {animal} ran off with the {thing}, and {name} followed the {animal}.",
    "{He} asked a {animal} about the {thing}, but the {animal} just slept.",
    "Then {he} met a {animal} that liked {colour} things.",
)
ENDINGS = (
    "At last {name} left the {place} with the {colour} {thing}.",
    "So the {animal} kept the {thing}, and {name} went home.",
    "{name} gave the {thing} to the {animal}.",
)


def story(draw: random.Random) -> str:
    def pick(choices: tuple[str, ...]) -> str:
        # Only `random()` gives the same numbers in every version of Python.
        return choices[int(draw.random() * len(choices))]

    name = pick(tuple(PEOPLE))
    he, his = PEOPLE[name]
    words = {"name": name, "he": he, "He": he.capitalize(), "his": his}
    words |= {"colour": pick(COLOURS), "thing": pick(THINGS)}
    words |= {"place": pick(PLACES), "animal": pick(ANIMALS)}
    return " ".join(pick(forms).format(**words) for forms in (OPENINGS, MIDDLES, ENDINGS))


if __name__ == "__main__":
    count, seed = map(int, sys.argv[1:])
    draw = random.Random(seed)
    print("\n".join(story(draw) for _ in range(count)))
