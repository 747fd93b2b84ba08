"""The CPU's backend, and the cpu family: register tiles over packed factors."""
