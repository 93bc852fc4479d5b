"""Verifiers of a final answer that is one exact number."""

import re
from fractions import Fraction
from typing import Any

from hybridrl.cells import answer_in
from hybridrl.rewards.claims import final_answers
from hybridrl.rewards.score import NO_ANSWER, RIGHT, WRONG, Outcome

SCALES = {"hundred": 100, "thousand": 1000, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_MOST_REPEATS = 3
_LONGEST_NUMBER = 100

_PLAIN_SPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in [
        (r"[\u2212\u2013]", "-"),
        (r"(?<=\d)(?:\{,\}|,\\! ?|\\[, ]|[\u2009\u202f\xa0])(?=\d{3}(?!\d))", ","),
        (r"\\[dt]?frac\s*(?:\{\s*(-?\d+)\s*\}|(\d))\s*(?:\{\s*(\d+)\s*\}|(\d))", r" \1\2/\3\4"),
        (r"\^\s*\{?\\circ\}?|°|\\?%", " units"),
        (r"(?<=[a-z}])\^\{?[23]\}?", ""),
        (r"\\(?:text\w*|math(?:rm|bf)|mbox)\s*\{([^{}]*)\}", r" \1"),
        (r"\\[,;:! ]|~", " "),
        (r"\\(?:times|cdot)|(?<=\d) ?\* ?(?=\d)", " x "),
        (r"\\[$()\[\]]|[$€£¥₹*`]|__|\bUSD\b", ""),
        (r"^\s*\{(.*)\}\s*$", r"\1"),
    ]
]
_NUMBER = re.compile(
    r"\s*(?P<sign>[-+]?)\s*(?:(?:(?P<whole>\d+) +)?(?P<over>\d+) ?/ ?(?P<under>\d+)"
    r"|(?P<decimal>(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
    rf"(?P<power>[eE][-+]?\d{{1,3}})?)(?!\d)(?: *(?P<scale>{'|'.join(SCALES)})\b)?"
)
_WORKING = re.compile(r"\s*(?:[A-Za-z]\w*\s*=|[-+x/()\d.,\s\xd7\xf7]*[\d)]\s*=)+")
_UNIT = re.compile(r"(?: *(?:[^\W\d_]|/)+[²³]?){0,4}+[\s.!,]*")
_LINKS = "for|in|of|per|over|after|from|with|since|because|as|on|at|when|if|across|among|each"
_MORE_MATHS = re.compile(
    # An operator, a second number ("3 hours and 20 minutes", "16 to 18"), or words that change it.
    rf"\s*(?!<\|)[\\^=+<>?π√½¼¾⅓⅔²³_]|[.:!(]\S*\d|[kKMx]\b"
    r"|[\s,;&|/\xd7-]*\(?[-+]?\.?\d+(?!\d| [a-z])"
    rf"|\s*(?:(?!(?:{_LINKS})\b)[a-zA-Z]+)?[\s,;/\xd7-]*(?:and |to )?-?\d"
    r"| +(?:pi|squared|cubed|factorial|dozen|and a half|halves|thirds?|fourths|fifths)\b"
)


def gsm8k(response: str, answer: Any) -> Outcome:
    """1 if the response commits to one number, and that is exactly the answer."""
    expected = expected_number(answer)
    if expected is None:
        raise ValueError(f"The row's answer, {answer!r:.60}, is not a number.")
    numbers = set(final_answers(response, read_number))
    if len(numbers) != 1:
        return NO_ANSWER
    return RIGHT if expected in numbers else WRONG


def final_answer(response: str) -> Outcome:
    """1 if the response commits to one number, right or wrong, without saying it over and over."""
    numbers = final_answers(response, read_number)
    return RIGHT if len(set(numbers)) == 1 and len(numbers) <= _MOST_REPEATS else NO_ANSWER


def expected_number(answer: Any, plain: bool = False) -> Fraction | None:
    """The number in a row's answer, which may be a worked solution. `plain` allows no unit."""
    text = answer_in(str(answer))
    if plain and re.search(r"[^\d\s.,$/eE+-]", text):
        return None
    return read_number(text.strip(), whole=True)


def read_number(text: str, whole: bool) -> Fraction | None:
    """The number with which `text` starts, if nothing after it changes its meaning."""
    for pattern, plain in _PLAIN_SPELLINGS:
        text = pattern.sub(plain, text)
    if working := _WORKING.match(text):
        text = text[working.end() :]
    number = _NUMBER.match(text)
    if number is None or len(number[0]) > _LONGEST_NUMBER:
        return None
    rest = text[number.end() :]
    if _MORE_MATHS.match(rest) or (whole and not _UNIT.fullmatch(rest)):
        return None
    if number["decimal"]:
        value = Fraction(number["decimal"].replace(",", "") + (number["power"] or ""))
    elif int(number["under"]):
        value = int(number["whole"] or 0) + Fraction(int(number["over"]), int(number["under"]))
    else:
        return None
    return value * SCALES.get(number["scale"], 1) * (-1 if number["sign"] == "-" else 1)
