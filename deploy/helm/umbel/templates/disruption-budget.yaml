{{- /* For a single pod, a budget could only be void or block every drain. */}}
{{- if gt (int .Values.replicas) 1 }}
{{- $labels := include "umbel.labels" (list . "server") }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "umbel.name" . }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- end }}
