"""The `schedsvc` command: wires the server and the clients together."""
