package daemon

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/kproxy/kproxy/internal/inspect"
)

// warmUpTimeout bounds the wait for first probes and for discovery. A backend that is down must not stop an upgrade.
const warmUpTimeout = 3 * time.Second

// predecessor is the process that this one replaces.
type predecessor struct {
	handover
	conn    *os.File
	decoder *json.Decoder
}

// findPredecessor returns nil unless this process was started by an upgrade.
func findPredecessor() (*predecessor, error) {
	if os.Getenv(handoverVariable) == "" {
		return nil, nil
	}
	if err := os.Unsetenv(handoverVariable); err != nil {
		return nil, err
	}
	syscall.CloseOnExec(handoverFD)
	conn := os.NewFile(handoverFD, "handover")
	p := &predecessor{conn: conn, decoder: json.NewDecoder(conn)}
	if err := p.decoder.Decode(&p.handover); err != nil {
		return nil, fmt.Errorf("reading the old process's handover: %w", err)
	}
	return p, nil
}

func (p *predecessor) files() []*os.File {
	files := make([]*os.File, len(p.Sockets))
	for i, info := range p.Sockets {
		files[i] = os.NewFile(uintptr(handoverFD+1+i), info.Address)
	}
	return files
}

// takeOver returns nil once the predecessor has let go.
func (p *predecessor) takeOver(server inspect.Server, log *slog.Logger) error {
	for _, d := range p.Discovered {
		server.Remember(d.Cluster, d.Source, d.Addresses)
	}
	for deadline := time.Now().Add(warmUpTimeout); !p.warmUp(server) && time.Now().Before(deadline); {
		time.Sleep(20 * time.Millisecond)
	}
	for _, d := range p.Drains {
		log.Warn("a drained backend is unknown to the new process, so its drain is forgotten", "cluster", d.Cluster, "backend", d.Backend)
	}
	if err := server.Ready(""); err != nil && p.Ready {
		return err
	}
	if err := json.NewEncoder(p.conn).Encode(answer{}); err != nil {
		return fmt.Errorf("answering the old process: %w", err)
	}
	if err := p.decoder.Decode(new(release)); err != nil {
		return fmt.Errorf("the old process gave up the upgrade: %w", err)
	}
	return p.conn.Close()
}

// warmUp applies the drains that it can, and reports whether nothing is left to wait for.
func (p *predecessor) warmUp(server inspect.Server) bool {
	p.Drains = slices.DeleteFunc(p.Drains, func(d drain) bool { return server.SetDrained(d.Cluster, d.Backend, true, true) == nil })
	return len(p.Drains) == 0 && !slices.ContainsFunc(server.Status().Clusters, func(c inspect.Cluster) bool {
		return server.Ready(c.Name) != nil
	})
}

// refuse tells the predecessor, if there is one, why it has to carry on.
func (p *predecessor) refuse(err error) {
	if p != nil {
		_ = json.NewEncoder(p.conn).Encode(answer{Error: err.Error()}) // It also learns by the socket's closing.
	}
}
