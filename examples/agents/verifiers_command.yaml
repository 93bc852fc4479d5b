# GRPO on GSM8K, through a verifiers environment, which also gives the reward. Make its virtual
# environment first, as verifiers_command.py says.
#   hybridrl train examples/agents/verifiers_command.yaml
model:
  path: Qwen/Qwen3-1.7B
data:
  train: {path: openai/gsm8k, config: main}
  system_prompt: Solve the problem step by step. Give the final answer as \boxed{number}.
  chat_template_args: {enable_thinking: false}
environment:
  command: [.venv-verifiers/bin/python, examples/agents/verifiers_command.py]
rollout:
  prompts_per_step: 16
  group_size: 8
  max_new_tokens: 512  # For each call.
train:
  steps: 100
  lr: 1e-6
