name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/ci.yml

  draft:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
      id-token: write
      attestations: write
    env:
      VERSION: ${{ github.ref_name }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      # Nothing that another run has built goes into a release.
      - uses: actions/setup-go@v6
        with: {go-version: "1.26", check-latest: true, cache: false}
      - run: make vulncheck dist
      - name: Build again elsewhere, and compare
        run: |
          git worktree add --detach "$RUNNER_TEMP/again"
          GOCACHE="$RUNNER_TEMP/go-cache" make -C "$RUNNER_TEMP/again" dist
          diff dist/SHA256SUMS "$RUNNER_TEMP/again/dist/SHA256SUMS"
      - uses: actions/attest-build-provenance@v3
        with: {subject-checksums: dist/SHA256SUMS}
      - name: Draft the release, for a maintainer to publish
        env:
          GH_TOKEN: ${{ github.token }}
          PRERELEASE: ${{ contains(github.ref_name, '-') }}
        run: |
          gh release create "$VERSION" --draft --verify-tag --prerelease="$PRERELEASE" \
            --notes "Built with $(go env GOVERSION). CHANGELOG.md has the changes." dist/*
