name: Integration tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  integration:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    container:
      image: debian:12
      # The tests make network namespaces of their own, and overlays in both temporary folders.
      options: --init --privileged --volume /tmp --volume /var/tmp
    env:
      GPUPROV_REQUIRE_RIGS: "1"
    steps:
      - uses: actions/checkout@v4
      - run: scripts/install-packages build && apt-get install -y --no-install-recommends bzip2
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: make test-integration
