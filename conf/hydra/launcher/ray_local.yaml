# A Ray instance of its own on this machine, which ends with the sweep.
defaults:
  - ray

ray:
  init:
    address: local
    include_dashboard: false
    _node_ip_address: 127.0.0.1
