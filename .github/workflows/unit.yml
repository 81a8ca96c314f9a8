name: Unit tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  GPUPROV_REQUIRE_RIGS: "1"

jobs:
  test:
    runs-on: ubuntu-latest
    container:
      image: debian:12
      # Sandboxes need user namespaces, and a /tmp that is not itself an overlay.
      options: --init --privileged --volume /tmp
    strategy:
      fail-fast: false
      matrix:
        # gcc 11 and clang 13 are the oldest that are supported.
        compiler: [gcc-11, gcc-12, clang-13, clang-16]
    steps:
      - uses: actions/checkout@v4
      - run: scripts/install-packages build test
      - run: apt-get install -y --no-install-recommends ${{ matrix.compiler }}
      - run: make test CC=${{ matrix.compiler }} WERROR=-Werror
      - run: scripts/as-ordinary-user make test CC=${{ matrix.compiler }}

  check:
    runs-on: ubuntu-latest
    container:
      image: debian:12
      options: --init --privileged --volume /tmp
    strategy:
      fail-fast: false
      matrix:
        target: [lint, sanitize]
    steps:
      - uses: actions/checkout@v4
      - run: scripts/install-packages build && apt-get install -y --no-install-recommends bzip2
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: make ${{ matrix.target }}
