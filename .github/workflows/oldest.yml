# Runs each controller's tests on the oldest Kubernetes that it promises.
name: Oldest Kubernetes

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {package: cert-rotation, kubernetes: "1.29"}
          - {package: ac-finalizer, kubernetes: "1.29"}
          # Its chart installs on 1.29, and a rotation needs 1.32.
          - {package: kms-hsm, kubernetes: "1.32"}
          - {package: pcr-store, kubernetes: "1.29"}
          - {package: charts, kubernetes: "1.29"}
    uses: ./.github/workflows/ci.yml
    with:
      tests: --package ${{ matrix.package }} --kubernetes ${{ matrix.kubernetes }}
