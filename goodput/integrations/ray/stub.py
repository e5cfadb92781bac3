"""The raylet runs this in place of a worker. It asks the agent for one, and lives as long as that does.

It is run by path, and imports only the standard library.
"""

if __name__ == "__main__":
    import json
    import os
    import socket
    import sys

    with socket.socket(socket.AF_UNIX) as line:
        line.connect(f"\0{os.environ['GOODPUT_RAY_AGENT']}")
        wanted = {"arguments": [os.environ["GOODPUT_RAY_SET_UP"], *sys.argv[1:]], "environment": dict(os.environ)}
        line.sendall(json.dumps(wanted).encode() + b"\n")
        line.recv(1)
