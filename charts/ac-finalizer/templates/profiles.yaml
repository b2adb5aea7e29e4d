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

{{/* Whether a profile in the cluster lacks something of a spec. Takes name and spec. */}}
{{- define "ac-finalizer.profileDiffers" -}}
{{- $live := (lookup "credentials.handover.dev/v1alpha1" "ConsumerProfile" "" .name).spec }}
{{- if and $live (ne (toJson $live) (mergeOverwrite (deepCopy $live) .spec | toJson)) }}true{{ end }}
{{- end }}

{{- define "ac-finalizer.keepNotes" -}}
{{- $live := list }}
{{- if .Capabilities.APIVersions.Has "credentials.handover.dev/v1alpha1/ConsumerProfile" }}
{{- $live = default list (lookup "credentials.handover.dev/v1alpha1" "ConsumerProfile" "" "").items }}
{{- end }}
{{- include "handover.keepNotes" (dict "root" . "objects" $live) }}
{{- $wanted := ternary (include "ac-finalizer.profiles" . | fromYaml) dict .Values.profiles.create }}
{{- $unwanted := list }}
{{- range $live }}
{{- $isOurs := eq (include "handover.owner" .) (include "handover.release" $) }}
{{- if and $isOurs (dig "metadata" "annotations" "helm.sh/resource-policy" "" .) (not (hasKey $wanted .metadata.name)) }}
{{- $unwanted = append $unwanted .metadata.name }}
{{- end }}
{{- end }}
{{- with $unwanted }}

This release no longer has some profiles, nor the right to read their kinds. Unless another release needs them, run:
  kubectl delete consumerprofiles {{ join " " . }}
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
{{- if and (dig "metadata" "annotations" "helm.sh/hook" "" $live) (include "ac-finalizer.profileDiffers" (dict "name" $name "spec" $profile.spec)) }}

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
{{- if and $owner (hasKey (default dict $.Values.profiles.extra) $name) (include "ac-finalizer.profileDiffers" (dict "name" $name "spec" $profile.spec)) }}
{{- fail (printf "profiles.extra.%s belongs to the release %s: give yours another name, set profiles.create=false or, if that release is gone, run: kubectl delete consumerprofile %s" $name $owner $name) }}
{{- else if not $owner }}
---
apiVersion: credentials.handover.dev/v1alpha1
kind: ConsumerProfile
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "handover.labels" $ | nindent 4 }}
  annotations:
    # Another release may rely on it, or have taken it over.
    helm.sh/resource-policy: keep
  {{- if and $.Values.crds.enabled (not $served) }}
    # Helm cannot make an object in the same step as its definition. The next upgrade adopts what this hook makes.
    # Helm waits for that definition only with --wait.
    # A rollback to this revision must bring back this revision's profiles, so the hook runs then too.
    helm.sh/hook: post-install,post-upgrade,post-rollback
    meta.helm.sh/release-name: {{ quote $.Release.Name }}
    meta.helm.sh/release-namespace: {{ quote $.Release.Namespace }}
  {{- end }}
spec:
  {{- toYaml $profile.spec | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
