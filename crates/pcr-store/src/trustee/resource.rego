# pcr-store's resource policy. Trustee's own default hands resources to a node that failed attestation.
package policy

import rego.v1

default allow := false

verdict := input.submods.cpu0

affirmed if verdict["ear.status"] == "affirming"

# From pcr-store's attestation policy. Without it, no resource is served.
paths := verdict["handover.resources"]

path := data["resource-path"]

# Every pattern that matches the path.
patterns contains concat("/", [repository, type, tag]) if {
	count(path) == 3
	some repository in {path[0], "*"}
	some type in {path[1], "*"}
	some tag in {path[2], "*"}
}

# A path that this key names.
allow if {
	affirmed
	some pattern in patterns
	pattern in paths.named
}

# A path that no key names or has named.
allow if {
	affirmed
	is_array(paths.reserved)
	count(path) == 3
	not is_reserved
}

allow if {
	affirmed
	data.plugin != "resource"
}

is_reserved if {
	some pattern in patterns
	pattern in paths.reserved
}

is_reserved if {
	some line in reserved
	some pattern in patterns
	contains(line, concat("", [" ", pattern, " "]))
}

# Tells pcr-store's own test which policy this is. Trustee stores nothing under a path of two parts.
allow if {
	data.plugin == "resource"
	count(path) == 2
	path[0] == "handover-policy"
	path[1] in {"@TEMPLATE@", "@REVISION@"}
}

# Filled in where pcr-store installs this policy, so that a new reservation also binds verdicts from before it.
reserved := [
@RESERVED@]
