#!/bin/sh
# Builds the archives, packages, chart, bills of materials and checksums of a release.
# One commit and one release of Go always give the same bytes. "dist.sh tools" only fetches what that needs.
#
#   VERSION   default: what package/version.sh makes of the checkout
#   ARCHES    default: amd64 arm64
#   DIST      the output folder; default: dist
set -eu
umask 022
cd "$(dirname "$0")/.."

nfpm=$(.ci/tool nfpm)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# Nothing in the builder's own environment may shape the result. An empty GOFLAGS would let "go env -w" back in.
export CGO_ENABLED=0 GOFLAGS='-trimpath -buildvcs=false' GOAMD64=v1 GOARM64=v8.0 GOWORK=off TZ=UTC LC_ALL=C
unset GZIP TAR_OPTIONS
go -C e2e build -o "$work/release" ./release
[ "${1:-}" != tools ] || exit 0

tar=$(command -v gtar || echo tar)
if ! "$tar" --version | grep -q 'GNU tar'; then
	echo "This tar cannot fix the order and times of an archive's files; install GNU tar, as tar or gtar." >&2
	exit 1
fi

VERSION=$(deploy/package/version.sh)
VERSION=${VERSION#v}
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --no-show-signature --format=%ct 2>/dev/null || date +%s)}
export VERSION SOURCE_DATE_EPOCH

# build FILE compiles kproxy, for the system that GOOS and GOARCH name.
build() {
	go build -o "$1" -ldflags "-s -w -X github.com/kproxy/kproxy/internal/support/version.release=v$VERSION" ./cmd/kproxy
}

# pack FOLDER FILE writes an archive that shows nothing of who made it, or when.
pack() {
	chmod -R u=rwX,go=rX,a-s "$1"
	"$tar" -C "${1%/*}" --format=gnu --sort=name --mtime="@$SOURCE_DATE_EPOCH" --owner=0 --group=0 --numeric-owner -cf "$work/packed" "${1##*/}"
	gzip -9 --no-name <"$work/packed" >"$work/out/$2"
}

# What every architecture gets. The folders are those of the source, so that the manual's links hold.
common=$work/common
mkdir -p "$work/out" "$common/completions"
cp deploy/package/* "$work"
cp -RL ./*.md config.example.yaml config.schema.json docs deploy "$common"
find . -maxdepth 1 -name 'LICENSE*' -exec cp {} "$common" \;
rm -r "$common/deploy/dist.sh" "$common/deploy/package"
"$work/release" unlink "$common" .

build "$work/native"
for shell in bash fish zsh; do
	"$work/native" completion $shell >"$common/completions/kproxy.$shell"
done

(GOFLAGS="$GOFLAGS -tags=man" && build "$work/with-man")
"$work/with-man" man "$common/man"
gzip -9 --no-name "$common"/man/*/*

# An image's tag cannot hold a plus sign.
sed -e "s/^version: .*/version: $VERSION/" -e "s/^appVersion: .*/appVersion: v$(echo "$VERSION" | tr + _)/" \
	deploy/helm/kproxy/Chart.yaml >"$common/deploy/helm/kproxy/Chart.yaml"
pack "$common/deploy/helm/kproxy" "kproxy-$VERSION.tgz"

for arch in ${ARCHES:-amd64 arm64}; do
	name=kproxy_${VERSION}_linux_$arch
	stage=$work/$name
	cp -R "$common" "$stage"
	cp "$work/native" "$stage/kproxy" # Go then links again only for another system.
	(export GOOS=linux GOARCH="$arch" && build "$stage/kproxy")
	"$work/release" notices "$stage/kproxy" >"$stage/THIRD_PARTY_NOTICES.txt"
	"$work/release" sbom "$stage/kproxy" "v$VERSION" >"$stage/sbom.cdx.json"
	cp "$stage/sbom.cdx.json" "$work/out/$name.cdx.json"
	pack "$stage" "$name.tar.gz"
	# nfpm takes some times from the files, so they get the archive's.
	"$tar" -C "$work" --no-same-owner -xzf "$work/out/$name.tar.gz"
	for format in deb rpm; do
		(cd "$stage" && ARCH=$arch "$nfpm" package --config ../nfpm.yaml --packager $format --target ../out >/dev/null)
	done
done

# A package spells a pre-release with a tilde. GitHub would change that in the file's name, and break SHA256SUMS.
for file in "$work"/out/*~*; do
	[ ! -e "$file" ] || mv "$file" "$work/out/$(echo "${file##*/}" | tr '~' -)"
done

sum=sha256sum
command -v $sum >/dev/null || sum="shasum -a 256"
(cd "$work/out" && $sum kproxy* >SHA256SUMS)
mkdir -p "${DIST:=dist}"
# The manual's commands name these files by patterns, which the last build's would match too.
if [ -f "$DIST/SHA256SUMS" ]; then
	sed -n 's|^[0-9a-f]*  \(kproxy[^/]*\)$|\1|p' "$DIST/SHA256SUMS" | while read -r old; do rm -f "$DIST/$old"; done
fi
for file in "$work"/out/*; do
	mv "$file" "$DIST"
	echo "$DIST/${file##*/}"
done
