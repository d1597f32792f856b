"""A program's connection to a server, which outlives that server.

`Joining` keeps a `RemoteConnection` joined to whichever server listens at its path, each of which is a `JoinedServer`.
It looks for the next one twice a second, and whenever a request needs it. Calls that cannot await, such as `stats()`,
go over a second socket.

`RemoteModels` keeps each model's open files, options and digest, and opens it again on the next server. Its requests
stay in `WaitingRequests` until then, within their deadlines. If the new server cannot open it, they get the compile's
error, and later requests try again, less and less often.

While no server listens, requests fail at once, `stats()` gives the last figures, and the devices are `offline`. A trace
goes on with the next server.
"""
