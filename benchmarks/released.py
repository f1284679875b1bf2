from devtools.released import *  # noqa: F403
