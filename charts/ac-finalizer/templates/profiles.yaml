{{- define "ac-finalizer.profiles" -}}
{{- $all := mergeOverwrite (.Files.Get "profiles.yaml" | fromYaml) (default dict .Values.profiles.extra) }}
{{- range .Values.profiles.disabled }}
{{- if not (hasKey $all .) }}
{{- fail (printf "profiles.disabled names %s, which is no profile" .) }}
{{- end }}
{{- $_ := unset $all . }}
{{- end }}
{{- toYaml $all }}
{{- end }}

{{- if .Values.profiles.create }}
{{- range $name, $profile := include "ac-finalizer.profiles" . | fromYaml }}
---
apiVersion: credentials.handover.dev/v1alpha1
kind: ConsumerProfile
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "handover.labels" $ | nindent 4 }}
  {{- if and $.Values.crds.enabled (not ($.Capabilities.APIVersions.Has "credentials.handover.dev/v1alpha1/ConsumerProfile")) }}
  # Helm cannot make an object in the same step as its definition. The next upgrade adopts what this hook makes.
  annotations:
    helm.sh/hook: post-install,post-upgrade
    meta.helm.sh/release-name: {{ quote $.Release.Name }}
    meta.helm.sh/release-namespace: {{ quote $.Release.Namespace }}
  {{- end }}
spec:
  {{- toYaml $profile.spec | nindent 2 }}
{{- end }}
{{- end }}
