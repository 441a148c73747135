"""What managers tell the service. Facts are recorded, never refused."""
