"""A scheduling service for resource managers."""
