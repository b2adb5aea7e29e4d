#!/bin/sh
# Starts a managed Trustee. The arguments: the program, the folders of its configuration and storage, its admin schema.
set -eu
kbs=$1 config=$2 storage=$3 schema=$4

# Where there is no policy, Trustee would store its own, which serves every TPM.
seed() {
  mkdir -p "$storage/$2"
  [ -s "$storage/$2/$1" ] || cat "$config/$1" >"$storage/$2/$1"
}
seed resource-policy.rego kbs
seed default_cpu.rego attestation_service_policy

# Tags do not tell the schema: some builds of v0.20.0 have the later one. The program names the one that it reads.
if [ "$schema" = Personas ] || { [ "$schema" = any ] && ! grep -qF AuthenticatedAuthorization "$kbs"; }; then
  exec "$kbs" --config-file "$config/kbs-config-personas.toml"
fi
exec "$kbs" --config-file "$config/kbs-config.toml"
