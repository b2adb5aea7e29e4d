# pcr-store's resource policy. Trustee's own default hands resources to a node that failed attestation.
package policy

import rego.v1

default allow := false

allow if input.submods.cpu0["ear.status"] == "affirming"
