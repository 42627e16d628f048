package call

import "time"

// Nearly every watch has a timeout that is minutes away, and a timer of its own would be a tenth of its memory.
// So a call that has to wait for longer than distant relies on its client's alarm. That rings alarmLead before
// the first such call is due, and gives a timer to each for which the time is no longer distant.
// It therefore looks through a connection's calls at most once in distant - alarmLead.
const (
	distant   = 30 * time.Second
	alarmLead = time.Second
)

// WakeAt makes sure that the Driver is woken no later than when.
func (c *Call) WakeAt(when Age) {
	if c.wakeAt == 0 || when < c.wakeAt {
		c.wakeAt = max(when, 1)
		c.setTimer()
	}
}

func (c *Call) setTimer() {
	switch wait := c.wakeAt - c.Now(); {
	case wait > distant:
		if c.timer != nil {
			c.timer.Stop()
			c.timer = nil
		}
		c.client.ringBy(c.Started.Add(c.wakeAt - alarmLead))
	case c.timer == nil:
		c.timer = time.AfterFunc(wait, c.ring)
	default:
		c.timer.Reset(wait)
	}
}

func (c *Call) ring() {
	c.Do(func() {
		c.wakeAt = 0
		c.driver.Wake()
	})
}

// alarm is the timer that a client's calls share.
type alarm struct {
	timer *time.Timer
	due   time.Time
}

func (cl *Client) ringBy(due time.Time) {
	cl.mu.Lock()
	defer cl.mu.Unlock()
	if cl.alarm == nil {
		cl.alarm = &alarm{time.AfterFunc(time.Until(due), cl.handOutTimers), due}
	} else if due.Before(cl.alarm.due) {
		cl.alarm.due = due
		cl.alarm.timer.Reset(time.Until(due))
	}
}

func (cl *Client) handOutTimers() {
	cl.dropAlarm()
	for _, c := range cl.calls() {
		c.Do(func() {
			if c.wakeAt != 0 && c.timer == nil {
				c.setTimer()
			}
		})
	}
}

func (cl *Client) dropAlarm() {
	cl.mu.Lock()
	defer cl.mu.Unlock()
	if cl.alarm != nil {
		cl.alarm.timer.Stop()
		cl.alarm = nil
	}
}
