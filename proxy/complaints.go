package proxy

import (
	"sync"
	"time"
)

// complaintGap is the least time between two log lines about the same kind of trouble with clients.
const complaintGap = 10 * time.Second

// complaints keeps clients from filling the log. Its keys are the constant messages of this package.
type complaints struct {
	mu   sync.Mutex
	last map[string]complaint
}

type complaint struct {
	logged  time.Time
	skipped int
}

func (s *Server) complain(message string, args ...any) {
	c := &s.complaint
	c.mu.Lock()
	if c.last == nil {
		c.last = map[string]complaint{}
	}
	last := c.last[message]
	due := time.Since(last.logged) >= complaintGap
	if c.last[message] = (complaint{last.logged, last.skipped + 1}); due {
		c.last[message] = complaint{logged: time.Now()}
	}
	c.mu.Unlock()
	if due {
		s.log.Warn(message, append(args, "unlogged_before", last.skipped)...)
	}
}
