"""A step whose rollout log died with a trainer must not become permanent."""

import pytest

from hybridrl.core.config.recipe import RunSettings
from hybridrl.core.errors import RunError, WorkerLostError
from hybridrl.outputs.run_dir import RunFolder


def test_no_checkpoint_is_committed_after_rollouts_were_lost(tmp_path):
    def dying():
        yield b"{}\n"
        raise WorkerLostError("Tokens were lost.")

    folder = RunFolder(tmp_path, RunSettings(), 0, lambda _: None)
    folder.log_step({"step": 1}, ["{}\n"])
    folder.flusher()()
    folder.log_step({"step": 2}, dying())
    with pytest.raises(RunError, match="step 2's rollouts were not logged"):
        folder.flusher()()
    folder.close()
    assert [path.name for path in (tmp_path / "rollouts").iterdir()] == ["000001.jsonl"]
