"""What the ready-made handlers have in common."""

from v2serve.handlers.handler import Handler


class ReadyMadeHandler(Handler):
    reports_ignored_parameters = True
