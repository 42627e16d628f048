//go:build linux

package packaging

import (
	"debug/buildinfo"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
)

func TestRelease(t *testing.T) {
	dist := t.TempDir()
	makeDist := func(t *testing.T, words ...string) {
		run(t, append([]string{"VERSION=v1.2.3", "SOURCE_DATE_EPOCH=1700000000", "ARCHES=" + runtime.GOARCH}, words...)...)
	}
	makeDist(t, "DIST="+dist, distScript)
	wantIn(t, run(t, "--chdir", dist, "sha256sum", "--check", "SHA256SUMS"), ".tar.gz: OK", ".deb: OK", ".rpm: OK", ".tgz: OK", ".cdx.json: OK")
	deb := filepath.Join(dist, "kproxy_1.2.3_"+runtime.GOARCH+".deb")

	t.Run("reproducible", func(t *testing.T) {
		// The copy has other times and modes, and no history.
		dir := t.TempDir()
		run(t, "sh", "-c", `umask 077; tar -C ../.. -c --exclude=./.git --exclude=./bin --exclude=./dist --exclude=node_modules . | tar -C "$0" -xm --no-same-permissions`, dir)
		makeDist(t, "TZ=XYZ-13", "GOFLAGS=-tags=other", "DIST=dist", "sh", "-c", `umask 077; "$0"/deploy/dist.sh`, dir)
		if first, second := read(t, dist+"/SHA256SUMS"), read(t, dir+"/dist/SHA256SUMS"); first != second {
			t.Errorf("two builds differ:\n%s\n%s", first, second)
		}
	})
	t.Run("a pre-release replaces the last build", func(t *testing.T) {
		dir := t.TempDir()
		run(t, "cp", "-RT", dist, dir)
		write(t, dir+"/kproxy.yaml", "")
		makeDist(t, "DIST="+dir, "VERSION=v1.3.0-rc.1", distScript)
		run(t, "--chdir", dir, "sha256sum", "--check", "SHA256SUMS")
		files := run(t, "ls", dir)
		wantIn(t, files, "kproxy_1.3.0-rc.1_"+runtime.GOARCH+".deb", "kproxy.yaml")
		if strings.Contains(files, "1.2.3") || strings.Contains(files, "~") {
			t.Errorf("the folder has:\n%s", files)
		}
	})
	t.Run("chart", func(t *testing.T) {
		out, err := render(t, dist+"/kproxy-1.2.3.tgz", "--set=image.tag=")
		harness.Check(t, err)
		wantIn(t, out, "/kproxy:v1.2.3", "helm.sh/chart: kproxy-1.2.3", "alert: KproxyDown")
	})
	t.Run("archive", func(t *testing.T) {
		dir := t.TempDir()
		run(t, "tar", "-C", dir, "--strip-components=1", "-xf", filepath.Join(dist, "kproxy_1.2.3_linux_"+runtime.GOARCH+".tar.gz"))
		wantIn(t, run(t, dir+"/kproxy", "version"), "v1.2.3")
		wantIn(t, read(t, dir+"/completions/kproxy.bash"), "__start_kproxy")
		wantIn(t, run(t, "gzip", "-dc", dir+"/man/man1/kproxy-drain.1.gz", dir+"/man/man5/kproxy.yaml.5.gz"), "v1.2.3", "--cut-after", "min_tls_version")
		wantIn(t, run(t, dir+"/kproxy", "init", "--backend", "192.0.2.11"), dir+"/config.schema.json\n")
		wantLinksToHold(t, dir)
		wantDependenciesListed(t, dir+"/kproxy", dir)
	})
	t.Run("rpm", func(t *testing.T) {
		harness.NeedProgram(t, "rpm")
		files, _ := filepath.Glob(dist + "/*.rpm")
		wantIn(t, run(t, append([]string{"rpm", "--dbpath", t.TempDir(), "--query", "--list", "--package"}, files...)...),
			"/usr/bin/kproxy", "/usr/lib/systemd/system/kproxy.service", "/usr/share/doc/kproxy/docs/tasks/kubeadm.md", "/usr/share/man/man1/kproxy.1.gz", "/usr/share/man/man5/kproxy.yaml.5.gz")
	})
	t.Run("deb", func(t *testing.T) {
		harness.NeedProgram(t, "dpkg-deb")
		root := t.TempDir()
		run(t, "dpkg-deb", "--extract", deb, root)
		wantServesKubectl(t, root+"/usr/bin/kproxy")
		wantIn(t, run(t, root+"/usr/bin/kproxy", "init", "--backend", "192.0.2.11"), root+"/usr/share/kproxy/config.schema.json\n")
		wantLinksToHold(t, root+"/usr/share/doc/kproxy")
		wantDependenciesListed(t, root+"/usr/bin/kproxy", root+"/usr/share/kproxy")
		for _, page := range strings.Fields(run(t, "sh", "-c", `sed -n 's/^Documentation=file://p' "$0"/usr/lib/systemd/system/kproxy*`, root)) {
			read(t, root+page)
		}

		harness.NeedProgram(t, "systemd-analyze")
		run(t, "cp", "-RnT", "/lib/systemd/system", root+"/usr/lib/systemd/system")
		run(t, "install", "-Dt", root+"/bin", "/bin/sh")
		// A misspelt key is only a warning, so any output counts.
		if out := run(t, "sh", "-c", `systemd-analyze verify --man=no --root="$0" kproxy.service kproxy.socket kproxy-pki-folder@pki.service kproxy-hide-keys@pki.path kproxy-hide-keys@pki.service kproxy-redirect@192.0.2.100.service 2>&1`, root); out != "" {
			t.Error(out)
		}
		run(t, "systemd-analyze", "security", "--offline=true", "--threshold=20", root+"/usr/lib/systemd/system/kproxy.service")
	})
	t.Run("service", func(t *testing.T) { testService(t, deb) })
	t.Run("new keys", func(t *testing.T) { testNewKeysAreNeverVisible(t, deb) })
}

