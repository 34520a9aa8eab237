"""Runs the module that `recipe` names."""

from importlib import import_module

import numpy as np
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()


def recipe(context):
    return import_module(f"recipes.{context.run_config['recipe'].split(':')[0]}")


@client.train()
def train(message, context):
    return recipe(context).client(context)(message, context)


@server.main()
def main(grid, context):
    arrays = recipe(context).serve(grid, context)
    np.save(context.run_config["out"], np.concatenate([array.ravel() for array in arrays]))
