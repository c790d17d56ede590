"""Which sites serve each pattern: on its own node, and on the others."""

from obswire._keepers.home import Home
from obswire._keepers.outpost import Outpost
from obswire._keepers.service_home import ServiceHome
from obswire._keepers.service_outpost import ServiceOutpost
from obswire._transport.states import Pattern

HOMES: dict[Pattern, type[Home]] = {**dict.fromkeys(Pattern, Home), Pattern.SERVICE: ServiceHome}
OUTPOSTS: dict[Pattern, type[Outpost]] = {
    **dict.fromkeys(Pattern, Outpost),
    Pattern.SERVICE: ServiceOutpost,
}
