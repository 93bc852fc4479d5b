# GRPO on GSM8K: a 7B model under LoRA, on one GPU of 24 GiB.
#   hybridrl plan examples/recipes/lora_7b_24gib.yaml
model:
  path: Qwen/Qwen2.5-7B-Instruct
  lora_rank: 16
data:
  train: {path: openai/gsm8k, config: main}
  max_prompt_tokens: 256
reward: gsm8k
rollout:
  prompts_per_step: 16
  group_size: 8
  max_new_tokens: 512
train:
  steps: 200
  lr: 1e-5
cluster:
  devices: 1
  device_memory: 24GiB
