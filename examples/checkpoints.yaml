# Spot nodes whose checkpoints are synced to this machine every five minutes, and once more before
# node 0 is deleted. When it is preempted, the next apply replaces it and copies them back.
project: llama-spot

clusters:
  train:
    provider: aws
    gpus: H100:8
    nodes: 2
    spot: true
    workdir: . # this folder, less what .gitignore names
    setup: mkdir -p checkpoints

links:
  backup:
    from: train/0
    to: here
    max_bandwidth: 500Mbit
    sync:
      - source: checkpoints
        dest: ~/llama-checkpoints
        exclude: ["*.tmp"]
        every: 5m
        delete: true
        restore: true
