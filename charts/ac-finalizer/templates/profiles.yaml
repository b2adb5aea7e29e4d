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

{{/* The other release that owns a profile, if any. Takes root and name. */}}
{{- define "ac-finalizer.profileOwner" -}}
{{- if .root.Capabilities.APIVersions.Has "credentials.handover.dev/v1alpha1/ConsumerProfile" }}
{{- include "handover.otherOwner" (merge (dict "apiVersion" "credentials.handover.dev/v1alpha1" "kind" "ConsumerProfile") .) }}
{{- end }}
{{- end }}

{{- define "ac-finalizer.profileNotes" -}}
{{- if .Values.profiles.create }}
{{- $byOwner := dict }}
{{- $served := .Capabilities.APIVersions.Has "credentials.handover.dev/v1alpha1/ConsumerProfile" }}
{{- $helm3 := hasPrefix "v3." .Capabilities.HelmVersion.Version }}
{{- range $name, $profile := include "ac-finalizer.profiles" . | fromYaml }}
{{- with include "ac-finalizer.profileOwner" (dict "root" $ "name" $name) }}
{{- $_ := set $byOwner . (print (get $byOwner .) " " $name) }}
{{- else }}
{{- if and $served $helm3 }}
{{- $live := lookup "credentials.handover.dev/v1alpha1" "ConsumerProfile" "" $name }}
{{- if and (dig "metadata" "annotations" "helm.sh/hook" "" $live) (ne (toJson $live.spec) (mergeOverwrite (deepCopy $live.spec) $profile.spec | toJson)) }}

Helm 3 does not change a profile while it adopts it from a hook. To be sure of {{ $name }}, run:
  kubectl patch consumerprofile {{ $name }} --type=json --patch '{{ list (dict "op" "replace" "path" "/spec" "value" $profile.spec) | toJson }}'
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- range $owner, $names := $byOwner }}
{{- include "handover.takeOver" (dict "root" $ "owner" $owner "what" "some profiles" "objects" (print "consumerprofiles" $names)) }}
{{- end }}
{{- end }}
{{- end }}

{{- if .Values.profiles.create }}
{{- $served := .Capabilities.APIVersions.Has "credentials.handover.dev/v1alpha1/ConsumerProfile" }}
{{- range $name, $profile := include "ac-finalizer.profiles" . | fromYaml }}
{{- $owner := include "ac-finalizer.profileOwner" (dict "root" $ "name" $name) }}
{{- if and $owner (hasKey (default dict $.Values.profiles.extra) $name) }}
{{- fail (printf "profiles.extra.%s belongs to the release %s: give yours another name, or set profiles.create=false" $name $owner) }}
{{- else if not $owner }}
---
apiVersion: credentials.handover.dev/v1alpha1
kind: ConsumerProfile
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "handover.labels" $ | nindent 4 }}
  {{- if and $.Values.crds.enabled (not $served) }}
  # Helm cannot make an object in the same step as its definition. The next upgrade adopts what this hook makes.
  # Helm waits for that definition only with --wait.
  # A rollback to this revision deletes what was adopted, so the hook runs then too.
  annotations:
    helm.sh/hook: post-install,post-upgrade,post-rollback
    meta.helm.sh/release-name: {{ quote $.Release.Name }}
    meta.helm.sh/release-namespace: {{ quote $.Release.Namespace }}
  {{- end }}
spec:
  {{- toYaml $profile.spec | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
