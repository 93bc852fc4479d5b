# One node of 8 GPUs trains and one generates, under dstack, with no image of your own: each node
# installs this clone as it starts. The hosts need NVIDIA driver 580 or later.
# Replace YOUR_BUCKET, and run these in this folder:
#   dstack apply -f fleet.dstack.yml
#   dstack apply -f dedicated.dstack.yml
type: task
name: hybridrl-dedicated
nodes: 2
image: nvidia/cuda:13.0.2-devel-ubuntu24.04  # It has no plug-in for AWS's EFA, so NCCL uses TCP there.
repos:
  - ../..:/opt/hybridrl
working_dir: /opt/hybridrl

env:
  - HYBRIDRL_DEVICE=cuda
  - HYBRIDRL_EXTRAS=s3,wandb
  - HF_HOME=/cache/hf
  - PIP_CACHE_DIR=/cache/pip
  # These come from your shell.
  - AWS_ACCESS_KEY_ID
  - AWS_SECRET_ACCESS_KEY
  - HF_TOKEN  # To publish the model too, add tracking.push_to=OWNER/NAME below.
  - WANDB_API_KEY

# A folder of the host keeps the downloads for a later task. It also suits an SSH fleet.
volumes:
  - instance_path: /var/cache/hybridrl
    path: /cache
    optional: true

commands:
  - apt-get update
  - >-
    DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends
    ca-certificates g++ python3-dev python3-venv ibverbs-providers libibverbs1 libnuma1 librdmacm1t64
  - scripts/setup
  - . .venv/bin/activate
  # Node 0 waits for the other's install. Every node writes a part of a checkpoint, to the bucket.
  - >-
    hybridrl launch /opt/hybridrl/examples/recipes/coder_7b_grpo_2x8_dedicated.yaml
    cluster.timeout_s=1800 run.dir=/cache/runs/coder tracking.trackers=wandb
    checkpoint.url=s3://YOUR_BUCKET/coder-dedicated checkpoint.every_s=600

resources:
  gpu: 80GB..:8
  memory: 512GB..
  shm_size: 64GB
  disk: 200GB..

# After a pre-emption the same commands run again, and resume from the last checkpoint.
spot_policy: auto
retry:
  on_events: [no-capacity, interruption]
  duration: 3d
