# For a CI runner that starts with no state. With `owner` and a key of its own, each run adopts
# what the last one made, and creates no duplicate.
project: nightly
owner: ci

clusters:
  eval:
    provider: aws
    regions: [us-east-1]
    gpus: L4
    spot: auto
    nodes: ${EVAL_NODES:-1}
    ssh:
      key_file: ${DEPLOY_KEY:-~/.ssh/id_ed25519}
