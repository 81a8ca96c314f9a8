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
  - safety.md
  - clouds.md
  - aws.md
  - clouds/docker.md
  - clouds/gcp.md
  - clouds/lambda.md
  - clouds/massedcompute.md
  - ssh.md
  - agent.md
  - performance.md
  - architecture.md
  - adding-a-cloud.md
