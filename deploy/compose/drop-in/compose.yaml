# The superlink service of a Flower Compose file, on Umbel. Only the image has to change.
#
# It is as open as stock: whoever reaches these ports can run code on the server and its nodes.
services:
  superlink:
    image: ${UMBEL_IMAGE:-umbel-superlink}
    command: [--insecure]
    ports:
      - ${FLEET_PORT:-9092}:9092
      - ${CONTROL_PORT:-9093}:9093

    # Optional from here. Without a named volume, `down` leaves the state behind.
    volumes: [state:/var/lib/umbel]
    read_only: true
    tmpfs: [/tmp]

volumes:
  state:
