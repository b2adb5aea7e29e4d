{{/*
What the Handover charts share. Edit charts/_handover.tpl; `cargo xtask gen` copies it into each chart.

A chart includes "handover.controller" and defines these YAML lists, any of which may be empty:
  NAME.args, NAME.env    the controller's own arguments and variables
  NAME.rules             its rights in the namespaces that it serves
  NAME.clusterRules      its rights on cluster-scoped kinds
  NAME.ownRules          its rights in the release's namespace
Its own alerts are the list in its alerts.yaml.

Values that a former release lacks are read as `(.Values.x).y`, so that `helm upgrade --reuse-values` works.
*/}}

{{- define "handover.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- default $name .Values.fullnameOverride | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{/* For objects outside the release's namespace, where two releases of one name would otherwise collide. */}}
{{- define "handover.globalName" -}}
{{ include "handover.fullname" . }}:{{ .Release.Namespace }}
{{- end }}

{{- define "handover.release" -}}
{{ .Release.Namespace }}/{{ .Release.Name }}
{{- end }}

{{- define "handover.serviceAccountName" -}}
{{- if .Values.serviceAccount.create -}}
{{ default (include "handover.fullname" .) .Values.serviceAccount.name }}
{{- else -}}
{{ required "serviceAccount.name is needed when serviceAccount.create is false" .Values.serviceAccount.name }}
{{- end -}}
{{- end }}

{{- define "handover.selectorLabels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "handover.controllerLabels" -}}
{{ include "handover.selectorLabels" . }}
app.kubernetes.io/component: controller
{{- end }}

{{- define "handover.labels" -}}
{{ include "handover.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/part-of: handover
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "handover.metadata" -}}
name: {{ include "handover.fullname" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "handover.labels" . | nindent 2 }}
{{- end }}

{{- define "handover.image" -}}
{{- with .Values.image -}}
{{- /* A number in a values file is a float, which would print as 2.0260101e+07. */ -}}
{{- $tag := ternary (int64 .tag) .tag (kindIs "float64" .tag) -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ default $.Chart.AppVersion $tag }}{{ end }}
{{- end -}}
{{- end }}

{{/* The release that owns an object, as NAMESPACE/NAME, if any. */}}
{{- define "handover.owner" -}}
{{- $annotations := dig "metadata" "annotations" dict . }}
{{- with get $annotations "meta.helm.sh/release-name" }}{{ get $annotations "meta.helm.sh/release-namespace" }}/{{ . }}{{ end }}
{{- end }}

{{/* The other release that owns a cluster-scoped object, if any. Takes root, apiVersion, kind and name. */}}
{{- define "handover.otherOwner" -}}
{{- $owner := include "handover.owner" (lookup .apiVersion .kind "" .name) }}
{{- if ne $owner (include "handover.release" .root) }}{{ $owner }}{{ end }}
{{- end }}

{{- define "handover.crdOwner" -}}
{{ include "handover.otherOwner" (merge (dict "apiVersion" "apiextensions.k8s.io/v1" "kind" "CustomResourceDefinition") .) }}
{{- end }}

{{/* The CRDs in crd/*.yaml. They are templates, so that upgrades reach them. Those of another release are left to it. */}}
{{- define "handover.crds" -}}
{{- if .Values.crds.enabled }}
{{- range $path, $_ := .Files.Glob "crd/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- $_ := set $crd.metadata "labels" (include "handover.labels" $ | fromYaml) }}
{{- if $.Values.crds.keep }}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{- end }}
{{- if not (include "handover.crdOwner" (dict "root" $ "name" $crd.metadata.name)) }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* A note on objects that were left to another release. Takes root, owner, what and objects. */}}
{{- define "handover.takeOver" }}

The release {{ .owner }} owns and upgrades {{ .what }}. If it is gone, take over, then upgrade:
  kubectl annotate --overwrite {{ .objects }} meta.helm.sh/release-name={{ .root.Release.Name }} meta.helm.sh/release-namespace={{ .root.Release.Namespace }}
{{- end }}

{{/*
Uninstalling deletes what a release's own manifest does not mark to be kept, whoever owns it by then. So another release
must be upgraded to a manifest that does, before anything is taken from it. Takes root, and any objects beside the CRDs.
*/}}
{{- define "handover.keepNotes" -}}
{{- $root := .root }}
{{- $objects := default list .objects }}
{{- if $root.Values.crds.enabled }}
{{- range $path, $_ := $root.Files.Glob "crd/*.yaml" }}
{{- $name := ($root.Files.Get $path | fromYaml).metadata.name }}
{{- $objects = append $objects (lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $name) }}
{{- end }}
{{- end }}
{{- $unkept := dict }}
{{- range $objects }}
{{- $owner := include "handover.owner" . }}
{{- if and $owner (ne $owner (include "handover.release" $root)) (not (hasKey .metadata.annotations "helm.sh/resource-policy")) }}
{{- $_ := set $unkept $owner (printf "%s %s/%s" (get $unkept $owner) (lower .kind) .metadata.name) }}
{{- end }}
{{- end }}
{{- range $owner, $names := $unkept }}

Uninstalling the release {{ $owner }} would DELETE these objects, even after you take them over. If it is still installed, first run:
  kubectl annotate --overwrite{{ $names }} helm.sh/resource-policy=keep
  helm upgrade {{ base $owner }} charts/{{ $root.Chart.Name }} --namespace {{ dir $owner }} --reuse-values --set crds.keep=true
{{- end }}
{{- end }}

{{- define "handover.crdNotes" -}}
{{- if .Values.crds.enabled }}
{{- range $path, $_ := .Files.Glob "crd/*.yaml" }}
{{- $name := ($.Files.Get $path | fromYaml).metadata.name }}
{{- with include "handover.crdOwner" (dict "root" $ "name" $name) }}
{{- include "handover.takeOver" (dict "root" $ "owner" . "what" $name "objects" (print "crd/" $name)) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* A role and its binding. Takes root, name, account, rules and, for a Role, namespace. */}}
{{- define "handover.grant" -}}
{{- if trim .rules }}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
{{- range list $kind (print $kind "Binding") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ . }}
metadata:
  name: {{ $.name | quote }}
  {{- with $.namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "handover.labels" $.root | nindent 4 }}
{{- if eq . $kind }}
rules:
  {{- trim $.rules | nindent 2 }}
{{- else }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $.name | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ $.account | quote }}, namespace: {{ $.root.Release.Namespace | quote }}}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- define "handover.leaseRules" -}}
{{- if .Values.leaderElection.enabled }}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "handover.fullname" . | quote }}]
  verbs: [get, update]
{{- end }}
{{- end }}

