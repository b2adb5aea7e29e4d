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
	count(path) == 3
	is_shared
}

allow if {
	affirmed
	data.plugin != "resource"
}

# The reserved paths are in the verdict, or else at the end of this policy. With neither, no path is shared.
is_shared if {
	is_array(paths.reserved)
	every pattern in patterns {
		not pattern in paths.reserved
	}
}

is_shared if {
	paths.reserved == false
	is_array(reserved)
	not is_reserved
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
	path[1] in {"@PRINTED@", "@REVISION@"}
}

# A list where pcr-store installs this policy: verdicts then stay small, and a new reservation binds earlier ones too.
reserved := @RESERVED@
