"""The staged family: pipelined copies through shared memory, for any type and alignment."""
