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
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.11
            3.13
      - run: bash .ci/run

  gpu:
    # A self-hosted runner must not run code from forks.
    if: github.event_name != 'pull_request' || !github.event.pull_request.head.repo.fork
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m venv .venv && .venv/bin/pip install ".[cuda13,test]"
      - run: .venv/bin/fp16gemm doctor
      - run: .venv/bin/pytest --require-gpu
