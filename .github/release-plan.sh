#!/usr/bin/env bash
# Prints the name, version, registry host and login of the release that a tag asks for, or says why there can be none.
set -euo pipefail
cd "$(dirname "$0")/.."

tag=${1:?give a tag, such as kms-hsm-v0.2.0}
: "${REGISTRY:?set the repository variable REGISTRY to HOST/PATH}"
name=${tag%-v[0-9]*}
version=${tag#"$name"-v}

refuse() {
  echo "error: $*" >&2
  exit 1
}

agrees() {
  [[ $2 == "$version" ]] || refuse "the tag says $version, and $1 says $2"
}

[[ $name != "$tag" && -f charts/$name/Chart.yaml ]] || refuse "$tag is not NAME-vVERSION of a controller"
agrees "the crate" "$(cargo pkgid --package "$name" | sed 's/.*[#@]//')"
agrees "the chart's version" "$(sed -n 's/^version: //p' "charts/$name/Chart.yaml")"
agrees "the chart's appVersion" "$(sed -n 's/^appVersion: //p' "charts/$name/Chart.yaml")"
agrees "the Containerfile" "$(sed -n 's/.*image\.version="\([^"]*\)".*/\1/p' "deploy/$name/Containerfile")"

host=${REGISTRY%%/*}
own_token=false
if [[ ${HAS_LOGIN-} != true ]]; then
  # The workflow's own token can write to the repository, so no other registry may see it.
  [[ $host == ghcr.io ]] || refuse "$host needs the secrets REGISTRY_USERNAME and REGISTRY_PASSWORD"
  own_token=true
fi
printf 'name=%s\nversion=%s\nhost=%s\nown-token=%s\n' "$name" "$version" "$host" "$own_token"
