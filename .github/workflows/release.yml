# A tag such as v0.1.0 makes a GitHub release with the wheels. Nothing goes to PyPI.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      matrix:
        os: [ubuntu-24.04, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install Rust
        run: |
          rustup toolchain install 1.95.0 --profile minimal --target wasm32-unknown-unknown
          rustup default 1.95.0
      - name: Check that the tag is the version
        run: test "$GITHUB_REF_NAME" = "v$(cargo pkgid --package looplens | sed 's/.*[@#]//')"
      - run: scripts/build-wheel
      - name: Install the wheel and run the demo
        run: |
          # pip takes no extras in constraints.
          sed 's/\[.*\]//' tests/requirements.txt > target/constraints.txt
          python -m pip install --constraint target/constraints.txt ml_dtypes numpy pytest safetensors tokenizers
          python -m pytest --noconftest tests/installed.py -k test_the_wheel
      - uses: actions/upload-artifact@v5
        with:
          name: wheel-${{ matrix.os }}
          path: target/wheels/*.whl
          if-no-files-found: error

  release:
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" ./*.whl --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