{{/*
The listed namespaces that are gone or being deleted, as a JSON list. No Role can be made there, which would fail
every upgrade. `helm template` finds no namespace at all, not even the release's.
*/}}
{{- define "handover.deletedNamespaces" -}}
{{- $deleted := list }}
{{- if and .Release.IsUpgrade .Values.namespaces .Values.rbac.create }}
{{- if lookup "v1" "Namespace" "" .Release.Namespace }}
{{- range uniq .Values.namespaces }}
{{- if ne (dig "status" "phase" "" (lookup "v1" "Namespace" "" .)) "Active" }}
{{- $deleted = append $deleted . }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $deleted }}
{{- end }}

{{- define "handover.namespaceNotes" -}}
{{- with include "handover.deletedNamespaces" . | fromJsonArray }}

These namespaces do not exist or are being deleted, so the controller has no rights there: {{ join ", " . }}.
Take them out of the value namespaces, or upgrade again once they exist. An empty list means all namespaces.
{{- end }}
{{- end }}

{{- define "handover.rbac" -}}
{{- $account := include "handover.serviceAccountName" . }}
{{- if .Values.serviceAccount.create }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "handover.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{- end }}
{{- if .Values.rbac.create }}
{{- $to := dict "root" . "account" $account "name" (include "handover.globalName" .) }}
{{- $rules := include (print .Chart.Name ".rules") . }}
{{- $clusterRules := include (print .Chart.Name ".clusterRules") . }}
{{- $deleted := include "handover.deletedNamespaces" . | fromJsonArray }}
{{- range uniq (default list .Values.namespaces) }}
{{- if not (has . $deleted) }}
{{- include "handover.grant" (merge (dict "namespace" . "rules" $rules) $to) }}
{{- end }}
{{- else }}
{{- $clusterRules = print $rules "\n" $clusterRules }}
{{- end }}
{{- include "handover.grant" (merge (dict "rules" $clusterRules) $to) }}
{{- $own := print (include (print .Chart.Name ".ownRules") .) "\n" (include "handover.leaseRules" .) }}
{{- include "handover.grant" (merge (dict "name" (include "handover.fullname" .) "namespace" .Release.Namespace "rules" $own) $to) }}
{{- end }}
{{- end }}

{{- define "handover.proxyEnv" -}}
{{- range $name, $key := dict "HTTPS_PROXY" "https" "HTTP_PROXY" "http" "NO_PROXY" "noProxy" }}
{{- with get $.Values.proxy $key }}
- {name: {{ $name }}, value: {{ quote . }}}
{{- end }}
{{- end }}
{{- end }}

{{- define "handover.deployment" -}}
{{- if and (gt (int .Values.replicaCount) 1) (not .Values.leaderElection.enabled) }}
{{- fail "replicaCount above 1 needs leaderElection.enabled" }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "handover.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicaCount }}
  {{- if not .Values.leaderElection.enabled }}
  # A rolling update would run two at once, with nothing to keep them apart.
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  {{- end }}
  selector:
    matchLabels:
      {{- include "handover.controllerLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "handover.controllerLabels" . | fromYaml) (include "handover.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "handover.serviceAccountName" . | quote }}
      enableServiceLinks: false
      securityContext: {{ toJson .Values.podSecurityContext }}
      {{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" "volumes" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        {{- $ours := dict "labelSelector" (dict "matchLabels" (include "handover.controllerLabels" . | fromYaml)) }}
        {{- $acrossNodes := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" }}
        {{- range default (list $acrossNodes) .Values.topologySpreadConstraints }}
        - {{ ternary . (merge dict . $ours) (hasKey . "labelSelector") | toJson }}
        {{- end }}
      containers:
        - name: controller
          image: {{ include "handover.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - run
            - --log-format={{ .Values.log.format }}
            - --log-level={{ .Values.log.level }}
            {{- with .Values.namespaces }}
            - --namespaces={{ join "," . }}
            {{- end }}
            {{- if .Values.leaderElection.enabled }}
            - --leader-elect
            - --lease-name={{ include "handover.fullname" . }}
            {{- end }}
            {{- include (print .Chart.Name ".args") . | trim | nindent 12 }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- $env := concat (include (print .Chart.Name ".env") . | fromYamlArray) (default list .Values.extraEnv) }}
          {{- with concat $env (include "handover.proxyEnv" . | fromYamlArray) }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: admin, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 5
          securityContext: {{ toJson .Values.securityContext }}
          resources: {{ toJson .Values.resources }}
          {{- with .Values.volumeMounts }}
          volumeMounts: {{ toJson . }}
          {{- end }}
{{- end }}

{{/* The settings of whichever monitor is enabled, or nothing. */}}
{{- define "handover.monitor" -}}
{{- if and .Values.serviceMonitor.enabled (.Values.podMonitor).enabled }}
{{- fail "enable serviceMonitor or podMonitor: both would scrape each replica twice" }}
{{- else if .Values.serviceMonitor.enabled }}
{{- toYaml .Values.serviceMonitor }}
{{- else if (.Values.podMonitor).enabled }}
{{- toYaml .Values.podMonitor }}
{{- end }}
{{- end }}

{{/* A ServiceMonitor or PodMonitor. Takes root, kind, name, job, namespace, selector and port. */}}
{{- define "handover.scrape" -}}
{{- $settings := include "handover.monitor" .root | fromYaml }}
---
apiVersion: monitoring.coreos.com/v1
kind: {{ .kind }}
metadata:
  {{- merge (dict "name" .name) (include "handover.metadata" .root | fromYaml) (pick $settings "labels") | toYaml | nindent 2 }}
spec:
  namespaceSelector: {matchNames: [{{ quote .namespace }}]}
  selector: {matchLabels: {{ toJson .selector }}}
  {{ ternary "endpoints" "podMetricsEndpoints" (eq .kind "ServiceMonitor") }}:
    - port: {{ quote .port }}
      interval: {{ default "30s" $settings.interval | quote }}
      # Our namespace label names the object that a series is about, not the controller's pod.
      honorLabels: true
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ quote .job }}}
        - {action: replace, targetLabel: handover_release, replacement: {{ include "handover.release" .root | quote }}}
{{- end }}

{{- define "handover.alerts" -}}
- alert: HandoverControllerDown
  # A standby replica is up too, so only a ready leader counts.
  expr: |
    max by (job, namespace, handover_release) (up{job="{{ .Chart.Name }}"})
      unless on (job, namespace, handover_release)
      (handover_leader{job="{{ .Chart.Name }}"} == 1 and handover_ready{job="{{ .Chart.Name }}"} == 1)
    or absent(up{job="{{ .Chart.Name }}"})
  for: 10m
  labels: {severity: critical}
  annotations:
    summary: No replica of {{ .Chart.Name }} is ready and leading, so its other alerts are blind
- alert: HandoverReconcilesFailing
  expr: |
    sum by (job, handover_release, controller) (rate(handover_reconciles_total{job="{{ .Chart.Name }}", result="error"}[10m]))
    / sum by (job, handover_release, controller) (rate(handover_reconciles_total{job="{{ .Chart.Name }}"}[10m]))
    > 0.5
  for: 30m
  labels: {severity: warning}
  annotations:
    summary: Most reconciles of {{ .Chart.Name }} fail
- alert: HandoverThrottled
  expr: |
    sum by (job, handover_release) (rate(handover_api_requests_total{job="{{ .Chart.Name }}", code="429"}[10m])) > 0
    {{- if eq .Chart.Name "kms-hsm" }}
    or sum by (job, handover_release) (rate(handover_api_requests_total{job="kms-hsm-agent", code="429"}[10m])) > 0
    {{- end }}
  for: 30m
  labels: {severity: warning}
  annotations:
    summary: The apiserver keeps throttling {{ .Chart.Name }}
{{- if ne .Chart.Name "kms-hsm" }}
- alert: HandoverWatchDown
  expr: max by (job, handover_release, resource, watched_namespace) (handover_watch_up{job="{{ .Chart.Name }}"}) == 0
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: '{{ .Chart.Name }} cannot watch {{ `{{ $labels.resource }} in {{ or $labels.watched_namespace "the cluster" }}` }}'
{{- end }}
{{ .Files.Get "alerts.yaml" }}
{{- end }}

{{- define "handover.prometheusRule" -}}
{{- $settings := .Values.prometheusRule }}
{{- $alerts := include "handover.alerts" . }}
{{- if include "handover.monitor" . }}
{{- /* Our monitors add this label, so each release can alert on its own series alone. */}}
{{- $alerts = replace "job=\"" (printf "handover_release=%q, job=\"" (include "handover.release" .)) $alerts }}
{{- end }}
{{- $names := list }}
{{- $rules := list }}
{{- range fromYamlArray $alerts }}
{{- $names = append $names .alert }}
{{- $page := ternary "runbook" "runbook_url" (empty $settings.runbookUrl) }}
{{- $_ := set .annotations $page (printf "%s#%s" (default (printf "docs/%s/troubleshooting.md" $.Chart.Name) $settings.runbookUrl) (lower .alert)) }}
{{- if not (has .alert $settings.disabled) }}
{{- $own := default dict (get (default dict $settings.overrides) .alert) }}
{{- $rules = append $rules (mergeOverwrite . (dict "labels" (default dict $settings.alertLabels | deepCopy)) $own) }}
{{- end }}
{{- end }}
{{- range concat (default list $settings.disabled) (keys (default dict $settings.overrides)) }}
{{- if not (has . $names) }}
{{- fail (printf "prometheusRule names %s, which is none of: %s" . (join ", " $names)) }}
{{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- merge (include "handover.metadata" . | fromYaml) (pick $settings "labels") | toYaml | nindent 2 }}
spec:
  groups:
    {{- list (dict "name" (print "handover-" .Chart.Name) "rules" $rules) | toYaml | nindent 4 }}
{{- end }}

{{- define "handover.monitoring" -}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "handover.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  # A replica that is not ready is the one whose metrics are wanted most.
  publishNotReadyAddresses: true
  selector:
    {{- include "handover.controllerLabels" . | nindent 4 }}
  ports:
    - {name: admin, port: 8080, targetPort: admin}
{{- if include "handover.monitor" . }}
{{- $scrape := dict "root" . "name" (include "handover.fullname" .) "job" .Chart.Name "namespace" .Release.Namespace "port" "admin" }}
{{- if .Values.serviceMonitor.enabled }}
{{- include "handover.scrape" (merge (dict "kind" "ServiceMonitor" "selector" (include "handover.selectorLabels" . | fromYaml)) $scrape) }}
{{- else }}
{{- include "handover.scrape" (merge (dict "kind" "PodMonitor" "selector" (include "handover.controllerLabels" . | fromYaml)) $scrape) }}
{{- end }}
{{- end }}
{{- if (.Values.prometheusRule).enabled }}
{{- include "handover.prometheusRule" . }}
{{- end }}
{{- end }}

{{/* Takes root, name and selector. */}}
{{- define "handover.networkPolicy" -}}
{{- if .root.Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- merge (dict "name" .name) (include "handover.metadata" .root | fromYaml) | toYaml | nindent 2 }}
spec:
  podSelector: {matchLabels: {{ toJson .selector }}}
  policyTypes: [Ingress, Egress]
  {{- /* A rule without peers would admit all. Without a rule only the node gets in, as the kubelet's probes must. */}}
  {{- with .root.Values.networkPolicy.metricsFrom }}
  ingress:
    - ports: [{port: admin}]
      from: {{ toJson . }}
  {{- else }}
  {{- if include "handover.monitor" .root }}
  {{- fail "networkPolicy would keep the monitor's Prometheus out: name its pods in networkPolicy.metricsFrom" }}
  {{- end }}
  ingress: []
  {{- end }}
  egress: {{ toJson .root.Values.networkPolicy.egress }}
{{- end }}
{{- end }}

{{- define "handover.policies" -}}
{{- if .Values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "handover.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  # A replica that is not ready does no work, and must not hold up a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "handover.controllerLabels" . | nindent 6 }}
{{- end }}
{{- $selector := include "handover.controllerLabels" . | fromYaml }}
{{- include "handover.networkPolicy" (dict "root" . "name" (include "handover.fullname" .) "selector" $selector) }}
{{- end }}

{{- define "handover.controller" -}}
{{ include "handover.rbac" . }}
{{ include "handover.deployment" . }}
{{ include "handover.monitoring" . }}
{{ include "handover.policies" . }}
{{- end }}
