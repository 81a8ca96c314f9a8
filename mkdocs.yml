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
  - sandboxes.md
  - sandbox-images.md
  - sandbox-network.md
  - sandbox-gpus.md
  - sandbox-runtimes.md
  - sandbox-manager.md
  - sandbox-api.md
  - safety.md
  - aws.md
  - ssh.md
  - agent.md
  - performance.md
  - architecture.md
