from devtools.made_up import *  # noqa: F403
