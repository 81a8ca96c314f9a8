# Two nodes on this machine. It needs no account and no root.
project: quickstart

clusters:
  dev:
    provider: local
    nodes: 2
    env:
      GREETING: hello
    setup: |
      echo "$GREETING from node $GPUPROV_NODE_RANK of $GPUPROV_NUM_NODES" > hello.txt
