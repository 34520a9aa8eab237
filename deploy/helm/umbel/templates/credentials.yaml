{{- if not .Values.credentialsSecretName }}
{{- $name := include "umbel.credentials" . }}
{{- $existing := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "umbel.labels" (list . "server") | nindent 4 }}
data:
  {{- range list "admin.token" "superexec.secret" }}
  {{ . }}: {{ get $existing . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
