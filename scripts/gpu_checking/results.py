"""The one file of results. It is whole at every moment, and keeps earlier invocations' stages."""

import json
from pathlib import Path
from typing import Any

from gpu_checking import Refusal

Record = dict[str, Any]


class Results:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / "gpu_check.json"
        self.stages: dict[str, Record] = {}
        if self.path.exists():
            try:
                self.stages = dict(json.loads(self.path.read_text())["stages"])
            except (ValueError, KeyError, TypeError):
                raise Refusal(f"{self.path} holds no results. Delete it.") from None

    def write(self, stage: str, record: Record) -> None:
        self.stages[stage] = record
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps({"stages": self.stages}, indent=1) + "\n")
        partial.replace(self.path)
