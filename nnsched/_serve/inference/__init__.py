"""A *client* is an IP address, or over a Unix socket a process. Each amount in this table is divided by one rule. A
connection can have a third of it at most, and a client half of what the other clients leave, so there is always room
for a newcomer. `--body-limit` is 64 MiB by default.

| Shared | In all | A client that wants more |
|---|---|---|
| Places in a model's queue | 48, or 6 for each core and each row of a batch | Waits behind its own requests |
| Bodies over 32 KiB, until their requests end | 8 times `--body-limit` | Waits |
| Answers over 32 KiB, until they have been read | 8 times `--body-limit` | Waits |
| Requests under way in gRPC streams | 3,072 | Waits |
| gRPC calls, with idle streams | 4,096, and 1,024 on a connection | Gets `UNAVAILABLE` |
| Open sequences | 20,000 | Is refused a new one |
| Regions of shared memory | 768 | Is refused a new one |

A queue has those places for each priority, with and without deadlines. An answer gets its room before its request
starts: as much as the largest of its model's last 16 took. If it turns out larger, and its client then has over three
quarters of all the room, it is dropped with a 503. To unregister all regions is to unregister those from one's own
address.

The server closes a connection, and ends its requests, in these cases:

- It takes 60 s to send a body or to read an answer. While others wait for the room that it holds, it also has to move
  1 MiB every 2 s.
- A protocol has 1,024 connections. The client that has most loses the one that has been idle longest.
- Over HTTP, it has had no request for 75 s.
- gRPC messages that came before there was room for them take 256 MiB, not counting the first 64 KiB of each. The
  client with most loses its connection with most.

| One request may have | At most |
|---|---|
| A body, once unpacked; its inputs in shared memory | `--body-limit` each |
| Apart from its tensors' data | 256 KiB |
| gRPC's headers | 16 KiB. Over 64 KiB, its connection is closed. |
| gRPC's typed `contents`, as opposed to `raw_input_contents` | 16 MiB |
| Inputs; axes; strings | 1,024; 64; 100,000 |

So with the defaults, one client can hold 256 MiB of bodies, with the tensors that are made from them, 384 MiB of
answers, and 384 MiB of gRPC messages that wait for room. Each open sequence takes the size of its state besides,
within `--program-memory`. Nothing that a client gets wrong is logged. `scripts/chaos --network` tries a rude client of
each kind, and checks that none makes the server grow by more than 1 GiB.
"""
