"""The bridge's part in volumes: it follows storage objects, feeds them in, and binds claims."""
