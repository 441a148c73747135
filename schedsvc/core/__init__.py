"""The synchronous core: the node manager, the plan applier and the controllers. It does no I/O."""
