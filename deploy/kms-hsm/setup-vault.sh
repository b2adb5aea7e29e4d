#!/usr/bin/env bash
# Sets up a Key Vault or a Managed HSM, a key in it, and the plugin's role on that key. Prints the key's URL.
# It can be run again: what exists is kept, and no second version of the key is made.
set -euo pipefail
shopt -s inherit_errexit

usage() {
  cat >&2 <<'TEXT'
Creates a vault, a key and the plugin's role on it, and prints the key's URL. It is safe to run again.

Usage: setup-vault.sh --name VAULT --resource-group GROUP --location REGION --principal OBJECT_ID [OPTIONS]

  --principal OBJECT_ID    the identity that the plugin signs in as; it may use the key, and not change it
  --admin OBJECT_ID        who may manage keys (default: the signed-in user)
  --key-name NAME          default: etcd
  --managed-hsm            create a Managed HSM, which is billed by the hour, instead of a Key Vault
  --security-domain FILE   where to save a new Managed HSM's security domain
  --wrapping-cert FILE     a certificate that protects the security domain; give 3 to 10, and any 2 recover it
  --aes                    create an AES key (Managed HSM only), which Azure's and OpenShift's plugins cannot use
TEXT
  exit 2
}

fail() {
  echo "error: $*" >&2
  exit 1
}

name='' group='' location='' principal='' admin='' domain_file=''
key=etcd hsm=false aes=false certs=()
while (($#)); do
  case $1 in
    --managed-hsm) hsm=true; shift; continue ;;
    --aes) aes=true; shift; continue ;;
  esac
  (($# >= 2)) || usage
  case $1 in
    --name) name=$2 ;;
    --resource-group) group=$2 ;;
    --location) location=$2 ;;
    --principal) principal=$2 ;;
    --admin) admin=$2 ;;
    --key-name) key=$2 ;;
    --security-domain) domain_file=$2 ;;
    --wrapping-cert) certs+=("$2") ;;
    *) usage ;;
  esac
  shift 2
done
[[ $name && $group && $location && $principal ]] || usage
principal=${principal,,}
if $aes && ! $hsm; then fail "--aes needs --managed-hsm"; fi

# Windows' az ends its lines with CRLF, also under WSL and Git Bash.
query() {
  az "$@" --output tsv | tr -d '\r'
}

run() {
  az "$@" --output none
}

# A new role takes minutes to reach the vault.
patiently() {
  for _ in {1..30}; do
    if "$@"; then return; fi
    sleep 10
  done
  fail "gave up on: $*"
}

