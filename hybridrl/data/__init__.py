"""From files and hub data sets to tokenised prompts, mixed and in order."""

from hybridrl.data.files import read_rows
from hybridrl.data.layouts import understand
from hybridrl.data.loading import Prompts, load_prompts
from hybridrl.data.row import Row
from hybridrl.data.sources import check_files, store_rows, understand_sources
from hybridrl.data.stream import PromptStream

__all__ = [
    "PromptStream",
    "Prompts",
    "Row",
    "check_files",
    "load_prompts",
    "read_rows",
    "store_rows",
    "understand",
    "understand_sources",
]
