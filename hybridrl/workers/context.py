"""What every worker is told about the run."""

from dataclasses import dataclass

from hybridrl.core.resolved import ResolvedConfig
from hybridrl.core.sampling import SamplingParams


@dataclass(frozen=True)
class Context:
    """Hand it on to `ModelWorker`. Its fields are not public."""

    choices: ResolvedConfig
    sampling: SamplingParams
    seed: int
    share_prompts: bool
    compile: bool
    trust_remote_code: bool
    timeout_s: float
    routing_replay: bool = False
    masks_placeholders: bool = False
