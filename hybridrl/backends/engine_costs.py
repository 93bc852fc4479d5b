"""The `time_costs` and `sync_costs` that engines have in common.

A GPU's are judged from what such kernels are known to reach, and none has been measured. A CPU's
were fitted to the transformers engine by `scripts/benchmark_plan.py`.
"""

GRAPHED_GPU_COSTS: dict[str, float] = {
    "matrices": 1.1,
    "thin matrices": 1.3,
    "experts": 2,
    "attention": 2,
    "recurrence": 8,
    "weights": 1.1,
    "cache": 1.2,
    "activations": 0.5,
    "layers": 4,
    "recurrent layers": 4,
    "visited experts": 0,
    "passes": 50,
    "sequences": 1.5,
    "collectives": 1.5,
    "steps": 1e4,
}
"""For an engine that decodes in CUDA graphs."""
EAGER_CPU_COSTS: dict[str, float] = {
    "matrices": 3.5,
    "thin matrices": 4.5,
    "experts": 0.86,
    "attention": 1.6,
    "recurrence": 6.3,
    "weights": 4.2,
    "cache": 3.2,
    "activations": 1.1,
    "logits": 0.76,
    "layers": 150,
    "recurrent layers": 350,
    "visited experts": 5.3,
    "passes": 93,
    "sequences": 21,
    "collectives": 100,
    "steps": 3000,
}
"""For one that decodes with PyTorch's own kernels. The collectives' is judged."""
GPU_SYNC_COSTS: dict[str, float] = {
    "weights": 10,
    "layers": 500,
    "visited experts": 30,
    "collectives": 5,
    "steps": 1e5,
}
CPU_SYNC_COSTS: dict[str, float] = {
    "weights": 18,
    "layers": 490,
    "visited experts": 17,
    "collectives": 100,
    "steps": 9300,
}
