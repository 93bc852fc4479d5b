"""A process's own memory."""

import sys

import psutil


def memory_in_use() -> dict[str, int]:
    """Resident host memory now, and the most GPU memory in tensors since the last call."""
    usage = {"host": psutil.Process().memory_info().rss}
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        usage["device_peak"] = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
    return usage
