"""`obswire demo`: the same Atari games, carried to a learner by obswire and by plain Ray."""