check_domain_options() {
  [[ $domain_file && ${#certs[@]} -ge 3 ]] || fail "a new Managed HSM needs --security-domain and 3 --wrapping-cert"
  [[ ! -e $domain_file ]] || fail "$domain_file exists, and may be the only way to recover another HSM"
}

make_vault() {
  local found
  found=$(query keyvault list --resource-group "$group" --resource-type vault --query "[?name=='$name'].id")
  if [[ ! $found ]]; then
    run keyvault create --name "$name" --resource-group "$group" --location "$location" --sku premium \
      --enable-rbac-authorization true --enable-purge-protection true --retention-days 90
  fi
  vault_id=$(query keyvault show --name "$name" --query id)
  run role assignment create --assignee-object-id "$admin" --role "Key Vault Crypto Officer" --scope "$vault_id"
}

make_hsm() {
  local found state
  found=$(query keyvault list --resource-group "$group" --resource-type hsm --query "[?name=='$name'].id")
  if [[ ! $found ]]; then
    check_domain_options
    run keyvault create --hsm-name "$name" --resource-group "$group" --location "$location" \
      --administrators "$admin" --enable-purge-protection true --retention-days 90
  fi
  state=$(query keyvault show --hsm-name "$name" --query properties.securityDomainProperties.activationStatus)
  if [[ $state != Active ]]; then
    check_domain_options
    run keyvault security-domain download --hsm-name "$name" --sd-wrapping-keys "${certs[@]}" --sd-quorum 2 \
      --security-domain-file "$domain_file"
    echo "Keep $domain_file and the certificates' keys offline: nothing else can recover this HSM." >&2
  fi
  grant_in_hsm "$admin" "Managed HSM Crypto User" /keys
}

# Takes a principal, a role and a scope.
held_in_hsm() {
  query keyvault role assignment list --hsm-name "$name" --assignee-object-id "$1" --role "$2" --scope "$3" \
    --query "[?scope=='$3'].id"
}

grant_in_hsm() {
  local held
  held=$(held_in_hsm "$@")
  [[ $held ]] || patiently run keyvault role assignment create --hsm-name "$name" --assignee-object-id "$1" \
    --role "$2" --scope "$3"
}

# Takes a role's name, the actions that it was found to have, and those that it should have.
check_role() {
  local role=$1 found=$2
  shift 2
  [[ $(sort <<<"$found") == "$(printf '%s\n' "$@" | sort)" ]] ||
    fail "the role $role exists, and allows other actions than $*"
}

json_list() {
  local list
  printf -v list '"%s", ' "$@"
  echo "[${list%, }]"
}

# Removing it here could stop the apiservers' writes, as the new role is not yet in force.
advise_removal() {
  cat >&2 <<TEXT
warning: the plugin's identity still has the role $1, with which it can disable the key.
Give the new role 15 minutes to take effect, remove the old one, and then run kms-hsm check on a node:
  $2
TEXT
}

grant_plugin_in_hsm() {
  local role="kms-hsm plugin" wide="Managed HSM Crypto User" found
  # A later version of the key may be of the other type: RSA encrypts, and AES wraps.
  local actions=(Microsoft.KeyVault/managedHsm/keys/{read,encrypt,decrypt,wrap,unwrap}/action)
  found=$(query keyvault role definition list --hsm-name "$name" \
    --query "[?roleName=='$role'].permissions[].[actions, dataActions][][]")
  if [[ $found ]]; then
    check_role "$role" "$found" "${actions[@]}"
  else
    run keyvault role definition create --hsm-name "$name" --role-definition "{\"roleName\": \"$role\",
      \"description\": \"Uses a key, and cannot change it.\", \"actions\": [], \"notActions\": [],
      \"dataActions\": $(json_list "${actions[@]}"), \"notDataActions\": []}"
  fi
  grant_in_hsm "$principal" "$role" "/keys/$key"
  found=$(held_in_hsm "$principal" "$wide" "/keys/$key")
  [[ ! $found ]] || advise_removal "$wide" "az keyvault role assignment delete --hsm-name $name \
--assignee-object-id $principal --role '$wide' --scope /keys/$key"
}

grant_plugin_in_vault() {
  # A role's name must be unique in the tenant, as a vault's is.
  local role="kms-hsm plugin for $name" wide="Key Vault Crypto User" group_id=${vault_id%/providers/*} found
  local actions=(Microsoft.KeyVault/vaults/keys/{read,encrypt/action,decrypt/action})
  found=$(query role definition list --name "$role" --scope "$group_id" \
    --query "[].permissions[].[actions, dataActions][][]")
  if [[ $found ]]; then
    check_role "$role" "$found" "${actions[@]}"
  else
    run role definition create --role-definition "{\"Name\": \"$role\",
      \"Description\": \"Uses a key, and cannot change it.\", \"Actions\": [],
      \"DataActions\": $(json_list "${actions[@]}"), \"AssignableScopes\": [\"$group_id\"]}"
  fi
  patiently run role assignment create --assignee-object-id "$principal" --assignee-principal-type ServicePrincipal \
    --role "$role" --scope "$vault_id/keys/$key"
  found=$(query role assignment list --role "$wide" --scope "$vault_id/keys/$key" \
    --query "[?principalId=='$principal'].id")
  [[ ! $found ]] || advise_removal "$wide" "az role assignment delete --ids $found"
}

[[ $admin ]] || admin=$(query ad signed-in-user show --query id)
[[ ${admin,,} != "$principal" ]] || fail "--admin manages the keys, so it cannot be the --principal"
if $hsm; then
  place=(--hsm-name "$name")
  make_hsm
else
  place=(--vault-name "$name")
  make_vault
fi

found=$(patiently query keyvault key list "${place[@]}" --query "[?name=='$key'].kid")
if [[ ! $found ]]; then
  kind=(--kty RSA-HSM --size 3072 --ops encrypt decrypt)
  if $aes; then kind=(--kty oct-HSM --size 256 --ops wrapKey unwrapKey); fi
  run keyvault key create "${place[@]}" --name "$key" "${kind[@]}"
fi

# Azure's own roles allow too much or too little: Crypto User can disable a key, and on a Managed HSM delete it, while
# Crypto Service Encryption User cannot decrypt.
if $hsm; then grant_plugin_in_hsm; else grant_plugin_in_vault; fi
query keyvault key show "${place[@]}" --name "$key" --query key.kid
