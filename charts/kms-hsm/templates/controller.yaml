{{- define "kms-hsm.args" -}}
- --write-drain={{ .Values.writeDrain }}
{{- end }}

{{- define "kms-hsm.env" }}{{ end }}

{{- define "kms-hsm.rules" -}}
{{- range .Values.encryptedResources }}
{{- $parts := splitn "." 2 . }}
- {apiGroups: [{{ default "" $parts._1 | quote }}], resources: [{{ quote $parts._0 }}], verbs: [list, patch]}
{{- end }}
{{- end }}

{{- define "kms-hsm.clusterRules" -}}
- {apiGroups: [kms.handover.dev], resources: [etcdencryptions], verbs: [get, list, watch]}
- {apiGroups: [kms.handover.dev], resources: [etcdencryptions/status], verbs: [update]}
- {apiGroups: [kms.handover.dev], resources: [keyringreports], verbs: [list, watch, delete]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get]}
- {nonResourceURLs: [/metrics, /readyz], verbs: [get]}
{{- end }}

{{- define "kms-hsm.ownRules" -}}
{{- range .Values.encryptedResources }}
{{- if has . (list "secrets" "configmaps") }}
- {apiGroups: [""], resources: [{{ . }}], resourceNames: [kms-hsm-canary], verbs: [create]}
{{- end }}
{{- end }}
{{- end }}

{{- define "kms-hsm.identityRules" -}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
{{- end }}

{{/* The Events of a cluster-scoped resource go to the namespace default. */}}
{{- define "kms-hsm.eventRules" -}}
- {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
{{- end }}

{{- if .Values.namespaces }}
{{- fail "namespaces cannot be set: a key is unused only if no object in any namespace needs it" }}
{{- end }}
{{- include "handover.crds" . }}
{{- include "handover.controller" . }}
{{- if .Values.rbac.create }}
{{- $name := print (include "handover.globalName" .) ":identities" }}
{{- $account := include "handover.serviceAccountName" . }}
{{- $rules := include "kms-hsm.identityRules" . }}
{{- include "handover.grant" (dict "root" . "name" $name "account" $account "namespace" "kube-system" "rules" $rules) }}
{{- $events := dict "name" (print (include "handover.globalName" .) ":events") "rules" (include "kms-hsm.eventRules" .) }}
{{- include "handover.grant" (merge (dict "root" . "account" $account "namespace" "default") $events) }}
{{- end }}
