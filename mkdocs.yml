site_name: gpuprov
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - commands.md
  - spec.md
  - reference.md
  - clusters.md
  - links.md
  - sync.md
  - transfer.md
  - rdma.md
  - sandbox-runtimes.md
  - sandbox-network.md
  - sandbox-gpus.md
  - sandbox-images.md
  - safety.md
  - aws.md
  - ssh.md
  - agent.md
  - sandbox-api.md
  - sandbox-manager.md
  - performance.md
  - architecture.md
