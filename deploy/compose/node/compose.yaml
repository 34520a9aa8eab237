# One node, for a site that takes part in someone else's federation. Put the server's ca.pem and a
# join.token beside this file.
#
#   UMBEL_SERVER=fl.example.org:8000 NODE_NAME=clinic-a docker compose up --detach

services:
  node:
    # Usually one of your own, with what your ClientApps import.
    image: ${UMBEL_IMAGE:-umbel-superlink}
    entrypoint: [umbel, node]
    command:
      - --server=${UMBEL_SERVER:?give the server as HOST:PORT}
      - --name=${NODE_NAME:?give the node a name}
      - --node-config=${NODE_CONFIG:-}
      - --root-certificates=/run/secrets/ca.pem
      - --join-token-file=/run/secrets/join.token
    secrets: [ca.pem, join.token]
    # ClientApps cannot add files to the folder that holds the node's own.
    environment: {HOME: /var/lib/umbel/home}
    # The node's key is in `state`. What ClientApps write to their working directory lands in `work`.
    volumes: [state:/var/lib/umbel, work:/app]
    healthcheck: {disable: true}
    restart: unless-stopped
    read_only: true
    tmpfs: [/tmp]
    # PyTorch's DataLoader workers pass batches through /dev/shm.
    shm_size: 1g
    cap_drop: [ALL]
    security_opt: [no-new-privileges]

volumes:
  state:
  work:

secrets:
  ca.pem: {file: ca.pem}
  join.token: {file: join.token}
