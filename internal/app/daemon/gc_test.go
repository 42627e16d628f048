package daemon

import "testing"

func TestHeadroomIsFixedForSmallHeapsAndAShareOfLargeOnes(t *testing.T) {
	for live, want := range map[uint64]int{0: 200, 1 << 20: 200, 4 << 20: 100, 8 << 20: 50, 640 << 20: 20, 1 << 30: 12, 8 << 30: 10} {
		if got := headroomPercent(live); got != want {
			t.Errorf("headroomPercent(%d) = %d, want %d", live, got, want)
		}
	}
}
