# Machines that you already have, behind a jump host. gpuprov never destroys them: removing the
# cluster removes only what it put there.
project: lab

providers:
  rack:
    type: ssh
    hosts: [ubuntu@gpu1, "ubuntu@gpu2:2222"]
    jump: admin@bastion.example.org
    key_file: ~/.ssh/rack

clusters:
  serve:
    provider: rack
    gpus: L40S:4 # checked on each host before it counts as ready
    protect: true
    setup: mkdir -p models
