# GRPO on Geometry3K's diagrams: Qwen3-VL-8B with a frozen tower, on one node of 8 GPUs of 80 GiB.
#   hybridrl plan examples/recipes/qwen3_vl_geometry3k_1x8.yaml
model:
  path: Qwen/Qwen3-VL-8B-Instruct
  tower: frozen
data:
  train: hiyouga/geometry3k
  eval: {path: hiyouga/geometry3k, split: test}
  prompt_template: "{prompt}\nReason step by step, and put the final answer in \\boxed{}."
  max_image_pixels: 786432  # 768 tokens.
  max_prompt_tokens: 1024
reward: math
rollout:
  prompts_per_step: 256
  group_size: 8
  max_new_tokens: 2048
train:
  steps: 120
  lr: 1e-6
  updates_per_step: 2
eval:
  every: 10
cluster:
  devices: 8
  device_memory: 80GiB
