{{- if not (include "umbel.replicated" .) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "umbel.name" . }}
  labels: {{- include "umbel.labels" (list . "server") | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.persistence.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .Values.persistence.size }}
{{- end }}
