rule_files: [../../deploy/alerts.yml]
tests:
  - name: a healthy server with old failures
    interval: 1m
    input_series:
      - {series: 'up{job="umbel"}', values: 1x40}
      - {series: 'umbel_healthy', values: 1x40}
      - {series: 'umbel_nodes{state="stalled"}', values: 0x40}
      - {series: 'umbel_nodes{state="offline"}', values: 3x40}
      - {series: 'umbel_node_up{node="north"}', values: 1x20 0x3 1x20}
      # The test's clock starts at 0, and 2,592,000 s are 30 days.
      - {series: 'umbel_certificate_expiry_timestamp_seconds{certificate="server"}', values: 2594000x40}
      - {series: 'umbel_longest_wait_seconds', values: 0+60x40}
      - {series: 'umbel_runs_ended_total{status="failed"}', values: 9x40}
      - {series: 'umbel_campaigns{state="suspended"}', values: 0x40}
      - {series: 'umbel_commit_seconds_bucket{le="1"}', values: 0+9x40}
      - {series: 'umbel_commit_seconds_bucket{le="10"}', values: 0+9x40}
      - {series: 'umbel_commit_seconds_bucket{le="+Inf"}', values: 0+9x40}
    promql_expr_test:
      - eval_time: 30m
        expr: ALERTS
        exp_samples: []
  - name: everything is wrong
    interval: 1m
    input_series:
      - {series: 'up{job="umbel"}', values: 0x40}
      - {series: 'umbel_healthy', values: 0x40}
      - {series: 'umbel_nodes{state="stalled"}', values: 2x40}
      - {series: 'umbel_nodes{state="offline"}', values: 3x20 4x20}
      - {series: 'umbel_node_up{node="north"}', values: 1x40}
      - {series: 'umbel_node_up{node="south"}', values: 1x20 0x20}
      - {series: 'umbel_certificate_expiry_timestamp_seconds{certificate="server"}', values: 99000000x40}
      - {series: 'umbel_certificate_expiry_timestamp_seconds{certificate="ca"}', values: 2593000x40}
      - {series: 'umbel_longest_wait_seconds', values: 3000+60x40}
      - {series: 'umbel_runs_ended_total{status="failed"}', values: 0+1x40}
      - {series: 'umbel_campaigns{state="suspended"}', values: 1x40}
      - {series: 'umbel_commit_seconds_bucket{le="1"}', values: 0+1x40}
      - {series: 'umbel_commit_seconds_bucket{le="10"}', values: 0+9x40}
      - {series: 'umbel_commit_seconds_bucket{le="+Inf"}', values: 0+9x40}
    promql_expr_test:
      - eval_time: 30m
        expr: count(ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{}', value: 10}]
    alert_rule_test:
      - eval_time: 30m
        alertname: UmbelNodeDown
        exp_alerts:
          - exp_labels: {severity: warning, node: south}
            exp_annotations: {summary: "Node south is down. `umbel why south` says why."}
      - eval_time: 30m
        alertname: UmbelCertificateExpires
        exp_alerts:
          - exp_labels: {severity: warning, certificate: ca}
            exp_annotations:
              summary: The ca certificate has less than 30 days left. No node can connect once it has ended.
