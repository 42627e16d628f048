package stream

// Field is one header line. Names are lower case, as in HTTP/2.
type Field struct{ Name, Value string }

// Fields are header lines in the order in which they were sent.
type Fields []Field

// Get returns the first value of name, or "".
func (fs Fields) Get(name string) string {
	for i := range fs {
		if fs[i].Name == name {
			return fs[i].Value
		}
	}
	return ""
}
