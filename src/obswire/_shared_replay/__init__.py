"""One replay for many writers and learners, made of `ReplayBuffer`, `Channel` and `Service`.

A `store` is a Ray actor that holds one `shard`, takes steps and priorities from a channel, and
answers calls on a service. The first store also has the `coordinator`, to which all report. That
has the `limiter` and the schema, and holds the calls that must wait, unless that is a `deadlock`.

- `replay` is the public class, `launch` starts the stores, and
  `messages` has what passes between the processes.
- In a user's process, `client` makes calls, `writer` sends steps, and `draws` makes draws.
  What goes to another node goes through an `outbox`, which sends again whatever is lost.
- `checkpoint` has the stored format, and `replacing` puts its file in place.
"""
