# What every fedmdd container has in common. The other compose files extend these services.

x-hardened: &hardened
  user: "10001:10001"
  read_only: true
  tmpfs: ["/tmp:mode=1777,size=1g"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true # so that SIGTERM also ends a process that is still starting
  pull_policy: never # the images are built here, and no registry's image of that name is ours
  logging:
    driver: local

services:
  # A command that runs once, beside the server.
  task:
    <<: *hardened
    image: fedmdd-server
    network_mode: none
    entrypoint: [sh, -ec]

  # Makes its directory on the first start, for hospitals that dial FEDMDD_ADDRESS.
  server:
    <<: *hardened
    image: fedmdd-server
    restart: unless-stopped
    environment:
      FEDMDD_DASHBOARD: 0.0.0.0:8780 # inside the container; publish it on the host's loopback alone
    entrypoint:
      - sh
      - -ec
      - |
        test -f /state/server/server.toml || fedmdd server init --address="$$FEDMDD_ADDRESS" --listen 0.0.0.0:7443
        exec fedmdd server start
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - |
          from http.client import HTTPConnection  # unlike urllib, it ignores any proxy
          server = HTTPConnection("127.0.0.1", 8780)
          server.request("GET", "/healthz")
          raise SystemExit(server.getresponse().status != 200)
      interval: 5s
      timeout: 1m
      start_period: 5m

  # Joins with the file FEDMDD_INVITATION, which does no harm at later starts. /policy.toml is optional.
  # FEDMDD_APPROVE=yes approves the invitation's analysis plan, once.
  node:
    <<: *hardened
    image: fedmdd-node
    restart: unless-stopped
    environment:
      FEDMDD_INVITATION: /invitation.toml
    entrypoint:
      - sh
      - -ec
      - |
        if test -f /policy.toml; then set -- --policy /policy.toml; fi
        if test "$${FEDMDD_APPROVE:-}" = yes; then set -- "$$@" --approve; fi
        exec fedmdd node join "$$FEDMDD_INVITATION" --data /data --when-refused wait "$$@"
    healthcheck:
      test: [CMD, fedmdd, node, status, --check]
      interval: 15s
      timeout: 1m
      start_period: 1h # the first start reads every recording
