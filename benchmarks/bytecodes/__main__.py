"""python -m benchmarks.bytecodes [--protocols binary] [--clients 32 1] [--top 30]"""

import argparse

from .counting import PROTOCOLS, counted_server

parser = argparse.ArgumentParser(description="Bytecodes for one request, in the front and in the worker.")
parser.add_argument("--protocols", nargs="+", choices=PROTOCOLS, default=PROTOCOLS)
parser.add_argument("--clients", nargs="+", type=int, default=[32, 1])
parser.add_argument("--top", type=int, default=0, help="also list this many of the costliest functions")
arguments = parser.parse_args()

with counted_server() as count:
    for clients in arguments.clients:
        for protocol in arguments.protocols:
            for role, functions in count(protocol, clients).items():
                print(f"{protocol:7} {clients:3} clients  {role:7} {functions.total():6.0f}")
                for name, bytecodes in functions.most_common(arguments.top):
                    print(f"{bytecodes:12.0f}  {name}")
