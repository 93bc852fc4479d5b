# DAPO on competition maths: a 7B base model on 2 nodes of 8 GPUs (80 GiB), colocated.
# Each node holds one pipeline stage, with tensor parallel 2 and FSDP inside it.
#   hybridrl plan examples/recipes/qwen_7b_dapo_2x8.yaml
model:
  path: Qwen/Qwen2.5-7B
data:
  train: {path: open-r1/DAPO-Math-17k-Processed, config: en}
  eval:
    - {path: HuggingFaceH4/aime_2024, split: train, name: aime24}
    - {path: HuggingFaceH4/MATH-500, name: math}
  prompt_template: "{prompt}\n\nReason step by step, and put the final answer in \\boxed{}."
  max_prompt_tokens: 1024
reward: math
algorithm:
  name: dapo
rollout:
  prompts_per_step: 256
  group_size: 16
  max_new_tokens: 8192
  stop_tokens: <|im_end|>  # The template ends a turn with it, but the base model does not declare it.
train:
  steps: 400
  lr: 1e-6
  warmup_steps: 10
  updates_per_step: 8
  tensor_parallel: 2
  pipeline_parallel: 2
eval:
  every: 20
  samples: 8
checkpoint:
  every: 10
cluster:
  devices: 16
  device_memory: 80GiB
