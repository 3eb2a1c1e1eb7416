"""Findings after which going on might lose labels, give wrong ones, or train on test images.

A doubt stops the command that first reads the data. It travels among the warnings, and is only one of those with
`trust_data`, where no label matters, and for a cache that has been made, which goes by its stored decisions.
"""

from collections.abc import Iterable

from logitcache.errors import ConfigError

_MOST_SHOWN = 3


class Doubt(str):
    """Its text names the cause and the way out."""


class DoubtIfUnlabelled(Doubt):
    """Something may hold labels, and was not used. That is of no matter if the images get theirs elsewhere."""


def refuse(warnings: Iterable[str]) -> None:
    if found := [warning for warning in dict.fromkeys(warnings) if isinstance(warning, Doubt)]:
        raise ConfigError("\n".join([*found[:_MOST_SHOWN], "To go on with the data as it is, --set trust_data=true."]))
