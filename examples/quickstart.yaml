# Two nodes on this machine, a link that syncs a folder between them, and a pool of sandboxes.
# It needs no account and no root.
project: quickstart

clusters:
  dev:
    provider: local
    nodes: 2
    env:
      GREETING: hello
    setup: |
      echo "$GREETING from node $GPUPROV_NODE_RANK of $GPUPROV_NUM_NODES" > hello.txt
      if [ "$GPUPROV_NODE_RANK" = 0 ]; then
        mkdir -p outbox && echo "weights made on node 0" > outbox/model.txt
      fi

links:
  models:
    from: dev/0
    to: dev/1
    sync:
      - {source: outbox, dest: inbox, every: 5s}

templates:
  shell:
    cluster: dev
    image: host
    pool: 2
