# Alert rules for Prometheus: list this file under rule_files. They expect a job named umbel.
groups:
  - name: umbel
    rules:
      - alert: UmbelDown
        expr: max(up{job="umbel"}) == 0 or absent(up{job="umbel"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No Umbel server answers. Runs wait until one does.

      - alert: UmbelCannotStore
        expr: umbel_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Umbel cannot store what it is given. `umbel health` names the cause.

      - alert: UmbelNodesStalled
        expr: umbel_nodes{state="stalled"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes are alive but make no progress. See `umbel nodes`."

      - alert: UmbelNodesLost
        expr: delta(umbel_nodes{state="offline"}[15m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Nodes have gone offline and not come back. See `umbel nodes`.

      - alert: UmbelNodeDown
        expr: umbel_node_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node }} is down. `umbel why {{ $labels.node }}` says why."

      - alert: UmbelCertificateExpires
        expr: umbel_certificate_expiry_timestamp_seconds - time() < 30 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.certificate }} certificate has less than 30 days left. No node can connect once it has ended."

      - alert: UmbelRunWaitsLong
        expr: umbel_longest_wait_seconds > 3600
        labels: {severity: warning}
        annotations:
          summary: A run has waited for one thing for over an hour. `umbel runs` says for what.

      - alert: UmbelRunsFail
        expr: increase(umbel_runs_ended_total{status="failed"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: Three or more runs have failed within half an hour. See `umbel runs`.

      - alert: UmbelCampaignSuspended
        expr: umbel_campaigns{state="suspended"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A campaign has runs left and starts none. See `umbel campaign status`.

      - alert: UmbelCommitsSlow
        expr: histogram_quantile(0.99, rate(umbel_commit_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Commits take over a second, and every message waits for them. Check the database's disk.
