# Four 8-GPU nodes in one zone, joined by EFA. If no zone of the first two regions has all four,
# it tries spot capacity, and then an older GPU. `gpuprov plan` shows the price before any is made.
project: llama
max_hourly_cost: 400

clusters:
  train:
    provider: aws
    regions: [us-east-1, us-west-2]
    gpus: H100:8
    nodes: 4
    fabric: rdma
    disk: 1TB
    fallbacks:
      - {spot: true}
      - {gpus: "A100-80GB:8"}
    wait_for_capacity: 2h
    labels:
      team: research
    ports:
      - 6006 # TensorBoard, for the project's own nodes
    secrets: [HF_TOKEN]
    setup: |
      python3 -m venv venv
      venv/bin/pip install torch transformers
