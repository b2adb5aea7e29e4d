{{ include "handover.crds" . }}
