# GRPO on GSM8K: a 1.5B model under LoRA, on one T4 (16 GiB).
#   hybridrl plan examples/recipes/lora_t4.yaml
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
  dtype: float16  # A T4 has no bfloat16.
  lora_rank: 16
data:
  train: {path: openai/gsm8k, config: main}
  max_prompt_tokens: 256
reward: gsm8k
rollout:
  prompts_per_step: 8
  group_size: 8
  max_new_tokens: 384
train:
  steps: 200
  lr: 1e-5
cluster:
  devices: 1
  device_memory: 16GiB
