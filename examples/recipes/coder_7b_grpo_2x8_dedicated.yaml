# GRPO on Python problems with unit tests: a 7B model on 2 nodes of 8 GPUs (80 GiB).
# One node trains, and the other generates with two vLLM replicas, up to a step ahead.
#   hybridrl plan examples/recipes/coder_7b_grpo_2x8_dedicated.yaml
model:
  path: Qwen/Qwen2.5-Coder-7B-Instruct
data:
  train: {path: TIGER-Lab/AceCode-87K, columns: {tests: test_cases}}
  eval: {path: openai/openai_humaneval, name: humaneval}
  system_prompt: Answer with one Python code block that holds the whole solution.
  max_prompt_tokens: 1024
reward: code
scoring:
  processes: 48  # On each node. Every test runs in a sandbox of its own.
rollout:
  prompts_per_step: 256
  group_size: 8
  max_new_tokens: 2048
  devices: 8
  tensor_parallel: 4
  max_staleness: 1
train:
  steps: 300
  lr: 1e-6
  updates_per_step: 2
eval:
  every: 20
checkpoint:
  every: 20
cluster:
  devices: 16
  device_memory: 80GiB
