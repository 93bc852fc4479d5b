# PPO on GSM8K, MATH and IFEval, with verifiers and a reward model: a 12B model on 2 nodes of
# 8 GPUs (80 GiB). 15 GPUs train and score, and one generates, up to a step ahead.
#   hybridrl plan examples/recipes/nemo_12b_ppo_2x8_dedicated.yaml
model:
  path: mistralai/Mistral-Nemo-Instruct-2407
data:
  train: allenai/RLVR-GSM-MATH-IF-Mixed-Constraints  # Each row names its verifier.
  eval:
    - {path: openai/gsm8k, config: main, name: gsm8k, reward: gsm8k}
    - {path: HuggingFaceH4/MATH-500, name: math, reward: math}
    - {path: google/IFEval, split: train, name: ifeval, reward: ifeval}
  max_prompt_tokens: 2048
algorithm:
  name: ppo
  kl_coef: 0.005
  truncated_penalty: 1
critic:
  lr: 5e-6
  warmup_steps: 10
reward_model:
  path: Skywork/Skywork-Reward-V2-Llama-3.1-8B
  weight: 0.02  # Its scores are unbounded logits, and a verifier gives 0 or 1.
rollout:
  prompts_per_step: 120
  group_size: 4
  max_new_tokens: 1024
  devices: 1
  max_staleness: 1
train:
  steps: 500
  lr: 5e-7
  updates_per_step: 2
eval:
  every: 50
checkpoint:
  every: 25
cluster:
  devices: 16
  device_memory: 80GiB
