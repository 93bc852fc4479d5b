"""From files and hub data sets to tokenised prompts, mixed and in order."""

from hybridrl.tasks.data.loading import Prompts, load_prompts
from hybridrl.tasks.data.screening import ReplyRules
from hybridrl.tasks.data.sources import check_files, understand_sources
from hybridrl.tasks.data.stream import PromptStream

__all__ = [
    "PromptStream",
    "Prompts",
    "ReplyRules",
    "check_files",
    "load_prompts",
    "understand_sources",
]
