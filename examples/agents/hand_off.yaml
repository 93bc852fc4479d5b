# GRPO on GSM8K, through two agents of the OpenAI Agents SDK.
#   hybridrl train examples/agents/hand_off.yaml
model:
  path: Qwen/Qwen3-1.7B
data:
  train: {path: openai/gsm8k, config: main}
  chat_template_args: {enable_thinking: false}
environment:
  agent: examples/agents/hand_off.py:solve
reward: gsm8k
rollout:
  prompts_per_step: 16
  group_size: 8
  max_new_tokens: 512  # For each call.
train:
  steps: 100
  lr: 1e-6
