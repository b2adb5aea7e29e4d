{{- define "cert-rotation.args" -}}
- --settle={{ .Values.settle }}
- --settle-max={{ .Values.settleMax }}
- --max-rollouts={{ int .Values.maxRollouts }}
- --rollout-timeout={{ .Values.rolloutTimeout }}
- --max-failures={{ int .Values.maxFailures }}
- --hash-annotation={{ .Values.hashAnnotation }}
- --key-secret={{ include "handover.fullname" . }}-key
{{- with .Values.ignoreNamespaces }}
- --ignore-namespaces={{ join "," . }}
{{- end }}
{{- with .Values.namespaceSelector }}
- {{ print "--namespace-selector=" . | quote }}
{{- end }}
{{- if .Values.reloader.enabled }}
- --reloader-annotations
{{- if .Values.reloader.autoReloadAll }}
- --auto-reload-all
{{- end }}
{{- with .Values.reloader.ignore }}
- --resources-to-ignore={{ join "," . }}
{{- end }}
{{- with .Values.reloader.resourceLabelSelector }}
- {{ print "--resource-label-selector=" . | quote }}
{{- end }}
{{- range $usual, $renamed := .Values.reloader.rename }}
- {{ printf "--reloader-rename=%s=%s" $usual $renamed | quote }}
{{- end }}
{{- else if or .Values.reloader.autoReloadAll .Values.reloader.ignore .Values.reloader.resourceLabelSelector .Values.reloader.rename }}
{{- fail "the values under reloader need reloader.enabled" }}
{{- end }}
{{- end }}

{{- define "cert-rotation.env" }}{{ end }}

{{- define "cert-rotation.rules" -}}
- {apiGroups: [""], resources: [secrets, configmaps], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
- {apiGroups: [apps], resources: [deployments, statefulsets, daemonsets], verbs: [list, watch, patch]}
- {apiGroups: [argoproj.io], resources: [rollouts], verbs: [list, watch, patch]}
- {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [cert-rotation.handover.dev]
  verbs: [get, list, watch, create, patch]
{{- end }}

{{- define "cert-rotation.clusterRules" -}}
{{- if not .Values.namespaces }}
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [rollouts.argoproj.io]
  verbs: [list, watch]
{{- end }}
{{- if .Values.namespaceSelector }}
- {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
{{- end }}
{{- end }}

{{- define "cert-rotation.ownRules" -}}
- {apiGroups: [""], resources: [secrets], verbs: [create]}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ include "handover.fullname" . }}-key]
  verbs: [get, list, watch]
{{- end }}

{{- include "handover.controller" . }}
