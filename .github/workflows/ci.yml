name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

env:
  PIP_EXTRA_INDEX_URL: ${{ vars.CPU_TORCH_INDEX }}
  PIP_NO_CACHE_DIR: "1"

# A runner lacks the public data sets. Any other unexpected skip, as for want of vLLM, fails.
jobs:
  check:
    if: github.event_name == 'push' || github.event_name == 'pull_request'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - id: python
        run: echo "version=$(python3 --version | tr -d ' ')" >>"$GITHUB_OUTPUT"
      - uses: actions/cache@v4
        with:
          path: |
            .venv
            .mypy_cache
          key: >-
            venv-${{ steps.python.outputs.version }}-${{ hashFiles('pyproject.toml',
            'docker/constraints.txt', 'scripts/setup', 'scripts/install_*.py') }}
      - run: .ci/run --may-lack="public data"

  weekly:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: >-
          scripts/test --slow -rs --strict-skips
          --may-lack={"public data",s3fs,namespace,actionlint,hadolint}
        env:
          HYBRIDRL_EXTRAS: dev,sglang,megatron,wandb,swanlab
      - if: ${{ !cancelled() }}
        run: scripts/test_cuda_side
        env:
          HYBRIDRL_EXTRAS: dev,sglang,megatron,wandb,swanlab
