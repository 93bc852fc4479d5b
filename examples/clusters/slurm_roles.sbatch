#!/bin/bash
# Megatron trainers on 2 nodes and SGLang generators on 2 more, under Slurm and pyxis. The image is
# built with --build-arg ENGINE=sglang --build-arg TRANSFORMER_ENGINE_VERSION=2.11.0.
# Replace each YOUR_ name:
#   sbatch [--exclude=NODES] slurm_roles.sbatch [key=value ...]
#SBATCH --job-name=hybridrl
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

shared=/YOUR_SHARED_DISK/hybridrl
mkdir -p "$shared"
export HF_HOME=$shared/hf
RAY_AUTH_TOKEN=$(openssl rand -hex 32)
export RAY_AUTH_TOKEN

# Slurm numbers neighbours alike, so the trainers, which talk most, get the first two nodes.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
srun --cpus-per-task="$SLURM_CPUS_ON_NODE" --container-writable \
  --container-image="YOUR_REGISTRY_HOST#YOUR_OWNER/hybridrl:sglang" --container-mounts="$shared:$shared" \
  hybridrl launch /opt/hybridrl/examples/recipes/qwen3_30b_megatron_sglang_4x8.yaml "run.dir=$shared/maths" \
  "cluster.role_nodes.policy=[${nodes[0]},${nodes[1]}]" \
  "cluster.role_nodes.generator=[${nodes[2]},${nodes[3]}]" "$@"
status=$?

# Five minutes before the time limit, the run saves and exits with 143. The same command resumes it.
if [ "$status" = 143 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
