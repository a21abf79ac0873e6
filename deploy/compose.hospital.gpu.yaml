# An override that gives a hospital an NVIDIA GPU. It has not been run on one. See docs/containers.md.
#
#     docker compose -f compose.hospital.yaml -f compose.hospital.gpu.yaml up -d --build
#
# The host needs NVIDIA's driver and Container Toolkit. FEDMDD_GPU is the GPU's index or UUID.

services:
  hospital:
    image: fedmdd-node-gpu
    build:
      args: { GPU: "true" }
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["${FEDMDD_GPU:-0}"], capabilities: [gpu] }
