"""The `prims` logger and its three topics, which log at DEBUG level."""

import logging

from prims import settings

logger = logging.getLogger("prims")
dispatch = logger.getChild("dispatch")
create = logger.getChild("create")
execute = logger.getChild("exec")

VERSION = 1
CASE = f" v{VERSION} case: %s"  # ends every line, so that a log replays

if _topics := settings.verbose_topics():
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("%(name)s %(message)s"))
    logger.addHandler(_handler)
    for _topic in _topics:
        logger.getChild(_topic).setLevel(logging.DEBUG)