func TestGoInstall(t *testing.T) {
	_, err := try("git", "rev-parse", "HEAD")
	harness.Need(t, err)
	dir := t.TempDir()
	run(t, "git", "clone", "--quiet", "../..", dir+"/kproxy")
	run(t, "git", "-C", dir+"/kproxy", "tag", "v0.99.0")
	run(t, "--chdir", os.TempDir(),
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://"+dir+"/.insteadOf", "GIT_CONFIG_VALUE_0=https://github.com/kproxy/",
		"GONOPROXY=github.com/kproxy", "GOSUMDB=off", "GOPROXY=file://"+run(t, "go", "env", "GOMODCACHE")+"/cache/download",
		"GOMODCACHE="+dir+"/modules", "GOBIN="+dir+"/bin", "CGO_ENABLED=0",
		"go", "install", "-modcacherw", "-trimpath", "github.com/kproxy/kproxy/cmd/kproxy@v0.99.0")
	wantIn(t, run(t, dir+"/bin/kproxy", "version"), "v0.99.0")
	wantServesKubectl(t, dir+"/bin/kproxy")
}

func TestACheckoutHasTheVersionThatGoGivesIt(t *testing.T) {
	harness.NeedProgram(t, "git")
	dir := t.TempDir()
	write(t, dir+"/go.mod", "module example.com/tiny\n")
	write(t, dir+"/main.go", "package main\n\nfunc main() {}\n")
	run(t, "install", "-Dt", dir+"/deploy/package", "../../deploy/package/version.sh")
	const commit = "git -c user.name=test -c user.email=test@example.com commit --quiet --allow-empty --message=change"
	binary := t.TempDir() + "/tiny"
	for _, step := range []string{"git init --quiet; git add .; " + commit, "git tag v1.2.0-rc.1", commit, "git tag v1.2.9", commit, "touch new"} {
		got := run(t, "--chdir", dir, "GIT_CONFIG_GLOBAL="+os.DevNull, "VERSION=", "sh", "-ec", step+"; deploy/package/version.sh")
		run(t, "CGO_ENABLED=0", "go", "-C", dir, "build", "-buildvcs=true", "-o", binary)
		info, err := buildinfo.ReadFile(binary)
		harness.Check(t, err)
		if got != info.Main.Version {
			t.Errorf("after %q the version is %s, and Go's is %s", step, got, info.Main.Version)
		}
	}
	for _, bad := range []string{"latest", "1.2", "v1.2.3 -X a=b", "v1.2.3\nv1.2.4"} {
		if out, err := try("VERSION="+bad, dir+"/deploy/package/version.sh"); err == nil {
			t.Errorf("%q passed, as %q", bad, out)
		}
	}
}
