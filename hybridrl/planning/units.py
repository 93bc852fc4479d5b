"""Sizes, for sums and for people."""

MIB = 2**20
GIB = 2**30


def ceil_div(count: int, parts: int) -> int:
    return -(-count // parts)


def size_text(size: int) -> str:
    for unit, name, digits in ((2**40, "TiB", 2), (GIB, "GiB", 1), (MIB, "MiB", 0)):
        if size >= unit:
            return f"{size / unit:.{digits}f} {name}"
    return f"{ceil_div(size, 1024)} KiB"
