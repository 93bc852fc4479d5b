"""A model that anyone can run: its next token is a hash of the context and the weights' version."""

import zlib

STOP_TOKEN, VOCABULARY = 2, 64


def next_token(context, version):
    """Return the token and its log-probability, which float32 holds exactly."""
    number = zlib.crc32(bytes([version % 256, *context]))
    return number % VOCABULARY, -(number >> 16) / 2**12
