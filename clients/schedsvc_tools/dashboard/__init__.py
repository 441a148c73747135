"""A read-only web page of the fleet. It is a plain client of the gRPC API."""
