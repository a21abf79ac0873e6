# One hospital of a real federation. It publishes no port, and dials the address in its invitation.
# See docs/containers.md.
#
#     FEDMDD_DATA=/srv/recordings FEDMDD_INVITATION=/srv/invitation.toml \
#         docker compose -f compose.hospital.yaml up -d
#
# It takes part in no run until its staff approve the analysis plan: add FEDMDD_APPROVE=yes above, or run
#
#     docker compose -f compose.hospital.yaml exec hospital fedmdd node approve
#
# The volume `hospital` holds the site's key, policy, audit log and models: `down --volumes` deletes them.

services:
  hospital:
    extends: { file: compose.services.yaml, service: node }
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args: { ROLE: node, BASE: "${FEDMDD_BASE_IMAGE:-debian:bookworm-slim}" }
    # Each is passed on if it is set.
    environment:
      { FEDMDD_APPROVE: null, FEDMDD_CORES: null, HTTPS_PROXY: null, https_proxy: null, NO_PROXY: null, no_proxy: null }
    # The number of a group that may read the files below.
    group_add: ["${FEDMDD_GROUP:-10001}"]
    networks: [hospital]
    volumes:
      - hospital:/state/node
      - hospital-cache:/cache
      - type: bind
        source: "${FEDMDD_DATA:?set it to the directory of recordings}"
        target: /data
        read_only: true
      - type: bind
        source: "${FEDMDD_INVITATION:?set it to the file from the coordinator}"
        target: /invitation.toml
        read_only: true
      # Without one, the site keeps the policy that it has.
      - type: bind
        source: "${FEDMDD_POLICY:-/dev/null}"
        target: /policy.toml
        read_only: true

networks:
  hospital:

volumes:
  hospital:
  hospital-cache:
