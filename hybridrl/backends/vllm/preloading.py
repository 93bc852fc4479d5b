"""Importing this module imports vLLM for a CPU, in the server that generators are forked from."""

import importlib
import os

from hybridrl.backends.vllm.arguments import environment

os.environ.update(environment("cpu"))
importlib.import_module("vllm.v1.engine.llm_engine")
importlib.import_module("vllm.v1.worker.cpu_worker")
importlib.import_module("vllm.model_executor.layers.quantization.online.base")
