# Asynchronous GRPO in AReaL's shape: a 30B mixture of experts on 4 nodes of 8 GPUs (80 GiB).
# Megatron trains on two nodes, and four SGLang replicas generate on two, up to two steps ahead.
# It needs the extras megatron and sglang. ../clusters/slurm_roles.sbatch submits it.
#   hybridrl plan examples/recipes/qwen3_30b_megatron_sglang_4x8.yaml
model:
  path: Qwen/Qwen3-30B-A3B
data:
  train: {path: open-r1/DAPO-Math-17k-Processed, config: en}
  eval: {path: HuggingFaceH4/aime_2024, split: train, name: aime24}
  prompt_template: "{prompt}\n\nReason step by step, and put the final answer in \\boxed{}."
  max_prompt_tokens: 1024
reward: math
rollout:
  engine: sglang
  prompts_per_step: 64
  group_size: 8
  max_new_tokens: 16384
  devices: 16
  tensor_parallel: 4
  max_staleness: 2
train:
  backend: megatron
  steps: 400
  lr: 1e-6
  warmup_steps: 10
  pipeline_parallel: 2  # Only a stage's output crosses between the two nodes.
  tensor_parallel: 2
  expert_parallel: 8
eval:
  every: 25
  samples: 8
checkpoint:
  every: 10
cluster:
  devices: 32
  device_memory: 80GiB
