# The coordinator of a real federation. See docs/containers.md.
#
#     FEDMDD_ADDRESS=fedmdd.example.org:7443 docker compose -f compose.coordinator.yaml up -d
#
# The volume holds the authority's key and every run: `down --volumes` ends the federation.

services:
  coordinator:
    extends: { file: compose.services.yaml, service: server }
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args: { ROLE: server, BASE: "${FEDMDD_BASE_IMAGE:-debian:bookworm-slim}" }
    environment:
      FEDMDD_ADDRESS: "${FEDMDD_ADDRESS:?set it to the HOST:PORT that hospitals will dial}"
      FEDMDD_DASHBOARD_URL: "http://127.0.0.1:${FEDMDD_DASHBOARD_PORT:-8780}"
    ports:
      - "${FEDMDD_PUBLISH:-7443}:7443"
      - "127.0.0.1:${FEDMDD_DASHBOARD_PORT:-8780}:8780"
    networks: [coordinator]
    volumes: ["coordinator:/state/server", "coordinator-results:/results"]

networks:
  coordinator:

volumes:
  coordinator:
  coordinator-results:
