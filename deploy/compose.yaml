# A demo: four hospitals train together on synthetic EEG and speech. In this directory, run
#
#     docker compose up
#
# Its scores say nothing about real patients. See docs/containers.md.

x-preparation: &preparation
  extends: { file: compose.services.yaml, service: task }
  image: fedmdd-node
  depends_on:
    server: { condition: service_healthy }
  command:
    - |
      if test -f /state/node/invitation.toml; then exit; fi
      rm -rf /data/*
      fedmdd data synth /data --subjects 40 --hospitals 1 --seed "$$NUMBER"
      fedmdd site invite "hospital-$$NUMBER" --out /state/node/invitation.toml >/dev/null

x-hospital: &hospital
  extends: { file: compose.services.yaml, service: node }
  restart: "no"
  environment:
    FEDMDD_INVITATION: /state/node/invitation.toml
    FEDMDD_APPROVE: "yes" # the data is synthetic
    FEDMDD_CORES: "1" # the four share this machine

services:
  server:
    extends: { file: compose.services.yaml, service: server }
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args: { ROLE: server, BASE: "${FEDMDD_BASE_IMAGE:-debian:bookworm-slim}" }
    restart: "no"
    environment:
      FEDMDD_ADDRESS: server:7443
      FEDMDD_DASHBOARD_URL: "http://127.0.0.1:${FEDMDD_DASHBOARD_PORT:-8780}"
    ports: ["127.0.0.1:${FEDMDD_DASHBOARD_PORT:-8780}:8780"]
    networks: [demo-dashboard, demo-1, demo-2, demo-3, demo-4]
    volumes: ["demo-server:/state/server"]

  # Each makes one hospital's recordings and its invitation. The first also builds the hospitals' image.
  prepare-1:
    <<: *preparation
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args: { ROLE: node, BASE: "${FEDMDD_BASE_IMAGE:-debian:bookworm-slim}" }
    environment: { NUMBER: "1" }
    volumes: ["demo-server:/state/server", "demo-1:/state/node", "demo-1-data:/data"]
  prepare-2:
    <<: *preparation
    depends_on:
      prepare-1: { condition: service_completed_successfully }
    environment: { NUMBER: "2" }
    volumes: ["demo-server:/state/server", "demo-2:/state/node", "demo-2-data:/data"]
  prepare-3:
    <<: *preparation
    depends_on:
      prepare-1: { condition: service_completed_successfully }
    environment: { NUMBER: "3" }
    volumes: ["demo-server:/state/server", "demo-3:/state/node", "demo-3-data:/data"]
  prepare-4:
    <<: *preparation
    depends_on:
      prepare-1: { condition: service_completed_successfully }
    environment: { NUMBER: "4" }
    volumes: ["demo-server:/state/server", "demo-4:/state/node", "demo-4-data:/data"]

  hospital-1:
    <<: *hospital
    depends_on:
      prepare-1: { condition: service_completed_successfully }
    networks: [demo-1]
    volumes: ["demo-1:/state/node", "demo-1-data:/data:ro", "demo-1-cache:/cache"]
  hospital-2:
    <<: *hospital
    depends_on:
      prepare-2: { condition: service_completed_successfully }
    networks: [demo-2]
    volumes: ["demo-2:/state/node", "demo-2-data:/data:ro", "demo-2-cache:/cache"]
  hospital-3:
    <<: *hospital
    depends_on:
      prepare-3: { condition: service_completed_successfully }
    networks: [demo-3]
    volumes: ["demo-3:/state/node", "demo-3-data:/data:ro", "demo-3-cache:/cache"]
  hospital-4:
    <<: *hospital
    depends_on:
      prepare-4: { condition: service_completed_successfully }
    networks: [demo-4]
    volumes: ["demo-4:/state/node", "demo-4-data:/data:ro", "demo-4-cache:/cache"]

  run:
    extends: { file: compose.services.yaml, service: task }
    depends_on:
      hospital-1: { condition: service_healthy }
      hospital-2: { condition: service_healthy }
      hospital-3: { condition: service_healthy }
      hospital-4: { condition: service_healthy }
    command:
      - |
        fedmdd run start --wait >/dev/null
        fedmdd run export --out /results
        echo "Copy them out with: docker cp $$(cat /etc/hostname):/results fedmdd-demo"
    volumes: ["demo-server:/state/server", "demo-results:/results"]

networks:
  demo-dashboard:
  demo-1: { internal: true }
  demo-2: { internal: true }
  demo-3: { internal: true }
  demo-4: { internal: true }

volumes:
  demo-server:
  demo-results:
  demo-1:
  demo-1-data:
  demo-1-cache:
  demo-2:
  demo-2-data:
  demo-2-cache:
  demo-3:
  demo-3-data:
  demo-3-cache:
  demo-4:
  demo-4-data:
  demo-4-cache:
