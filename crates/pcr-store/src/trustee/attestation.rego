# pcr-store's attestation policy, for the id default_cpu.
package policy

import rego.v1

# 33: the software is not recognized. 3: only approved software was loaded during boot.
default executables := 33

# Trustee accepts a quote from any key, so the key has to be checked here.
executables := 3 if {
	input.tpm.ak_public in query_reference_value("trusted_aks")
	approved(input.tpm)
}

# On Azure, the processor's signed report vouches for the vTPM's key.
executables := 3 if approved(input["az-snp-vtpm"].tpm)

# The values must belong to one combination. That each is approved by itself is not enough.
approved(tpm) if {
	tuples := query_reference_value("tpm_pcr_tuples")
	is_array(tuples)
	some tuple in tuples
	tuple.pcr04 == tpm.pcr04
	every claim, value in tuple {
		tpm[claim] == value
	}
}

trust_claims := {"executables": executables}
