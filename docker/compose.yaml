# A server and three sites, on the shipped sample: docker compose -f docker/compose.yaml up
name: fedfrag

x-fedfrag: &fedfrag
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-site: &site
  <<: *fedfrag
  depends_on: [server]

services:
  setup:
    <<: *fedfrag
    entrypoint: [python]
    command: [demo.py, "${ADDRESS:-server:8470}"]
    volumes: ["study:/data/study", "north:/data/north", "south:/data/south", "east:/data/east"]

  server:
    <<: *fedfrag
    command: [serve, study, --listen, "${ADDRESS:-server:8470}"]
    volumes: ["study:/data/study"]
    restart: unless-stopped
    ulimits: {nofile: 8192}
    depends_on:
      setup: {condition: service_completed_successfully}

  north:
    <<: *site
    command: [join, north/site.kit, --dataset, north/images.npz, --state, north/state, --wait, --yes]
    volumes: ["north:/data/north"]

  south:
    <<: *site
    command: [join, south/site.kit, --dataset, south/images.npz, --state, south/state, --wait, --yes]
    volumes: ["south:/data/south"]

  east:
    <<: *site
    command: [join, east/site.kit, --dataset, east/images.npz, --state, east/state, --wait, --yes]
    volumes: ["east:/data/east"]

volumes:
  study:
  north:
  south:
  east:
