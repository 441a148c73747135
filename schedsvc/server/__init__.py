"""The gRPC server: servicers, and the authentication, limits and telemetry around them."""
