# What a managed Trustee starts with: it serves nothing until it is given a resource policy.
package policy

import rego.v1

default allow := false

# Tells pcr-store's own test which policy this is. Trustee stores nothing under a path of two parts.
allow if {
	data.plugin == "resource"
	data["resource-path"] == ["handover-policy", "closed"]
}
