{{- if and (include "handover.monitor" .) (.Values.plugin).scrape }}
{{- $static := dict "app.kubernetes.io/name" "kms-hsm" "app.kubernetes.io/component" "plugin" }}
{{- $pods := dict "namespace" .Values.plugin.namespace "selector" (default $static .Values.plugin.selector) "port" .Values.plugin.port }}
{{- $name := print (include "handover.fullname" .) "-plugin" }}
{{- include "handover.scrape" (merge (dict "root" . "kind" "PodMonitor" "name" $name "job" "kms-hsm-plugin") $pods) }}
{{- end }}
