"""Streaming tensors from a trainer rank to the engine worker on its device."""
