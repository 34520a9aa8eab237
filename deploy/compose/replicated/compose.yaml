# Two replicas on Postgres and S3, behind HAProxy, with an executor for the ServerApps.
#
#   ./make-secrets fl.example.org
#   docker compose up --detach
#
# Postgres, Garage and HAProxy are single here, and all share one host.

x-confined: &confined
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

x-replica: &replica
  <<: *confined
  image: ${UMBEL_IMAGE:-umbel}
  command:
    - serve
    - --host=0.0.0.0
    - --port=8000
    - --replica-address=0.0.0.0:9094
    - --isolation=process
    # TLS ends at HAProxy.
    - --insecure
    - --auth
    - --admin-token-file=/run/secrets/admin.token
    - --superexec-auth-secret-file=/run/secrets/superexec.secret
    # This Postgres has no TLS, and only the inner network reaches it.
    - --database=postgres://umbel@postgres/umbel?sslmode=disable
    - --database-password-file=/run/secrets/postgres.password
    - --blob-store=s3://umbel/blobs
    - --s3-endpoint=http://garage:3900
    - --s3-access-key-id=GK000000000000000000000001
    - --s3-secret-key-file=/run/secrets/s3.key
  secrets: [admin.token, superexec.secret, postgres.password, s3.key]
  networks: [inner]
  depends_on:
    postgres: {condition: service_healthy}
    bucket: {condition: service_completed_successfully}
  stop_grace_period: 20s

services:
  umbel-1: *replica
  umbel-2: *replica

  haproxy:
    <<: *confined
    image: ${HAPROXY_IMAGE:-docker.io/library/haproxy:3.2}
    volumes: [../../haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro]
    secrets: [server.pem, server.pem.key]
    ports: ["${UMBEL_PORT:-8000}:8000"]
    networks:
      inner:
      default: {aliases: [umbel]}
    depends_on: [umbel-1, umbel-2]

  # Submitted code runs here, so it is kept off the inner network.
  executor:
    <<: *confined
    image: ${EXECUTOR_IMAGE:-umbel-superlink}
    entrypoint: [umbel, executor]
    healthcheck: {disable: true}
    command:
      - --server=umbel:8000
      - --root-certificates=/run/secrets/ca.pem
      - --superexec-auth-secret-file=/run/secrets/superexec.secret
    secrets: [ca.pem, superexec.secret]
    tmpfs: [/tmp:exec]
    working_dir: /tmp
    environment: {HOME: /tmp}
    depends_on: [haproxy]

  postgres:
    image: ${POSTGRES_IMAGE:-docker.io/library/postgres:17}
    restart: unless-stopped
    environment:
      POSTGRES_USER: umbel
      POSTGRES_PASSWORD_FILE: /run/secrets/postgres.password
    secrets: [postgres.password]
    volumes: [postgres:/var/lib/postgresql/data]
    networks: [inner]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=umbel]
      interval: 3s
      start_period: 2m

  garage:
    <<: *confined
    image: ${GARAGE_IMAGE:-docker.io/dxflrs/garage:v2.2.0}
    volumes: [./garage.toml:/etc/garage.toml:ro, garage:/var/lib/garage]
    secrets: [garage.token, garage.secret]
    networks: [inner]

  # Garage's image has no shell, and this one has Python.
  bucket:
    image: ${EXECUTOR_IMAGE:-umbel-superlink}
    entrypoint: [python3, /make_bucket.py, umbel, GK000000000000000000000001]
    healthcheck: {disable: true}
    volumes: [./make_bucket.py:/make_bucket.py:ro]
    secrets: [garage.token, s3.key]
    networks: [inner]
    depends_on: [garage]

networks:
  inner: {internal: true}

volumes:
  postgres:
  garage:

secrets:
  admin.token: {file: secrets/admin.token}
  ca.pem: {file: secrets/tls/ca.pem}
  garage.secret: {file: secrets/garage.secret}
  garage.token: {file: secrets/garage.token}
  postgres.password: {file: secrets/postgres.password}
  s3.key: {file: secrets/s3.key}
  server.pem: {file: secrets/tls/server.pem}
  server.pem.key: {file: secrets/tls/server.key}
  superexec.secret: {file: secrets/superexec.secret}
