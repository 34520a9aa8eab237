image:
  # Required: where you pushed an image of deploy/Dockerfile.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# More than one needs database.url and s3.url.
replicas: 1

tls:
  # A Secret with tls.crt and tls.key, as cert-manager writes it. A renewal needs no restart.
  secretName: ""
  # Set to false where a mesh or a proxy encrypts instead.
  enabled: true

# A Secret with admin.token and superexec.secret, each of at least 24 random characters.
# By default the chart makes one, which needs `helm install`:
# under `helm template` it would change each time.
credentialsSecretName: ""
# Admit only nodes whose keys are registered, or that have a join token.
nodeAuthentication: true

database:
  # postgres://USER@HOST/NAME, without the password. By default SQLite, on the volume.
  # For a Postgres without TLS, add ?sslmode=disable.
  url: ""
  passwordSecret:
    name: ""
    key: password

s3:
  # s3://BUCKET/PREFIX. By default large objects are on the volume.
  url: ""
  endpoint: ""
  # By default that of an AWS endpoint, AWS_REGION, or us-east-1.
  region: ""
  # Put the bucket's name in front of the endpoint's host, and not into the path.
  virtualHosted: false
  # A Secret with access-key-id and secret-access-key, and session-token if they are temporary.
  secretName: ""
  # In place of keys, use the role of the service account, as with IRSA or EKS Pod Identity.
  instanceCredentials: false

# For the server's pods alone, so that submitted code does not get its role.
serviceAccount:
  # An existing account. By default the chart makes one.
  name: ""
  # Such as eks.amazonaws.com/role-arn.
  annotations: {}

# The volume, unless there are both Postgres and S3. `helm uninstall` keeps it.
persistence:
  size: 20Gi
  storageClassName: ""

# The pod that runs ServerApps.
superexec:
  # Set to false to run your own, or with `--isolation subprocess` in extraArgs.
  enabled: true
  # For `umbel executor`: the Dockerfile's umbel-superlink, usually with what your ServerApps import
  # added. By default the server's image.
  executorImage: ""
  # An image with Flower's own SuperExec, such as docker.io/flwr/superexec:1.42.0, to run that instead.
  image: ""
  # For flwr 1.22, whose SuperExec has no credential: only the NetworkPolicy then guards its port.
  legacy: false
  # An existing account, whose rights all submitted code gets. By default the namespace's.
  serviceAccountName: ""
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  resources: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

# Pods that share a number of virtual nodes, each with its own range of partitions. They need
# Kubernetes 1.28 or later.
nodes:
  pods: 0
  virtual: 0
  # The Dockerfile's umbel-superlink, with what your ClientApps import added. By default
  # superexec.executorImage, or else the server's image.
  image: ""
  # A Secret with ca.crt for TLS, and join.token for node authentication.
  secretName: ""
  # For a pod's key, and for what its ClientApps write to UMBEL_RUN_DIR.
  volumeSize: 1Gi
  # Such as --node-cpus=1 or --node-gpus=0.25, which size a pod's workers from its resources.
  extraArgs: []
  # These are as for superexec.
  serviceAccountName: ""
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  resources: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

# For SuperNodes on 9092, and for flwr and umbel on 9093. Each port takes both gRPC and HTTP.
service:
  type: ClusterIP
  annotations: {}
  # What a mesh is told of ports without TLS: tcp suits all clients, http flwr 1.42, grpc flwr 1.22.
  protocol: tcp

# Each list holds NetworkPolicy peers.
networkPolicy:
  enabled: true
  # Empty admits all.
  nodes: []
  users: []
  # Besides the chart's own.
  superexecs: []
  # Who may read /metrics on port 9095, which asks for no token. Empty admits none.
  metrics:
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/name: prometheus}

# An AuthorizationPolicy, for namespaces that deny by default, such as Kubeflow's.
# Each list holds Istio sources, such as {namespaces: [hospital-a]}. Empty admits all.
istio:
  enabled: false
  nodes: []
  users: []
  metrics: []

# The rest is for the server's pods.
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
resources:
  requests: {cpu: 100m, memory: 128Mi}
podAnnotations: {}
nodeSelector: {}
tolerations: []

# For the other pods too. Set the ids to null on a platform that assigns them.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 49999
  fsGroup: 49999
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
