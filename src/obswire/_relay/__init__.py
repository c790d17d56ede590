"""The one way in which messages, versions and calls cross between two keepers.

`relay` joins a `sender` and a `receiver`, which number, acknowledge and grant credit for frames.
What goes into a frame and what becomes of it is up to a `policy`: `channel`, `latest` or `service`.
"""
