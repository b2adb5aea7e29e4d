name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
    inputs:
      tests:
        description: Flags of `cargo xtask test`. With any, only those tests run.
        type: string
        default: ""

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}-${{ inputs.tests }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          # The upgrade scenarios build the last release.
          fetch-depth: 0
      - name: Install the oldest Rust that is supported
        run: |
          version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install "$version" --profile minimal --component clippy,rustfmt
          rustup default "$version"
      - uses: actions/cache@v5
        with:
          path: |
            ~/.cargo/registry
            ~/.cache/handover
          key: downloads-${{ hashFiles('Cargo.lock', 'e2e/lab/src/**') }}
          restore-keys: downloads-
      - name: Allow the user namespaces that kms-hsm's scenarios need
        run: sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0
      - run: xargs .ci/run <<<"$TESTS"
        env:
          TESTS: ${{ inputs.tests }}
