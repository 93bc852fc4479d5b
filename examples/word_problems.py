"""Arithmetic word problems, made up on the spot, for when no data set is at hand.

python examples/word_problems.py COUNT [OPERATIONS] [SEED] > problems.jsonl
"""

import json
import random
import sys

NAMES = ["Ava", "Ben", "Cleo", "Dev", "Elif", "Finn", "Gita", "Hugo", "Ines", "Jun", "Kofi", "Lena"]
THINGS = ["apples", "books", "cards", "coins", "eggs", "marbles", "pens", "shells", "stamps"]
GAINS = ["buys {} more", "finds {} more", "gets {} more from a friend", "wins {} more"]
LOSSES = ["gives away {}", "loses {}", "sells {}", "gives {} to a friend"]


def word_problems(count: int, operations: int = 1, seed: int = 0) -> list[dict[str, str]]:
    """Different problems, each of which takes `operations` additions and subtractions."""
    draw = random.Random(seed)
    problems: dict[str, dict[str, str]] = {}
    while len(problems) < count:
        name, things, total = draw.choice(NAMES), draw.choice(THINGS), draw.randint(5, 20)
        story, arithmetic = [f"{name} has {total} {things}."], str(total)
        for number in range(operations):
            gains = total < 3 or draw.random() < 0.5
            change = draw.randint(2, 9 if gains else min(9, total - 1))
            total += change if gains else -change
            arithmetic += f" {'+' if gains else '-'} {change}"
            action = draw.choice(GAINS if gains else LOSSES).format(change)
            story.append(f"{'Then ' if number else ''}{name} {action}.")
        question = " ".join([*story, f"How many {things} does {name} have now?"])
        problems[question] = {"question": question, "answer": str(total), "arithmetic": arithmetic}
    return list(problems.values())


if __name__ == "__main__":
    for problem in word_problems(*map(int, sys.argv[1:])):
        print(json.dumps(problem))
