{{/*
What the Handover charts share. Edit charts/_handover.tpl; `cargo xtask gen` copies it into each chart.

A chart includes "handover.controller" and defines these YAML lists, any of which may be empty:
  NAME.args, NAME.env    the controller's own arguments and variables
  NAME.rules             its rights in the namespaces that it serves
  NAME.clusterRules      its rights on cluster-scoped kinds
  NAME.ownRules          its rights in the release's namespace
*/}}

{{- define "handover.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- default $name .Values.fullnameOverride | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{/* For objects outside the release's namespace, where two releases of one name would otherwise collide. */}}
{{- define "handover.globalName" -}}
{{ include "handover.fullname" . }}:{{ .Release.Namespace }}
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
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ default $.Chart.AppVersion .tag }}{{ end }}
{{- end -}}
{{- end }}

{{/* The CRDs in crd/*.yaml. They are templates, so that upgrades reach them. */}}
{{- define "handover.crds" -}}
{{- if .Values.crds.enabled }}
{{- range $path, $_ := .Files.Glob "crd/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- $_ := set $crd.metadata "labels" (include "handover.labels" $ | fromYaml) }}
{{- if $.Values.crds.keep }}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{- end }}
---
{{ toYaml $crd }}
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
{{- range uniq (default list .Values.namespaces) }}
{{- include "handover.grant" (merge (dict "namespace" . "rules" $rules) $to) }}
{{- else }}
{{- $clusterRules = print $rules "\n" $clusterRules }}
{{- end }}
{{- include "handover.grant" (merge (dict "rules" $clusterRules) $to) }}
{{- $own := print (include (print .Chart.Name ".ownRules") .) "\n" (include "handover.leaseRules" .) }}
{{- include "handover.grant" (merge (dict "name" (include "handover.fullname" .) "namespace" .Release.Namespace "rules" $own) $to) }}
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
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "handover.controllerLabels" . | nindent 14 }}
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
          {{- $env := concat (include (print .Chart.Name ".env") . | fromYamlArray) .Values.extraEnv }}
          {{- range $name, $value := dict "HTTPS_PROXY" .Values.proxy.https "HTTP_PROXY" .Values.proxy.http "NO_PROXY" .Values.proxy.noProxy }}
          {{- if $value }}
          {{- $env = append $env (dict "name" $name "value" $value) }}
          {{- end }}
          {{- end }}
          {{- with $env }}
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
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- merge (include "handover.metadata" . | fromYaml) (dict "labels" .Values.serviceMonitor.labels) | toYaml | nindent 2 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "handover.selectorLabels" . | nindent 6 }}
  endpoints:
    # Our namespace label names the object that a series is about, not the controller's pod.
    - {port: admin, interval: {{ .Values.serviceMonitor.interval | quote }}, honorLabels: true}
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
  selector:
    matchLabels:
      {{- include "handover.controllerLabels" . | nindent 6 }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "handover.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "handover.controllerLabels" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: admin}]
      from: {{ toJson .Values.networkPolicy.metricsFrom }}
  egress: {{ toJson .Values.networkPolicy.egress }}
{{- end }}
{{- end }}

{{- define "handover.controller" -}}
{{ include "handover.rbac" . }}
{{ include "handover.deployment" . }}
{{ include "handover.monitoring" . }}
{{ include "handover.policies" . }}
{{- end }}
