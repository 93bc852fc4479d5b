name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: .ci/run
        env:
          PIP_EXTRA_INDEX_URL: ${{ vars.CPU_TORCH_INDEX }}
          PIP_NO_CACHE_DIR: "1"
