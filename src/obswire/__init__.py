"""Move observations from Ray actors to learners through shared memory."""
