{{- define "ac-finalizer.args" -}}
{{- if .Values.issuer.enabled }}
- --issuer
- --verify-interval={{ default "10m" .Values.issuer.verifyInterval }}
{{- with .Values.allowedHosts }}
- {{ printf "--allowed-hosts=%s" (join "," .) | quote }}
{{- end }}
{{- end }}
{{- end }}

{{- define "ac-finalizer.env" -}}
{{- with .Values.namespaces }}
{{- /* For `holds` and `release` in this pod, which has no rights elsewhere. */}}
- {name: HANDOVER_NAMESPACES, value: {{ join "," . | quote }}}
{{- end }}
{{- end }}

{{- define "ac-finalizer.rules" -}}
- {apiGroups: [""], resources: [secrets], verbs: [list, watch, patch]}
- {apiGroups: [""], resources: [namespaces], verbs: [get]}
- {apiGroups: [""], resources: [pods, replicationcontrollers], verbs: [list, watch]}
- {apiGroups: [apps], resources: [deployments, statefulsets, daemonsets, replicasets], verbs: [list, watch]}
- {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [list, watch]}
- {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
- {apiGroups: [credentials.handover.dev], resources: [credentialguards], verbs: [list, watch]}
- {apiGroups: [credentials.handover.dev], resources: [credentialguards/status], verbs: [update]}
- {apiGroups: [credentials.handover.dev], resources: [applicationcredentials], verbs: [get, list, watch, patch]}
- {apiGroups: [keystone.openstack.org], resources: [keystoneapplicationcredentials], verbs: [list]}
{{- range $name, $profile := include "ac-finalizer.profiles" . | fromYaml }}
{{- $resource := required (printf "profiles.extra.%s.resource is needed" $name) $profile.resource }}
- {apiGroups: [{{ default "" $profile.spec.group | quote }}], resources: [{{ quote $resource }}], verbs: [get, list, watch]}
{{- end }}
{{- if .Values.issuer.enabled }}
- {apiGroups: [""], resources: [secrets], verbs: [get, create, update, delete]}
- {apiGroups: [apps], resources: [deployments, statefulsets, daemonsets], verbs: [patch]}
- {apiGroups: [credentials.handover.dev], resources: [applicationcredentials/status], verbs: [update]}
{{- else }}
{{- /* To say that nobody renews one. */}}
- {apiGroups: [credentials.handover.dev], resources: [applicationcredentials/status], verbs: [patch]}
{{- end }}
{{- end }}

{{- define "ac-finalizer.clusterRules" -}}
- {apiGroups: [credentials.handover.dev], resources: [consumerprofiles], verbs: [list, watch]}
- {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get]}
{{- if and .Values.issuer.enabled .Values.namespaces }}
{{- /* A Role goes with its namespace, and only this then shows that no copy of a credential is left there. */}}
- {apiGroups: [""], resources: [namespaces], resourceNames: {{ toJson (uniq .Values.namespaces) }}, verbs: [get]}
{{- end }}
{{- end }}

{{- define "ac-finalizer.ownRules" }}{{ end }}

{{- include "handover.controller" . }}
