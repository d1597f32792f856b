"""One runtime for the whole machine, which programs reach through a socket.

A `Server` has one `Core`. Each connected program has a `Program`, which checks its messages and turns them into calls
of a `LocalConnection` of its own. Its inputs lie in its own memory, and its results in an `Allocator` that the server
keeps for it alone. The server never waits for a program: `ConnectionCounts` bounds how many there are, and a
`ProgramReader` paces each. A command under `nnsched exec` is no program, and only sends a notice.

`inference` is the *front*, a process that speaks HTTP and gRPC to its clients, and is one more program to the server.
"""
