{{- define "kms-hsm.agentRules" -}}
- {apiGroups: [kms.handover.dev], resources: [etcdencryptions], verbs: [get, list, watch]}
- {apiGroups: [kms.handover.dev], resources: [keyringreports], verbs: [create, patch]}
{{- end }}

{{- $name := print (include "handover.fullname" .) "-agent" }}
{{- $account := default $name .Values.agent.serviceAccount.name }}
{{- if .Values.serviceAccount.create }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ quote $account }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "handover.labels" . | nindent 4 }}
{{- end }}
{{- if .Values.rbac.create }}
{{- $role := print (include "handover.globalName" .) ":agent" }}
{{- include "handover.grant" (dict "root" . "name" $role "account" $account "rules" (include "kms-hsm.agentRules" .)) }}
{{- end }}
{{- if .Values.agent.enabled }}
{{- $selector := set (include "handover.selectorLabels" . | fromYaml) "app.kubernetes.io/component" "agent" }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "handover.labels" . | nindent 4 }}
spec:
  selector: {matchLabels: {{ toJson $selector }}}
  template:
    metadata:
      labels:
        {{- merge (dict "app.kubernetes.io/component" "agent") (include "handover.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ quote $account }}
      enableServiceLinks: false
      securityContext: {{ toJson .Values.agent.podSecurityContext }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- range $key := list "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values.agent $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: agent
          image: {{ include "handover.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - agent
            - --keyring=/keyring/{{ base .Values.agent.keyring }}
            - --plugin-addr=unix:///socket/{{ base .Values.agent.pluginSocket }}
            {{- with .Values.agent.encryptionConfig }}
            - {{ print "--encryption-config=" . | quote }}
            {{- end }}
            - --log-format={{ .Values.log.format }}
            - --log-level={{ .Values.log.level }}
            {{- range .Values.agent.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- range .Values.agent.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: admin, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            timeoutSeconds: 5
          securityContext: {{ toJson .Values.securityContext }}
          resources: {{ toJson .Values.agent.resources }}
          volumeMounts:
            - {name: keyring, mountPath: /keyring}
            - {name: socket, mountPath: /socket, readOnly: true}
            {{- with .Values.agent.encryptionConfig }}
            - {name: encryption-config, mountPath: {{ dir . | quote }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: keyring, hostPath: {path: {{ dir .Values.agent.keyring | quote }}, type: DirectoryOrCreate}}
        - {name: socket, hostPath: {path: {{ dir .Values.agent.pluginSocket | quote }}, type: DirectoryOrCreate}}
        {{- with .Values.agent.encryptionConfig }}
        {{- if or (not (isAbs .)) (eq (dir .) "/") }}
        {{- fail "agent.encryptionConfig must be the absolute path of a file in a folder" }}
        {{- end }}
        - {name: encryption-config, hostPath: {path: {{ dir . | quote }}, type: DirectoryOrCreate}}
        {{- end }}
{{- include "handover.networkPolicy" (dict "root" . "name" $name "selector" $selector) }}
{{- if include "handover.monitor" . }}
{{- $pods := dict "namespace" .Release.Namespace "selector" $selector "port" "admin" }}
{{- include "handover.scrape" (merge (dict "root" . "kind" "PodMonitor" "name" $name "job" "kms-hsm-agent") $pods) }}
{{- end }}
{{- end }}
