"""Rewards that steer a run."""

import time


def starts_with_a(response, wanted=True):
    return float((response.split()[:1] == ["a"]) == wanted)


def brief(response):
    return float(not response)


def unreliable(answer):
    time.sleep(60 * (answer == "a"))
    return 1 / (answer != "b")
