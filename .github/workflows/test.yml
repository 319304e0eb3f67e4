# The plain tests and an install, on each system. `.ci/run` is the fuller check, for Debian.
name: test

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
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.15"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      # WGSL needs an adapter. Windows brings WARP, and macOS Metal.
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install --yes libvulkan1 mesa-vulkan-drivers
      - run: python -m pip install -e ".[fast,test]"
      - run: python -m nanogpt_gpu devices
      - run: python -m pytest -n auto
      - run: python .ci/check_install.py ".[fast]"
