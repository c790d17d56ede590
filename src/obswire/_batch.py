"""A stored `batch.sender` names this path in its pickle, so the class must stay here too."""

from obswire._codec.batch import Sender

__all__ = ["Sender"]
