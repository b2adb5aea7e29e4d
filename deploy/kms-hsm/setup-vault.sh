#!/usr/bin/env bash
# Sets up a Key Vault or a Managed HSM, a key in it, and the plugin's role on that key. Prints the key's URL.
# It can be run again: what exists is kept, and no second version of the key is made.
set -euo pipefail
shopt -s inherit_errexit

usage() {
  cat >&2 <<'TEXT'
Usage: setup-vault.sh --name VAULT --resource-group GROUP --location REGION --principal OBJECT_ID [OPTIONS]

  --principal OBJECT_ID    the identity that the plugin signs in as
  --admin OBJECT_ID        who may manage keys (default: the signed-in user)
  --key-name NAME          default: etcd
  --managed-hsm            make a Managed HSM, which is billed by the hour, in place of a Key Vault
  --security-domain FILE   where to save a new Managed HSM's security domain
  --wrapping-cert FILE     a certificate to protect that with; give 3 to 10, of which 2 recover it
  --aes                    make an AES key (Managed HSM only), which the existing plugins cannot read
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
if $aes && ! $hsm; then fail "--aes needs --managed-hsm"; fi

query() {
  az "$@" --output tsv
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
  grant_in_hsm "$admin" /keys
}

grant_in_hsm() {
  local held role=(--hsm-name "$name" --assignee-object-id "$1" --role "Managed HSM Crypto User" --scope "$2")
  held=$(query keyvault role assignment list "${role[@]}" --query '[].id')
  [[ $held ]] || run keyvault role assignment create "${role[@]}"
}

[[ $admin ]] || admin=$(query ad signed-in-user show --query id)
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

# The role covers this key alone: on a Managed HSM it can also delete.
if $hsm; then
  grant_in_hsm "$principal" "/keys/$key"
else
  run role assignment create --assignee-object-id "$principal" --assignee-principal-type ServicePrincipal \
    --role "Key Vault Crypto User" --scope "$vault_id/keys/$key"
fi
query keyvault key show "${place[@]}" --name "$key" --query key.kid
