# Releases one controller, by a tag such as kms-hsm-v0.2.0. CONTRIBUTING.md lists what the repository must be given.
name: Release

on:
  push:
    tags: [cert-rotation-v*, ac-finalizer-v*, kms-hsm-v*, pcr-store-v*]

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  REGISTRY: ${{ vars.REGISTRY }}

jobs:
  plan:
    runs-on: ubuntu-24.04
    outputs:
      name: ${{ steps.tag.outputs.name }}
      version: ${{ steps.tag.outputs.version }}
      host: ${{ steps.tag.outputs.host }}
      own-token: ${{ steps.tag.outputs.own-token }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Check that the tag, the crate, the chart and the image agree, and that there is a login
        id: tag
        env:
          HAS_LOGIN: ${{ secrets.REGISTRY_USERNAME != '' && secrets.REGISTRY_PASSWORD != '' }}
        run: .github/release-plan.sh "$GITHUB_REF_NAME" >> "$GITHUB_OUTPUT"

  check:
    needs: plan
    uses: ./.github/workflows/ci.yml

  # Apart from the jobs that can publish, because it builds and runs a tool.
  sbom:
    needs: plan
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: List the crates, which a scan of a static binary would not find
        env:
          NAME: ${{ needs.plan.outputs.name }}
        run: |
          rustup default stable
          cargo install --locked cargo-cyclonedx --version "^0.5"
          cargo cyclonedx --format json --target all
          mv "crates/$NAME/"*.json sbom.cdx.json
      - uses: actions/upload-artifact@v7
        with:
          name: sbom
          path: sbom.cdx.json
          if-no-files-found: error

  # Each on its own processor: an optimised build takes hours under emulation.
  image:
    needs: [plan, check]
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: docker/setup-buildx-action@v4
      - &login
        uses: docker/login-action@v4
        with:
          registry: ${{ needs.plan.outputs.host }}
          username: ${{ needs.plan.outputs.own-token == 'true' && github.actor || secrets.REGISTRY_USERNAME }}
          password: ${{ needs.plan.outputs.own-token == 'true' && github.token || secrets.REGISTRY_PASSWORD }}
      - uses: docker/build-push-action@v7
        id: build
        with:
          context: .
          file: deploy/${{ needs.plan.outputs.name }}/Containerfile
          platforms: linux/${{ matrix.arch }}
          outputs: type=image,name=${{ env.REGISTRY }}/${{ needs.plan.outputs.name }},push-by-digest=true,name-canonical=true,push=true
          labels: |
            org.opencontainers.image.source=${{ github.server_url }}/${{ github.repository }}
            org.opencontainers.image.revision=${{ github.sha }}
      - name: Note the digest
        env:
          DIGEST: ${{ steps.build.outputs.digest }}
        run: echo "$DIGEST" > "${{ matrix.arch }}.digest"
      - uses: actions/upload-artifact@v7
        with:
          name: digest-${{ matrix.arch }}
          path: ${{ matrix.arch }}.digest

  publish:
    needs: [plan, image, sbom]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
      # Signing takes this workflow's identity in place of a key.
      id-token: write
    env:
      NAME: ${{ needs.plan.outputs.name }}
      VERSION: ${{ needs.plan.outputs.version }}
      IMAGE: ${{ vars.REGISTRY }}/${{ needs.plan.outputs.name }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          pattern: "{sbom,digest-*}"
          merge-multiple: true
      - uses: docker/setup-buildx-action@v4
      - uses: azure/setup-helm@v5
      - uses: sigstore/cosign-installer@v4.1.2
      - *login
      - name: Join the images, sign them, and attach the SBOM
        run: |
          docker buildx imagetools create --tag "$IMAGE:$VERSION" "$IMAGE@$(cat amd64.digest)" "$IMAGE@$(cat arm64.digest)"
          digest=$(docker buildx imagetools inspect "$IMAGE:$VERSION" --format '{{json .Manifest}}' | jq --raw-output .digest)
          cosign sign --yes --recursive "$IMAGE@$digest"
          cosign attest --yes --type cyclonedx --predicate sbom.cdx.json "$IMAGE@$digest"
          echo "Image: \`$IMAGE:$VERSION@$digest\`" > notes.md
      - name: Push the chart, and sign it
        run: |
          sed --in-place "s|repository: localhost/handover/$NAME|repository: $IMAGE|" "charts/$NAME/values.yaml"
          helm package "charts/$NAME"
          helm push "$NAME-$VERSION.tgz" "oci://$REGISTRY/charts" 2>&1 | tee pushed
          digest=$(sed -n 's/^Digest: //p' pushed)
          cosign sign --yes "$REGISTRY/charts/$NAME@$digest"
          echo "Chart: \`oci://$REGISTRY/charts/$NAME@$digest\`" >> notes.md
      - name: Announce it
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --title "$NAME $VERSION" --notes-file notes.md "$NAME-$VERSION.tgz" sbom.cdx.json
