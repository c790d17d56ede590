"""Which site serves each pattern on its own node."""

from obswire._keepers.home import Home
from obswire._keepers.service_home import ServiceHome
from obswire._transport.states import Pattern

HOMES: dict[Pattern, type[Home]] = {**dict.fromkeys(Pattern, Home), Pattern.SERVICE: ServiceHome}
