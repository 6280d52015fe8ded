name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.11
            3.13
      - run: bash .ci/run

  gpu:
    # Opt in by setting the repository variable GPU_RUNNER to true; with no runner the job would
    # queue for a day. It runs only what is on main, never a pull request's code.
    if: vars.GPU_RUNNER == 'true' && github.ref == 'refs/heads/main' && github.event_name != 'pull_request'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # For a driver older than 580, set the variable GPU_EXTRA to cuda12.
      - run: python -m venv .venv && .venv/bin/pip install ".[${{ vars.GPU_EXTRA || 'cuda13' }},test]"
      - run: .venv/bin/fp16gemm doctor
      - run: .venv/bin/pytest --require-gpu
