"""An interpreter that stages can run in, and what it has."""

import functools
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_checking import ROOT, Refusal
from gpu_checking.stages import STAGES, Stage

_PROBE = """
import contextlib, json, platform, sys
from importlib import metadata

found = {"python": platform.python_version(), "releases": {}, "gpus": []}
if sys.argv[1] == "cpu":
    sys.path.append(f"{sys.prefix}/sglang-cpu")
for name in sys.argv[2:]:
    with contextlib.suppress(metadata.PackageNotFoundError):
        found["releases"][name] = metadata.version(name)
if sys.argv[1] == "gpu" and "torch" in found["releases"]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    found["gpus"] = [torch.cuda.get_device_name(index) for index in range(count)]
print(json.dumps(found))
"""
_PROBED = tuple(dict.fromkeys(("pytest", *(name for each in STAGES for name in each.packages))))
_EXTRAS = {"sglang": "sglang", "megatron-core": "megatron"}


@dataclass(frozen=True)
class Environment:
    python: str
    rehearsal: bool
    sites: tuple[Path, ...] = ()
    """The unpacked packages, which come before the interpreter's own."""
    compiled: Path | None = None
    """Where `torch.compile` keeps its work between stages. Without it, each starts cold."""

    def variables(self) -> dict[str, str]:
        """Return the variables under which the checkout's code is the one that runs."""
        inherited = None if self.sites else os.environ.get("PYTHONPATH")
        as_on_a_gpu = Path(__file__).with_name("rehearsal") if self.rehearsal else None
        paths = ROOT, ROOT / "scripts", as_on_a_gpu, *self.sites, inherited
        variables = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(str(each) for each in paths if each),
            "PYTHONUNBUFFERED": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # Or every process would compile the libraries anew.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_ADDOPTS": "",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        if self.rehearsal:  # Threads that spin while they wait make a busy machine crawl.
            variables |= {"CUDA_VISIBLE_DEVICES": "", "OMP_WAIT_POLICY": "PASSIVE"}
        if self.sites:  # No pack has FlashInfer. Its sampler gives no log-probabilities anyway.
            variables["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
        if self.compiled:
            variables["TORCHINDUCTOR_CACHE_DIR"] = str(self.compiled)
        return variables

    @functools.cached_property
    def facts(self) -> dict[str, Any]:
        """Ask the interpreter for its version, the main packages' releases, and its GPUs."""
        command = [self.python, "-c", _PROBE, "cpu" if self.rehearsal else "gpu", *_PROBED]
        mend = "Mend it, or name another interpreter with --python."
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, env=self.variables(), timeout=180
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            reason = getattr(error, "strerror", "no answer in 3 minutes")
            raise Refusal(f"{self.python} does not run ({reason}). {mend}") from None
        if done.returncode:
            raise Refusal(f"{done.stderr.strip()[-1500:]}\n{self.python} failed. {mend}")
        found = json.loads(done.stdout.splitlines()[-1])
        return {"rehearsal": self.rehearsal, "packed": bool(self.sites), **found}

    def lack(self, stage: Stage) -> str | None:
        """Say what the stage needs that is absent here, and how to get it."""
        releases, gpus = self.facts["releases"], len(self.facts["gpus"])
        if "torch" in releases and not self.rehearsal and gpus < stage.gpus:
            if gpus:
                return f"It needs {stage.gpus} GPUs, and there is {gpus}."
            return "PyTorch sees no GPU. Check nvidia-smi, or rehearse with --cpu."
        if missing := [name for name in ("pytest", *stage.packages) if name not in releases]:
            packable = not (self.sites or {"vllm", "torch", "pytest"} & set(missing))
            other = ", or name a packed folder" if packable else ""
            if extras := [_EXTRAS[name] for name in missing if name in _EXTRAS]:
                other = f" with HYBRIDRL_EXTRAS=dev,{','.join(extras)}"
            return f"It needs {', '.join(missing)}. Run scripts/setup{other}."
        return None
