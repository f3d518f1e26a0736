name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { arch: x86-64, runner: ubuntu-24.04 }
          - { arch: aarch64, runner: ubuntu-24.04-arm }
    name: test (${{ matrix.arch }})
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install
      - run: cargo xtask test
      # The bundle has the hooks' suite, and they need x86-64.
      - run: cargo xtask gpu-bundle --smoke-test
        if: matrix.arch == 'x86-64'

  lint:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install
      - run: cargo xtask lint
      - run: cargo xtask features

  compat:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          # The check unpacks the released commit.
          fetch-depth: 0
      - run: rustup toolchain install
      - run: cargo xtask compat

  # Each of these builds the workspace in a way of its own, so they share nothing.
  heavy:
    strategy:
      fail-fast: false
      matrix:
        task: [package, candle, sanitize]
    name: ${{ matrix.task }}
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install
      - run: cargo xtask ${{ matrix.task }}

  conformance:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install
      - name: Fetch the public traces
        run: |
          base=https://raw.githubusercontent.com/kvcache-ai/Mooncake/3b5a5941/FAST25-release/traces
          for name in conversation synthetic; do
            curl --fail --location --create-dirs --output "target/data/traces/$name.jsonl" "$base/${name}_trace.jsonl"
          done
      - run: cargo xtask conformance --data target/data mooncake
      - run: .ci/install-redis
      - run: cargo xtask conformance redis
      - run: cargo test --locked --package infermem-engine --features hub --test hub
      - run: cargo xtask conformance cudarc
      - uses: mamba-org/setup-micromamba@v2
      - run: cargo xtask conformance nvidia
      - run: cargo xtask conformance vllm-scheduler
