# This file adds a GPU to docker-compose.yml. It needs the NVIDIA Container Toolkit.
services:
  endstop:
    image: endstop:cuda
    build: {target: cuda}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
