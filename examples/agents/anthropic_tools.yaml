# GRPO on GSM8K, through a tool loop on Anthropic's client.
#   hybridrl train examples/agents/anthropic_tools.yaml
model:
  path: Qwen/Qwen3-1.7B
data:
  train: {path: openai/gsm8k, config: main}
  chat_template_args: {enable_thinking: false}
environment:
  agent: examples/agents/anthropic_tools.py:solve
reward: gsm8k
rollout:
  prompts_per_step: 16
  group_size: 8
  max_new_tokens: 512  # For each call.
train:
  steps: 100
  lr: 1e-6
