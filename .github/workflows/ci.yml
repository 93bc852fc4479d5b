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

# A runner lacks the public data sets. Without CI set, the tests that read them skip.
jobs:
  check:
    if: github.event_name == 'push' || github.event_name == 'pull_request'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: env -u CI .ci/run

  weekly:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: env -u CI scripts/test --slow -rs
        env:
          HYBRIDRL_EXTRAS: dev,wandb,swanlab
      - if: ${{ !cancelled() }}
        run: env -u CI scripts/test_cuda_side
        env:
          HYBRIDRL_EXTRAS: dev,wandb,swanlab
