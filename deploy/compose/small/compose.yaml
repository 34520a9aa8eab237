# One server on SQLite, with TLS, accounts and node keys. It runs the ServerApps itself.
#
#   UMBEL_HOST=fl.example.org docker compose up --detach

x-umbel: &umbel
  image: ${UMBEL_IMAGE:-umbel-superlink}
  # What ServerApps write to their working directory lands in `work`.
  volumes: [state:/var/lib/umbel, work:/app]
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

services:
  # Renews the server's certificate at each `up`. The CA and the tokens stay.
  init:
    <<: *umbel
    entrypoint: [umbel, init, --host, umbel, "${UMBEL_HOST:-localhost}"]
    healthcheck: {disable: true}

  umbel:
    <<: *umbel
    command: [--port, "8000"]
    ports: ["${UMBEL_PORT:-8000}:8000"]
    depends_on:
      init: {condition: service_completed_successfully}
    restart: unless-stopped
    stop_grace_period: 20s

volumes:
  state:
  work:
