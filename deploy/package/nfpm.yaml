# dist.sh runs nfpm in the folder that also becomes the archive.
name: kproxy
arch: ${ARCH}
version: ${VERSION}
section: net
maintainer: The kproxy project
homepage: https://github.com/kproxy/kproxy
description: Reverse proxy for Kubernetes apiservers
rpm:
  buildhost: localhost # The default, this host's name, would differ between builds.
contents:
  - {src: kproxy, dst: /usr/bin/kproxy}
  - {dst: /etc/kproxy, type: dir}
  - {src: deploy/systemd/kproxy*, dst: /usr/lib/systemd/system/}
  - {src: deploy/systemd/keys, dst: /usr/lib/kproxy/keys, file_info: {mode: 0755}}
  - {src: deploy/systemd/redirect, dst: /usr/lib/kproxy/redirect, file_info: {mode: 0755}}
  - {src: completions/kproxy.bash, dst: /usr/share/bash-completion/completions/kproxy}
  - {src: completions/kproxy.fish, dst: /usr/share/fish/vendor_completions.d/kproxy.fish}
  - {src: completions/kproxy.zsh, dst: /usr/share/zsh/vendor-completions/_kproxy, packager: deb}
  - {src: completions/kproxy.zsh, dst: /usr/share/zsh/site-functions/_kproxy, packager: rpm}
  - {src: config.example.yaml, dst: /usr/share/kproxy/config.example.yaml}
  - {src: config.schema.json, dst: /usr/share/kproxy/config.schema.json}
  - {src: man/man1/*, dst: /usr/share/man/man1/}
  - {src: man/man5/*, dst: /usr/share/man/man5/}
  - {src: deploy, dst: /usr/share/kproxy/deploy, type: tree}
  - {src: sbom.cdx.json, dst: /usr/share/kproxy/sbom.cdx.json}
  - {src: THIRD_PARTY_NOTICES.txt, dst: /usr/share/kproxy/THIRD_PARTY_NOTICES.txt}
  # This folder has the shape of the source, so that the manual's links hold. Minimal systems drop it, so it has only links to the rest.
  - {src: docs, dst: /usr/share/doc/kproxy/docs, type: tree}
  - {src: "*.md", dst: /usr/share/doc/kproxy/}
  - {src: ../../kproxy/config.example.yaml, dst: /usr/share/doc/kproxy/config.example.yaml, type: symlink, file_info: {mode: 0777}}
  - {src: ../../kproxy/config.schema.json, dst: /usr/share/doc/kproxy/config.schema.json, type: symlink, file_info: {mode: 0777}}
  - {src: ../../kproxy/deploy, dst: /usr/share/doc/kproxy/deploy, type: symlink, file_info: {mode: 0777}}
scripts:
  postinstall: ../postinstall.sh
  preremove: ../preremove.sh
  postremove: ../postremove.sh
