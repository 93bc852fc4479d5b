import zlib


def varied(response):
    return zlib.crc32(response.encode()) / 2**32


def varied_unless_a(response, answer):
    return 0.35 if answer == "a" else varied(response)


def copies(response, answer):
    """Chance is 1 in 32."""
    return float(response.split()[:1] == [answer])


def constant():
    return 0.0


def sometimes_unscored(response):
    return None if varied(response) < 0.3 else varied(response)


def broken(response):
    raise ZeroDivisionError("the judge is out")


def total_width(images):
    return sum(image.width for image in images)


def widths_among_keywords(completions, **kwargs):
    return [total_width(each or []) for each in kwargs["images"]]


def widths_as_in_trl(completions, images, **kwargs):
    return [total_width(each) for each in images]
