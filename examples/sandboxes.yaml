# Twenty evaluation workers, and a warm pool for sandboxes on demand:
#   gpuprov sandbox run python -- python -c 'print(6 * 7)'
project: evals

providers:
  rack: {type: ssh, hosts: [ubuntu@gpu1, ubuntu@gpu2]}

clusters:
  workers:
    provider: rack
    setup: mkdir -p tasks results

templates:
  python:
    cluster: workers
    image: python:3.12-slim
    setup: pip install numpy requests
    pool: 8
    # Defaults for its sandboxes. The pool serves those that keep them.
    cpus: 1
    memory: 1GiB
    pids: 256
    idle_timeout: 15m

sandboxes:
  eval:
    template: python
    count: 20
    command: python /tasks/worker.py --shard "$SANDBOX_INDEX" --out /results
    restart: on-failure
    memory: 4GiB
    mounts: ["tasks:/tasks", "results:/results:rw"]
    network: {allow: [huggingface.co, "*.hf.co:443", "10.0.0.0/8:5432"]}
    ttl: 1d
