"""A model's plan, made as the loader makes it."""

from v2serve.server.models.model_plan import plan_model
from v2serve.server.models.model_settings import read_settings


def plan_for(model, source, config, machine, workers):
    return plan_model(model, source, read_settings(model, source, config), config, machine, workers)
